"""Rows of a CSV or TSV file that parse, but are not what they seem."""

import re

from lmshard.sources.batches import BrokenFile

_DIGIT = re.compile(r"\d")


def is_header_again(cells: list[str], names: list[str]) -> bool:
    """As `cat` leaves it, with any byte-order mark. The columns may be in another order."""
    if len(cells) != len(names) or len(cells[-1]) > max(map(len, names)) + len('\ufeff""'):
        return False
    return sorted(map(_plain, cells)) == sorted(map(_plain, names))


def require_same_order(header: list[str], names: list[str], line: int) -> None:
    if list(map(_plain, header)) != list(map(_plain, names)):
        raise BrokenFile("a second header has the columns in another order. Save each table as a file of its own", line)


def _plain(name: str) -> str:
    return name.strip('\ufeff" ').casefold()


def count_merged(cells: list[str], delimiter: str) -> int:
    """How many rows this record would be if its quotes were text, or 0 if its lines do not look like rows."""
    lines = delimiter.join(cells).splitlines()
    rows = [line.split(delimiter) for line in lines if line]
    if len(cells) < 2 or len(rows) < 2 or any(len(row) != len(cells) for row in rows):
        return 0
    if delimiter == "\t":  # text has few tabs, except as indentation
        is_indented = any(not row[0].strip() for row in rows[1:])
        return 0 if is_indented else len(rows)
    # Text has many commas, so it takes a column of like ids or labels, and no space after a comma.
    if any(cell.startswith(" ") for row in rows for cell in row):
        return 0
    return len(rows) if any(_are_labels(column) for column in zip(*rows)) else 0


def _are_labels(column: tuple[str, ...]) -> bool:
    are_words = all(cell and " " not in cell for cell in column)
    return are_words and len({_DIGIT.search(cell) is None for cell in column}) == 1
