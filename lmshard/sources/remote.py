"""Bytes from a URL. A failed transfer is taken up again where it stopped."""

import email.utils
import functools
import os
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from lmshard.errors import LmshardError, brief
from lmshard.sources.batches import Unreachable
from lmshard.sources.inputs import Input
from lmshard.sources.names import redact, redact_urls

T = TypeVar("T")

_ATTEMPTS = 7
_FIRST_WAIT = 0.25
_LONGEST_WAIT = 300.0
_CONNECT_TIMEOUT = 15
_READ_TIMEOUT = 120
_CHUNK = 1 << 16
# Requests grow, so that a run which stops early has fetched little and a long one makes few.
_FIRST_REQUEST = 1 << 16
_LARGEST_REQUEST = 32 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified")  # each fsspec back end has its own
_PARTIAL_CONTENT = 206
_RANGE_NOT_SATISFIABLE = 416
_TRY_LATER = (408, 429)  # Request Timeout and Too Many Requests
_REFUSALS = {
    401: "Give credentials (for the hub, set HF_TOKEN or run `hf auth login`)",
    403: "Check that you have access (a gated dataset's terms must be accepted) and that a signed URL is still valid",
    404: "Check the address",
}


class _Transient(Exception):
    def __init__(self, cause: str, wait: float = 0) -> None:
        super().__init__(cause)
        self.wait = wait


def describe(url: str, name: str | None = None) -> Input:
    """The size and version of a remote file."""
    name = name or redact(url)
    try:
        if _is_http(url):
            return _retrying(lambda: _describe_http(url, name))
        system, path = file_system(url)
        return from_listing(url, _retrying(lambda: _call(system.info, path)))
    except Unreachable as error:
        raise LmshardError(f"{name}: {error}.") from None


def from_listing(url: str, info: dict[str, Any]) -> Input:
    version = next((info[key] for key in _VERSION_KEYS if key in info), "")
    return Input(redact(url), info["size"], str(version), location=url)


