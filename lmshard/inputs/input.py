"""An input file: its name, when two names mean one file, and the units of work that it is cut into."""

import base64
import hashlib
import math
import os
import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from urllib.parse import parse_qsl, unquote, urlsplit, urlunsplit

from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format.manifest import InputEntry

_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".wet", ".warc"), "wet"),
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
}
_METADATA = re.compile(
    r"(readme([._-][a-z_-]{2,5})?|licen[cs]e|notice|citation)(\.(md|txt|rst|cff))?"
    r"|(dataset_infos?|dataset_dict|state|metadata|manifest)\.json|_success|_(common_)?metadata",
    re.IGNORECASE,
)
_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")
_USER_AND_PASSWORD = re.compile(r"://[^/]*:[^/]*@")
_MISTYPED_SCHEME = re.compile(r"\s*(https?|s3|gs|hf)(:[/\\]|//)", re.IGNORECASE)
_CONTROL_OR_SURROGATE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")
_WEB_HOST = re.compile(r"([^\s.:@\\\[\]]{1,63}(\.[^\s.:@\\\[\]]{1,63})*\.?|\[[^\]]+\])(:(?P<port>\d{0,5}))?")
# A user and the start of a password, which a raw /, ? or # has cut off from its @.
_CUT_PASSWORD = re.compile(r"(?!arn:)[^/?#@:]*:(?!:|\d*/)[^/?#@]*[/?#].*@")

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

# The sizes of units.
_SMALLEST = 1 << 18
_LARGEST = 128 << 20
_SMALLEST_REMOTE = 16 << 20  # each unit fetches its file's head or footer again
_UNITS_A_WORKER = 16
_SHORT = 16 << 20  # a larger unit must also be a small share of the run, which may end with it alone
_UNITS_IN_A_LONG_RUN = 512
_MOST_UNITS = 200_000
_MOST_FILES = 256
_MOST_CUTS = 8  # each share of a row group decodes the shares before it too


class HubStream(Struct, frozen=True):
    """One share of a hub dataset that only `datasets` can read."""

    dataset: str
    subset: str | None
    split: str
    commit: str
    share: int
    shares: int


class Input(Struct, frozen=True, omit_defaults=True):
    name: str  # safe to show and to store
    size: int | None
    version: str  # changes when the content does
    seekable: bool = True
    location: str | None = None  # where to fetch it, if not a file at `name`; may hold a secret
    headers: dict[str, str] = {}
    stream: HubStream | None = None
    pipe: bool = False  # can be read only once, by the driver
    identity: str = ""  # the same under every name of one file; if empty, the name is that
    query: str | None = None  # a digest of the URL's parameters that select the file, which `name` leaves out
    on_hub: bool = False  # `location` is a /resolve/ URL, and `headers` are for its origin alone
    address_folder: str | None = None  # where a run's workers share the hub's redirects
    listed: bool = False  # found in a folder, glob or hub dataset, and not named by itself
    blob: str | None = None  # a hub file's hash in its repository, which other commits leave alone

    @property
    def is_remote(self) -> bool:
        return "://" in (self.location or "")


class Unit(Struct, frozen=True):
    """Whole files, or the records of one file that begin in bytes [start, stop)."""

    inputs: list[Input]
    start: int = 0
    stop: int | None = None
    cuts: int = 1  # the fewest shares that a parquet file should be read in

    @property
    def size(self) -> int:
        if self.stop is None:
            return sum(item.size or 0 for item in self.inputs)
        return self.stop - self.start


# URLs, and how much of one may be shown.


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def is_web_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def resembles_url(text: str) -> bool:
    return is_url(text) or _MISTYPED_SCHEME.match(text) is not None


def require_well_formed(url: str) -> None:
    if fault := _fault(url):
        raise LmshardError(
            f"{_redact_malformed(url)} is not a valid URL: {fault}. Correct it; in a password, write / ? # @ [ ] as "
            "%2F %3F %23 %40 %5B %5D."
        )


def _fault(url: str) -> str | None:
    """In words that quote nothing from the URL."""
    if not is_url(url):
        return "it does not begin with a scheme and ://"
    if _CONTROL_OR_SURROGATE.search(url):
        return "it holds a control character, or bytes that are not UTF-8"
    rest = url.partition("://")[2]
    if not rest:
        return "nothing follows the scheme"
    unreadable = "its host or port cannot be read"
    try:
        authority = urlsplit(url).netloc
    except ValueError:
        return unreadable
    if is_web_url(url):
        host = _WEB_HOST.fullmatch(authority.rpartition("@")[2])
        if not host or int(host["port"] or 0) > 65535 or "\\" in authority:
            return unreadable
    elif _CUT_PASSWORD.match(rest):
        return unreadable
    return None


def _redact_malformed(url: str) -> str:
    """Its parts cannot be told apart, so only what follows every @ and precedes every ? and # is shown."""
    scheme = _SCHEME.match(url) or _MISTYPED_SCHEME.match(url)
    begin = scheme.end() if scheme else 0
    end = re.search(r"[?#&]|$", url)
    assert end
    shown = url[:begin] + (url[max(begin, url.rfind("@") + 1) : end.start()] or "...")
    return _CONTROL_OR_SURROGATE.sub("\ufffd", shown)


