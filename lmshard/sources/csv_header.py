"""How a CSV or TSV file is laid out, from its first lines."""

import csv
from collections.abc import Iterable
from typing import NamedTuple

from lmshard.lookup import match_name
from lmshard.sources.batches import BrokenFile, Reading
from lmshard.sources.question_table import QuestionColumns, find_question_columns, require_header

TITLE_LINES = 20


class Table(NamedTuple):
    delimiter: str
    names: list[str] | None  # None for MMLU's files, which have no header: a question, its choices and a letter
    width: int
    lines_before: int  # how many lines lie above the first record
    spaced: bool  # whether a space follows each delimiter
    questions: QuestionColumns | None = None  # if there are no names


def find_table(head: list[str], form: str, reading: Reading) -> Table:
    """The header is the first line to name a wanted field, provided that the lines above it look like titles."""
    delimiters = ",;\t|" if form == "csv" else "\t,;|"
    wanted = _header_names(reading)
    for number in range(min(TITLE_LINES, len(head))):
        cells_by_delimiter = {delimiter: _cells(head[number:], delimiter) for delimiter in delimiters}
        widest_first = sorted(cells_by_delimiter.items(), key=lambda item: len(item[1]), reverse=True)
        for delimiter, cells in widest_first:
            if not _are_titles(head[:number], delimiter, cells):
                continue  # this may be a record in which some value happens to be "text"
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:] if cell)
            if questions := find_question_columns(head[number:], delimiter, reading):
                return Table(delimiter, None, questions.width, number + questions.header_lines, spaced, questions)
            if any(match_name(cells, field) for field in wanted):
                repeated = [field for field in wanted if cells.count(field) > 1]
                if repeated:
                    raise BrokenFile(f"two columns are named {repeated[0]!r}. Rename one", number + 1)
                header_lines = 1 + "".join(cells).count("\n")
                return Table(delimiter, cells, width=len(cells), lines_before=number + header_lines, spaced=spaced)
    # No line names a wanted field, so the first line is taken for the header.
    delimiter = max(delimiters, key=lambda delimiter: len(_cells(head, delimiter)))
    require_header(head, delimiter)
    names = _cells(head, delimiter)
    return Table(delimiter, names, width=len(names), lines_before=1, spaced=False)


def _header_names(reading: Reading) -> list[str]:
    """The names by which to recognise the header."""
    if not reading.columns:
        return list(reading.text_fields)
    # Columns named by one letter are left out, because the answer to a question looks the same.
    return [column for column in reading.columns if len(column) > 1]


def _are_titles(lines: list[str], delimiter: str, cells_below: list[str]) -> bool:
    """Whether the lines end with a blank one, or all have fewer cells than the line below them."""
    widths = [_filled(_cells([line], delimiter)) for line in lines]
    return not widths or widths[-1] == 0 or max(widths) < _filled(cells_below)


def _cells(lines: Iterable[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter), [])
    except csv.Error:
        return []


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
