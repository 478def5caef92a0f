"""Tell, from its start, that what is read as plain text holds many documents."""

import re

_LINES = 50
_OBJECT_START = re.compile(rb"""\s*\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")
_AS_JSON_LINES = "Convert it to JSON Lines, or cut it with --separator"
# A pattern for the file's start, what such a file is, and the remedy.
_SIGNATURES = [
    (rb"WARC/\d|filedesc://", "a web archive", "Use a whole WET file"),
    (rb'\[\s*[{"]\s*["\w][^\n]*"\s*[:,\]]|\{\s*"[^"\n]*"\s*:', "JSON", "Pass --format json"),
    (rb"(<\?xml[^>]*>\s*)?<mediawiki\b", "a MediaWiki dump", _AS_JSON_LINES),
    (rb"(?i:<doc[ >])", "a series of <doc> elements", _AS_JSON_LINES),
    (rb"<\?xml\b", "XML", _AS_JSON_LINES),
    (rb"From \S+ [^\n]*\d\d:\d\d[^\n]*\n[\w-]+:", "a mailbox", _AS_JSON_LINES),
    (rb"(--[^\n]*\n\s*)*--[^\n]*(SQL|MariaDB)[^\n]* dump|PRAGMA |BEGIN TRANSACTION;", "an SQL dump", _AS_JSON_LINES),
    (rb"((--|/\*|DROP |SET )[^\n]*\n\s*)*(CREATE TABLE|INSERT INTO) ", "an SQL dump", _AS_JSON_LINES),
    (rb"# (newdoc|sent_id|global\.columns)\b|-DOCSTART-", "a CoNLL file", _AS_JSON_LINES),
    (rb"(---\s*)?- \w+:.*\n([ \t].*\n|\r?\n)*- \w+:", "a YAML list", _AS_JSON_LINES),
    (rb"(__label__.*\n){2}", "fastText's lines", _AS_JSON_LINES),
    (rb"PMID- |TY  - |@\w+\{[^\s,]*,\s+\w+\s*=", "a bibliography", _AS_JSON_LINES),
    (rb"\{\\rtf", "RTF", "Save it as plain text"),
]
_ELEMENT = re.compile(rb"<([A-Za-z][\w:-]*)[\s>]")
_HTML_PAGE = re.compile(rb"<html[\s>]", re.IGNORECASE)
_FEWEST_ROWS = 3


def first_lines(head: bytes) -> list[bytes]:
    return [line for line in head.split(b"\n", _LINES)[:_LINES] if line.strip()]


def count_objects(lines: list[bytes]) -> int:
    """How many of the lines begin as a JSON object, or a Python dict, does."""
    return sum(_OBJECT_START.match(line) is not None for line in lines)


def describe_dump(head: bytes, suggested: str | None) -> str | None:
    """What the file looks like and how to read it, or None if it looks like one document."""
    start = head.lstrip()
    lines = first_lines(start)
    if 2 * count_objects(lines) > len(lines):
        return "it looks like JSON Lines. Pass --format jsonl"
    for pattern, what, remedy in _SIGNATURES:
        if re.match(pattern, start):
            return f"it looks like {what}. {remedy}"
    if suggested in ("csv", "tsv", "json", "jsonl"):
        return f"it is named like {suggested}. Pass --format {suggested}"
    if suggested != "text" and _repeats_an_element(start):
        return f"it looks like a series of XML or HTML records. {_AS_JSON_LINES}"
    for delimiter, form in ((b"\t", "tsv"), (b",", "csv"), (b";", "csv")):
        if _is_table(lines, delimiter):
            return f"it looks like a table. Pass --format {form}, with a header line that names the columns"
    return None


def _repeats_an_element(start: bytes) -> bool:
    if len(_HTML_PAGE.findall(start)) > 1:
        return True
    if _HTML_PAGE.search(start) or not _ELEMENT.match(start):
        return False
    names = _ELEMENT.findall(start)
    return any(names.count(name) > 1 for name in names[:2])


def _is_table(lines: list[bytes], delimiter: bytes) -> bool:
    """Whether all lines have equally many cells. In prose, a space follows a comma, and a tab begins a line."""
    rows = lines[:-1] if len(lines) > _FEWEST_ROWS else lines  # the last may be cut
    if len(rows) < _FEWEST_ROWS:
        return False
    between_cells = re.compile(re.escape(delimiter) + rb"(?=\S)")
    counts = (len(between_cells.findall(row.strip())) for row in rows)
    first = next(counts)
    return first > 0 and all(count == first for count in counts)