def file_system(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        remedy = "Install lmshard's `s3` extra" if url.startswith("s3") else "Install the fsspec package for it"
        raise LmshardError(f"Cannot open {redact(url)}: {redact_urls(brief(error))}. {remedy}.") from None
    return system, path


def list_files(url: str, pattern: bool) -> dict[str, dict[str, Any]]:
    """The files that match a glob, or lie at or below a path, by URL."""
    system, path = file_system(url)
    try:
        found = _retrying(lambda: _call(system.glob if pattern else system.find, path, detail=True))
    except Unreachable as error:
        raise LmshardError(f"{redact(url)}: {error}.") from None
    files = {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}
    # Some protocols leave the host and credentials out of their paths, so what precedes the path in the URL is kept.
    prefix = url.rstrip("/").removesuffix(path.rstrip("/"))
    if prefix == url.rstrip("/"):  # the URL does not end with the path
        return {system.unstrip_protocol(name): info for name, info in files.items()}
    return {prefix + name: info for name, info in files.items()}


def fetch(item: Input, start: int, stop: int | None = None) -> Iterator[bytes]:
    """Bytes [start, stop) in small chunks. Without `stop`, up to the end of the file."""
    end = item.size if stop is None else stop
    request = _FIRST_REQUEST if stop is None else _LARGEST_REQUEST
    transfer = _get if _is_http(item.location or "") else _cat
    failures = 0
    while end is None or start < end:
        until = min(end, start + request) if item.seekable and end is not None else None
        try:
            for chunk in transfer(item, start, until):
                start += len(chunk)
                failures = 0
                yield chunk
            if end is None:
                return
            if start < (until or end):
                raise _Transient("the connection closed early")
            request = min(2 * request, _LARGEST_REQUEST)
        except _Transient as error:
            failures += 1
            _wait(error, failures)


def _retrying(attempt: Callable[[], T]) -> T:
    failures = 0
    while True:
        try:
            return attempt()
        except _Transient as error:
            failures += 1
            _wait(error, failures)


def _wait(error: _Transient, failures: int) -> None:
    if failures >= _ATTEMPTS:
        raise Unreachable(f"gave up after {failures} attempts: {error}. Run the same command again to resume")
    backoff = _FIRST_WAIT * 2 ** (failures - 1) * random.uniform(1, 1.3)
    time.sleep(min(_LONGEST_WAIT, max(error.wait, backoff)))


def _is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except FileNotFoundError:
        raise Unreachable(f"not found (404). {_REFUSALS[404]}") from None
    except Exception as error:  # every fsspec back end has errors of its own
        cause = redact_urls(brief(error))
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            raise Unreachable(f"access denied ({cause}). Check your credentials") from None
        raise _Transient(cause) from None


def _cat(item: Input, start: int, stop: int | None) -> Iterator[bytes]:
    system, path = file_system(item.location or "")
    data = _call(system.cat_file, path, start=start, end=stop)
    return (data[at : at + _CHUNK] for at in range(0, len(data), _CHUNK))


@functools.cache
def _session(pid: int) -> Any:
    """One for each process: a forked worker must not share its parent's connections."""
    import requests

    return requests.Session()


def _request(url: str, headers: dict[str, str]) -> Any:
    import requests

    try:
        response = _session(os.getpid()).get(
            url,
            headers={"Accept-Encoding": "identity", **headers},
            stream=True,
            timeout=(_CONNECT_TIMEOUT, _READ_TIMEOUT),
        )
    except requests.RequestException as error:
        cause = redact_urls(brief(error))
        if isinstance(error, ValueError | requests.TooManyRedirects) or "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise Unreachable(f"{cause}. {_REFUSALS[404]}") from None
        raise _Transient(cause) from None
    status = response.status_code
    if status < 300 or status == _RANGE_NOT_SATISFIABLE:
        return response
    response.close()
    if status in _TRY_LATER or status >= 500:
        raise _Transient(f"HTTP {status} {response.reason}", _retry_after(response.headers.get("Retry-After", "")))
    raise Unreachable(f"HTTP {status} {response.reason}. {_REFUSALS.get(status, _REFUSALS[404])}")


def _retry_after(header: str) -> float:
    try:
        return float(header)
    except ValueError:
        date = email.utils.parsedate_tz(header)
        return email.utils.mktime_tz(date) - time.time() if date else 0


def _version(response: Any) -> str:
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified") or "")


def _describe_http(url: str, name: str) -> Input:
    # Not HEAD: a signed URL is valid for one method only.
    with _request(url, {"Range": "bytes=0-0"}) as response:
        if response.status_code == _RANGE_NOT_SATISFIABLE:  # the file is empty
            return Input(name, 0, _version(response), location=url)
        ranged = response.status_code == _PARTIAL_CONTENT
        header = response.headers.get("Content-Range" if ranged else "Content-Length", "")
        total = header.rpartition("/")[2]  # a range reads like "bytes 0-0/1234"
        size = int(total) if total.isdecimal() else None
        return Input(name, size, _version(response), seekable=ranged and size is not None, location=url)


def _get(item: Input, start: int, stop: int | None) -> Iterator[bytes]:
    import urllib3

    wanted = {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}
    with _request(item.location or "", item.headers | wanted) as response:
        pinned = item.name.startswith("hf://")  # a hub file is named by its commit, and so cannot change
        changed = not pinned and _version(response) not in ("", item.version)
        if changed or response.status_code == _RANGE_NOT_SATISFIABLE:
            raise Unreachable("the file changed on the server during the run. Run the command again")
        ranged = response.status_code == _PARTIAL_CONTENT  # a server may ignore the range and send the whole file
        at = start if ranged else 0
        try:
            for chunk in response.raw.stream(_CHUNK, decode_content=False):
                first = max(0, start - at)
                piece = chunk[first:] if stop is None else chunk[first : stop - at]
                if piece:
                    yield piece
                at += len(chunk)
                if stop is not None and at >= stop and not ranged:
                    return
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise _Transient(f"the connection broke ({type(error).__name__})") from None