def redact(text: str) -> str:
    """A URL without its credentials, query and fragment."""
    if not resembles_url(text):
        return text
    if _fault(text):
        return _redact_malformed(text)
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") and "=" not in parts.query:
        # In such a URL, `?` is a wildcard and `#` is a plain character, so both are kept.
        return _USER_AND_PASSWORD.sub("://", text, count=1)
    host = parts.netloc.rpartition("@")[2]
    return urlunsplit((parts.scheme, host, parts.path, "", ""))


# The format and compression that a file's extension names.


def is_compressed(name: str) -> bool:
    return posixpath.splitext(name)[1].lower() in _COMPRESSED


def suffix(name: str) -> str:
    """The lower-case extension, ignoring any compression: .jsonl for a.JSONL.gz."""
    stem, extension = posixpath.splitext(name.lower())
    return posixpath.splitext(stem)[1] if extension in _COMPRESSED else extension


def suggested_format(name: str) -> str | None:
    return _FORMATS.get(suffix(name))


def is_passed_over(relative_path: str) -> bool:
    """Hidden files, READMEs and dataset metadata."""
    parts = relative_path.split("/")
    is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
    return is_hidden or _METADATA.fullmatch(parts[-1]) is not None


# When two names mean one file, and when a file is still the one that a manifest lists.


def of_local(path: str, status: os.stat_result) -> str:
    """The same through every link to the file."""
    if not status.st_ino:  # some file systems have no inode numbers
        return os.path.realpath(path)
    inode = f"{status.st_dev}:{status.st_ino}"
    if not stat.S_ISREG(status.st_mode):
        return inode
    return f"{inode} {status.st_size} {status.st_mtime_ns}"  # others make them up, and may repeat one


def remote_input(url: str, size: int, version: str) -> Input:
    known_as = of_url(url, size, version)
    return Input(redact(url), size, version, location=url, identity=known_as, query=query_digest(url) or None)


def of_url(url: str, size: int | None, version: str) -> str:
    """The same under every signature. Where a token alone may select the file, only an ETag says that it did not."""
    scheme, _, rest = redact(url).partition("://")
    scheme = scheme.lower()
    query = query_digest(url)
    if is_web_url(url):
        if not _is_etag(version):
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


def _is_etag(version: str) -> bool:
    return strong(version).startswith('"')


def strong(version: str) -> str:
    """A proxy may mark an ETag as weak in one answer, and not in the next."""
    return version.removeprefix("W/")


def bare(version: str) -> str:
    """Some stores quote an ETag in one kind of answer only."""
    return strong(version).strip('"')


def entry_of(item: Input) -> InputEntry:
    """An input as the manifest lists it."""
    entry = InputEntry(name=item.name, size=item.size, version=item.version)
    if item.query is not None:
        entry["query"] = item.query
    if item.blob:
        entry["blob"] = item.blob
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
    if old["name"] != new["name"]:
        return False
    if old["name"].lower().startswith(("gs://", "gcs://")) and "#" not in old["version"]:  # as gcsfs gave it
        etag, _, generation = new["version"].partition("#")
        return bare(old["version"]) == etag or _generation_in(old["version"]) == generation
    return bare(old["version"]) == bare(new["version"])


def _generation_in(etag: str) -> str | None:
    """The ETag of Google's JSON API is the base64 of a protobuf, whose first field is the generation, as a varint."""
    with suppress(ValueError):
        if varint := re.match(rb"\x08([\x80-\xff]*[\x00-\x7f])", base64.b64decode(etag, validate=True)):
            return str(sum((byte & 0x7F) << 7 * index for index, byte in enumerate(varint[1])))
    return None


# Cut inputs into units of work. The documents and their rows do not depend on where the cuts fall.


def unit_size(inputs: Sequence[Input], workers: int) -> int:
    """Small enough to keep every worker busy, and large enough that the driver's list stays short."""
    total = sum(item.size or 0 for item in inputs)
    short_enough = max(total // _UNITS_IN_A_LONG_RUN, _SHORT)
    preferred = min(total // (_UNITS_A_WORKER * workers), short_enough, _LARGEST)
    return max(preferred, _SMALLEST, total // _MOST_UNITS)


def parquet_cuts(inputs: Sequence[Input], workers: int) -> int:
    workers_a_file = math.ceil(workers / max(1, len(inputs)))
    return min(_MOST_CUTS, workers_a_file)


def plan_units(inputs: Sequence[Input], size: int, cuts: int = 1) -> Iterator[tuple[int, Unit]]:
    """Each unit, in source order, with the number of its first input."""
    group: list[Input] = []
    group_size = 0
    for number, item in enumerate(inputs):
        alone = item.size is None or item.size > size or item.pipe
        if group and (alone or group_size + (item.size or 0) > size or len(group) == _MOST_FILES):
            yield number - len(group), Unit(group)
            group, group_size = [], 0
        if not alone:
            group.append(item)
            group_size += item.size or 0
        elif item.size and item.seekable and _may_divide(item):
            share_size = max(size, _SMALLEST_REMOTE) if item.is_remote else size
            count = math.ceil(item.size / share_size)
            for share in range(count):
                start = item.size * share // count
                stop = item.size * (share + 1) // count
                yield number, Unit([item], start, stop, cuts=1 if item.is_remote else cuts)
        else:
            yield number, Unit([item])
    if group:
        yield len(inputs) - len(group), Unit(group)


def _may_divide(item: Input) -> bool:
    return not is_compressed(item.name) and suggested_format(item.name) in ("jsonl", "json", "parquet", None)
