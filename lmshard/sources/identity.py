"""When two names mean one file, and when a file is still the one that a manifest lists."""

import hashlib
import os
import re
import stat
from urllib.parse import parse_qsl, unquote, urlsplit

from lmshard.format.manifest import InputEntry
from lmshard.sources.inputs import Input
from lmshard.sources.names import is_web_url, redact

# Query parameters that grant access, and so do not say which file is meant. `key` is not one: it often names the file.
_ACCESS = re.compile(
    r"x-(amz|goog|oss|cos|obs|bz)-.*|response-(content-.*|cache-control|expires)|oauth_.*|temp_url_.*"
    r"|sig|signature|hmac|expires?|expiry|key-pair-id|(aws|oss)?accesskeyid|googleaccessid"
    r"|api[_-]?key|(client_)?secret|passw(or)?d"
)
# These usually do no more, but a download link may have nothing else to say which file it is for.
_TOKEN = re.compile(r"jwt|auth|authorization|_*((access|auth|api|id|private|security|session|bearer)[_-]?)?token_*")
# These do so only beside the parameter that shows the URL to be signed by Azure, or by CloudFront.
_ACCESS_BESIDE = {
    "sig": re.compile(r"s[eiprstv]|spr|srt|sip|ses|sdd|sk(oid|tid|[tesv])|s[au]oid|scid|rsc[cdelt]"),
    "signature": re.compile(r"policy"),
}
_SCHEME_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "https": "http"}
_DEFAULT_PORT = re.compile(r":(80|443)$")
_HUB_REVISION = re.compile(r"@(refs/(convert|pr)/)?[^/]+")


def of_local(path: str, status: os.stat_result) -> str:
    """The same through every link to the file."""
    if not status.st_ino:  # some file systems have no inode numbers
        return os.path.realpath(path)
    inode = f"{status.st_dev}:{status.st_ino}"
    if not stat.S_ISREG(status.st_mode):
        return inode
    return f"{inode} {status.st_size} {status.st_mtime_ns}"  # others make them up, and may repeat one


def of_url(url: str, size: int | None, version: str) -> str:
    """The same under every signature. Where a token alone may select the file, only an ETag says that it did not."""
    scheme, _, rest = redact(url).partition("://")
    scheme = scheme.lower()
    query = query_digest(url)
    if is_web_url(url):
        if not is_etag(version):
            query += _digest([pair for pair in _parameters(urlsplit(url).query) if _TOKEN.fullmatch(pair[0].lower())])
        host, _, path = rest.partition("/")
        rest = _DEFAULT_PORT.sub("", host.lower()) + os.path.normpath("/" + unquote(path))
    return f"{_SCHEME_ALIASES.get(scheme, scheme)}://{rest} {query} {size} {bare(version)}"


def query_digest(url: str) -> str:
    """Stands for the parameters that select a file. It is a hash, because an unknown one may yet be a secret."""
    query = urlsplit(url).query
    if not is_web_url(url) and "=" not in query:  # the `?` is a wildcard, or part of the name
        return ""
    pairs = _parameters(query)
    present = {name.lower() for name, _ in pairs}
    access = [_ACCESS, _TOKEN, *(pattern for sign, pattern in _ACCESS_BESIDE.items() if sign in present)]
    return _digest([pair for pair in pairs if not any(pattern.fullmatch(pair[0].lower()) for pattern in access)])


def _parameters(query: str) -> list[tuple[str, str]]:
    return parse_qsl(query, keep_blank_values=True, errors="backslashreplace")


def _digest(parameters: list[tuple[str, str]]) -> str:
    if not parameters:
        return ""
    by_name = sorted(parameters, key=lambda pair: pair[0])  # the values of a repeated name keep their order
    return hashlib.sha256(ascii(by_name).encode()).hexdigest()[:16]


def is_etag(version: str) -> bool:
    return strong(version).startswith('"')


def strong(version: str) -> str:
    """A proxy may mark an ETag as weak in one answer, and not in the next."""
    return version.removeprefix("W/")


def bare(version: str) -> str:
    """Some stores quote an ETag in one kind of answer only."""
    return strong(version).strip('"')


def time_of_version(version: str) -> int | None:
    """A local file's time, in nanoseconds. None for any other version."""
    match = re.fullmatch(r"mtime (\d+)", version)
    return int(match[1]) if match else None


def entry_of(item: Input) -> InputEntry:
    """An input as the manifest lists it."""
    entry = InputEntry(name=item.name, size=item.size, version=item.version)
    if item.query is not None:
        entry["query"] = item.query
    return entry


def respelled(stored: list[InputEntry], now: list[InputEntry]) -> list[InputEntry]:
    """The stored entries, with each that lists the same file as its counterpart replaced by that counterpart."""
    paired = [new if is_same(old, new) else old for old, new in zip(stored, now)]
    return paired + stored[len(now) :]


def is_same(old: InputEntry, new: InputEntry) -> bool:
    """The first release stored no query, and neither commit nor version for an hf:// URL."""
    if old["size"] != new["size"]:
        return False
    if old["name"].startswith("hf://") and not old["version"]:
        return _HUB_REVISION.sub("", old["name"], count=1) == _HUB_REVISION.sub("", new["name"], count=1)
    if "query" in old and old["query"] != new.get("query"):
        return False
    return old["name"] == new["name"] and strong(old["version"]) == strong(new["version"])
