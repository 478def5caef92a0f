"""Tell a file's format from its first bytes."""

import json
import re

from lmshard.sources.batches import BrokenFile
from lmshard.sources.names import suffix, suggested_format

_HTML = re.compile(rb"(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|error)\b", re.IGNORECASE)
_ERROR_TITLE = re.compile(rb"<error>|<(title|h1)>[^<]*(\b[45]\d\d\b|error|not found|denied|forbidden)", re.IGNORECASE)


def binary_format(head: bytes) -> str | None:
    if head.startswith(b"PAR1") and b"\0" in head:
        return "parquet"
    return "arrow" if head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")) else None


def text_format(head: bytes, name: str, declared: str | None, fields: tuple[str, ...]) -> str:
    """The format of a file whose first bytes, as UTF-8, are `head`."""
    suggested, start = suggested_format(name), head.lstrip()
    if start.startswith(b"version https://git-lfs.github.com/spec/"):
        raise BrokenFile("this is a Git LFS pointer, not the data. Run `git lfs pull`", 1)
    if declared:
        return declared
    if (
        _HTML.match(start)
        and suffix(name) not in (".html", ".htm")
        and (suggested != "text" or _ERROR_TITLE.search(start))
    ):
        raise BrokenFile(
            "this is an HTML page, probably an error page from a failed download. Fetch the file again, or pass "
            "--format text if the page is the document",
            1,
        )
    first_line = start.partition(b"\n")[0].strip()
    if re.match(rb'\[\s*\{\s*"', start) and suggested != "jsonl":
        return "json"
    if first_line.startswith(b"{") and _is_object(first_line, whole=b"\n" in start):
        return "jsonl"
    _refuse_binary(head, structured=suggested in ("json", "jsonl"))
    if suggested in ("json", "jsonl"):
        is_array = re.match(rb"\[\s*\{" if suggested == "jsonl" else rb"\[", start) and not re.search(
            rb"\]\s*\n[\[{]", start
        )
        return "json" if first_line == b"{" or is_array else "jsonl"
    if suggested in ("csv", "tsv"):
        return suggested
    if re.match(rb'\{\s*"[^"\n]*"\s*:', start) and suggested is None:
        return "json" if first_line == b"{" else "jsonl"
    cells = re.split(r"[,;\t]", first_line.decode(errors="replace").replace('"', "").casefold())
    if len(cells) > 1 and any(field.casefold() in cells for field in fields) and not any(" " in cell for cell in cells):
        return "csv"
    if suggested in ("parquet", "arrow"):
        raise BrokenFile(f"this is not a whole {suggested} file. Fetch it again, or name its format with --format")
    return "text"


def _is_object(line: bytes, whole: bool) -> bool:
    """Whether a line is a JSON object or, if its end is not in sight, begins as one."""
    if not whole:
        return re.match(rb'\{\s*"[^"]*"\s*:', line) is not None
    try:
        json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True


def _refuse_binary(head: bytes, structured: bool) -> None:
    if head.startswith((b"PK\x03\x04", b"7z\xbc\xaf")) or head[257:263] in (b"ustar\0", b"ustar "):
        raise BrokenFile("this is an archive. Unpack it, and name the folder")
    if head[:1024].count(b"\0") > len(head[:1024]) // 4 or (b"\0" in head[:16] and not structured):
        raise BrokenFile("this is binary data of no known format. If it is UTF-16, pass --encoding utf-16-le", 1)
