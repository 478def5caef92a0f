"""What a file's name suggests. Content overrules it."""

import re
from pathlib import PurePosixPath
from urllib.parse import urlsplit, urlunsplit

_COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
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
_QUOTED_CREDENTIALS = re.compile(r"://[^/\s]*@")
_QUOTED_QUERY = re.compile(r"\?[^\s'\"]*=[^\s'\"]*")


def is_url(text: str) -> bool:
    return _SCHEME.match(text) is not None


def redact(text: str) -> str:
    """A URL without its credentials, query and fragment."""
    if not is_url(text):
        return text
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") and "=" not in parts.query:
        # In such a URL, `?` is a wildcard and `#` is a plain character, so both are kept.
        return _USER_AND_PASSWORD.sub("://", text, count=1)
    host = parts.netloc.rpartition("@")[2]
    return urlunsplit((parts.scheme, host, parts.path, "", ""))


def redact_urls(message: str) -> str:
    """Another library's message, with no secret in any URL that it quotes."""
    message = _QUOTED_CREDENTIALS.sub("://", message)
    return _QUOTED_QUERY.sub("", message)


def is_compressed(name: str) -> bool:
    return PurePosixPath(name.lower()).suffix in _COMPRESSED


def suffix(name: str) -> str:
    """The lower-case extension, ignoring any compression: .jsonl for a.JSONL.gz."""
    path = PurePosixPath(name.lower())
    if is_compressed(name):
        path = path.with_suffix("")
    return path.suffix


def suggested_format(name: str) -> str | None:
    return _FORMATS.get(suffix(name))


def is_passed_over(relative_path: str) -> bool:
    """Hidden files, READMEs and dataset metadata."""
    parts = relative_path.split("/")
    is_hidden = any(part.startswith(".") or part == "__MACOSX" for part in parts)
    return is_hidden or _METADATA.fullmatch(parts[-1]) is not None
