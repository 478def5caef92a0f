"""A file server and a stand-in hub, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Server(ThreadingHTTPServer):
    """`files` maps a path to bytes. `repos` maps a name to {revision: {path: bytes}}."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.repos, self.tokens = {}, {}, {}
        self.faults = []  # for the next requests of data: a status, "drop" or None
        self.ranges, self.sent, self.requests = True, 0, 0
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """A client may hang up at any time."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def commit(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=(), drop=False):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.close_connection = self.close_connection or drop
        if self.command != "HEAD":
            with suppress(OSError):
                for at in range(0, len(body) // 2 if drop else len(body), 4096):
                    self.server.sent += self.wfile.write(
                        body[at : min(at + 4096, len(body) // 2 if drop else len(body))]
                    )

    def send_data(self, data, headers=()):
        self.server.requests += 1
        fault = self.server.faults.pop(0) if self.server.faults else None
        if isinstance(fault, int):
            return self.reply(fault, headers={"Retry-After": 1} if fault == 429 else ())
        headers = {"ETag": f'"{hashlib.md5(data[:9999]).hexdigest()}"', **dict(headers)}
        if self.server.ranges and (match := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            start, stop = int(match[1]), min(len(data), int(match[2] or len(data)) + 1)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
            return self.reply(206, data[start:stop], headers, fault == "drop")
        return self.reply(200, data, headers, fault == "drop")

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        url = urlsplit(self.path)
        if (path := unquote(url.path)) in self.server.files:
            return self.send_data(self.server.files[path])
        match = re.fullmatch(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/([a-z-]+)/([^/]+)/?(.*))?", path)
        if not match or match[1] not in self.server.repos:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        name, route, revision, inner = match.groups()
        if name in self.server.tokens and self.headers.get("Authorization") != f"Bearer {self.server.tokens[name]}":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        versions = self.server.repos[name]
        files = (versions | {commit(files): files for files in versions.values()}).get(revision or "main")
        if files is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        return self.hub(name, files, route, inner, parse_qs(url.query), body)

    do_HEAD = do_POST = do_GET

    def hub(self, name, files, route, inner, query, body):
        pinned = {"X-Repo-Commit": commit(files)}
        entries = {
            path: {"type": "file", "path": path, "size": len(data), "oid": commit({0: data[:99]})}
            for path, data in files.items()
        }
        for folder in {path.rpartition("/")[0] for path in files} - {""}:
            entries[folder] = {"type": "directory", "path": folder, "size": 0, "oid": "0" * 40}
        if route in (None, "revision"):
            return self.reply(
                200, {"id": name, "sha": commit(files), "siblings": [{"rfilename": path} for path in files]}
            )
        if route == "paths-info":
            paths = json.loads(body)["paths"] if body.startswith("{") else parse_qs(body)["paths"]
            return self.reply(200, [entries[path] for path in paths if path in entries])
        if inner and inner not in entries:
            return self.reply(404, headers={"X-Error-Code": "EntryNotFound", **pinned})
        if route == "resolve":
            return self.send_data(files[inner], pinned)
        deep = query.get("recursive", ["false"])[0].lower() == "true"
        below = [
            entry
            for path, entry in entries.items()
            if (path.startswith(inner) and path != inner if deep else path.rpartition("/")[0] == inner)
        ]
        return self.reply(200, below)
