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


def is_url(text: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", text) is not None


def redact(text: str) -> str:
    """A URL without its credentials, query and fragment."""
    if not is_url(text):
        return text
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") and "=" not in parts.query:  # `?` is a wildcard, `#` a plain character
        return re.sub(r"://[^/]*:[^/]*@", "://", text, count=1)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))


def redact_urls(message: str) -> str:
    """Another library's message, with no secret in any URL that it quotes."""
    return re.sub(r"\?[^\s'\"]*=[^\s'\"]*", "", re.sub(r"://[^/\s]*@", "://", message))


def is_compressed(name: str) -> bool:
    return PurePosixPath(name.lower()).suffix in _COMPRESSED


def suffix(name: str) -> str:
    """The lower-case extension, under that of any compression."""
    path = PurePosixPath(name.lower())
    return (path.with_suffix("") if is_compressed(name) else path).suffix


def suggested_format(name: str) -> str | None:
    return _FORMATS.get(suffix(name))


def is_passed_over(relative_path: str) -> bool:
    """Hidden files, READMEs and dataset metadata."""
    parts = relative_path.split("/")
    return any(part.startswith(".") or part == "__MACOSX" for part in parts) or bool(_METADATA.fullmatch(parts[-1]))
