"""Tell a file's format from its first bytes."""

import json
import re

from lmshard.sources.batches import BrokenFile
from lmshard.sources.binary import refuse_binary
from lmshard.sources.dumps import count_objects, first_lines
from lmshard.sources.names import suffix, suggested_format

_HTML = re.compile(rb"(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|error)\b", re.IGNORECASE)
_ERROR_TITLE = re.compile(rb"<error>|<(title|h1)>[^<]*(\b[45]\d\d\b|error|not found|denied|forbidden)", re.IGNORECASE)
_OBJECT_START = re.compile(rb'\{\s*"[^"]*"\s*:')
_OBJECT_WITH_ONE_LINE_KEY = re.compile(rb'\{\s*"[^"\n]*"\s*:')
_ARRAY_OF_OBJECTS = re.compile(rb"\[\s*\{")
_ARRAY_OF_KEYED_OBJECTS = re.compile(rb'\[\s*\{\s*"')
_VALUE_BELOW_ARRAY = re.compile(rb"\]\s*\n[\[{]")  # an array ends, and a new line begins another value

_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1\0\0"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_WARC_START = re.compile(rb"WARC/\d\.\d+\r?\n[\w-]+:")


def binary_format(head: bytes) -> str | None:
    if head.startswith(_PARQUET_MAGIC) and b"\0" in head:  # text may begin with the same letters
        return "parquet"
    if head.startswith((_ARROW_FILE_MAGIC, _ARROW_STREAM_MAGIC)):
        return "arrow"
    return None


def is_warc(head: bytes) -> bool:
    return _WARC_START.match(head) is not None


def text_format(head: bytes, name: str, declared: str | None, fields: tuple[str, ...]) -> str:
    """The format of a file whose first bytes, as UTF-8, are `head`."""
    suggested = suggested_format(name)
    start = head.lstrip()
    if start.startswith(b"version https://git-lfs.github.com/spec/"):
        raise BrokenFile("this is a Git LFS pointer, not the data. Run `git lfs pull`", 1)
    if declared:
        if not _OBJECT_START.match(start):
            refuse_binary(head, may_hold_zeros=True)
        return declared
    if _is_stray_html(start, name):
        raise BrokenFile(
            "this is an HTML page, probably an error page from a failed download. Fetch the file again, or pass "
            "--format text if the page is the document",
            1,
        )
    first_line = start.partition(b"\n")[0].strip()
    if _ARRAY_OF_KEYED_OBJECTS.match(start) and suggested != "jsonl":
        return "json"
    if first_line.startswith(b"{") and _is_object(first_line, whole=b"\n" in start):
        return "jsonl"
    refuse_binary(head, may_hold_zeros=suggested in ("json", "jsonl"))
    if suggested in ("json", "jsonl"):
        return "json" if first_line == b"{" or _is_one_array(start, suggested) else "jsonl"
    if suggested in ("csv", "tsv"):
        return suggested
    if _OBJECT_WITH_ONE_LINE_KEY.match(start) and suggested is None:
        return "json" if first_line == b"{" else "jsonl"
    if _has_objects_below(start, suggested):
        return "jsonl"
    if _is_csv_header(first_line, fields):
        return "csv"
    if suggested in ("parquet", "arrow", "wet"):
        raise BrokenFile(f"this is not a whole {suggested} file. Fetch it again, or name its true --format")
    return "text"


def _is_stray_html(start: bytes, name: str) -> bool:
    """Whether this is a web page under another kind of name. In a text file, only an error page counts."""
    if not _HTML.match(start) or suffix(name) in (".html", ".htm"):
        return False
    return suggested_format(name) != "text" or _ERROR_TITLE.search(start) is not None


def _is_one_array(start: bytes, suggested: str) -> bool:
    """Whether the file is a single array, and not JSON Lines whose first line happens to be an array."""
    if not start.startswith(b"["):
        return False
    if suggested == "jsonl" and not _ARRAY_OF_OBJECTS.match(start):  # it takes more to overrule the name
        return False
    return not _VALUE_BELOW_ARRAY.search(start)


def _has_objects_below(start: bytes, suggested: str | None) -> bool:
    """Whether this is JSON Lines with a broken first line. It takes more to overrule the name of a text file."""
    below = first_lines(start)[1:]
    objects = count_objects(below)
    if suggested == "text":
        return objects == len(below) > 1
    return 2 * objects > len(below)


def _is_csv_header(line: bytes, fields: tuple[str, ...]) -> bool:
    """Whether a line is a list of single words, one of which is a wanted field."""
    cells = re.split(r"[,;\t]", line.decode(errors="replace").replace('"', "").casefold())
    names_a_field = any(field.casefold() in cells for field in fields)
    return len(cells) > 1 and names_a_field and not any(" " in cell for cell in cells)


def _is_object(line: bytes, whole: bool) -> bool:
    """Whether a line is a JSON object or, if its end is not in sight, begins as one."""
    if not whole:
        return _OBJECT_START.match(line) is not None
    try:
        json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True
