"""How a CSV or TSV file is laid out, from its first lines."""

import csv
import re
from collections.abc import Iterable
from typing import NamedTuple

from lmshard.lookup import match_name
from lmshard.sources.batches import BrokenFile, Reading

TITLE_LINES = 20


class Table(NamedTuple):
    delimiter: str
    names: list[str] | None  # None for MMLU's files, which have no header: a question, its choices and a letter
    width: int
    lines_before: int  # the first record
    spaced: bool  # whether a space follows each delimiter


def find_table(head: list[str], form: str, reading: Reading) -> Table:
    """The header is the first line to name a wanted field, provided that the lines above it look like titles."""
    delimiters = ",;\t|" if form == "csv" else "\t,;|"
    # Columns named by a letter are left out: a question's answer looks the same.
    wanted = [field for field in reading.columns or reading.text_fields if len(field) > 1 or not reading.columns]
    for number in range(min(TITLE_LINES, len(head))):
        rows = [(delimiter, _cells(head[number:], delimiter)) for delimiter in delimiters]
        for delimiter, cells in sorted(rows, key=lambda row: -len(row[1])):
            above = [_filled(_cells([line], delimiter)) for line in head[:number]]
            # Else it is a record in which some value happens to be "text".
            below_titles = not above or not above[-1] or max(above) < _filled(cells)
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:] if cell)
            if below_titles and reading.columns and (width := _question_width(cells)):
                return Table(delimiter, None, width, number, spaced)
            if below_titles and any(match_name(cells, field) for field in wanted):
                if repeated := next((field for field in wanted if cells.count(field) > 1), None):
                    raise BrokenFile(f"two columns are named {repeated!r}. Rename one", number + 1)
                return Table(delimiter, cells, len(cells), number + 1 + "".join(cells).count("\n"), spaced)
    delimiter = max(delimiters, key=lambda delimiter: len(_cells(head, delimiter)))
    return Table(delimiter, names := _cells(head, delimiter), len(names), 1, spaced=False)


def _cells(lines: Iterable[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter), [])
    except csv.Error:
        return []


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _question_width(cells: list[str]) -> int:
    """The number of cells up to the answer, or 0 if this is no row of MMLU's."""
    width = max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)
    is_question = width >= 4 and re.fullmatch("[A-Z]", cells[width - 1].strip()) and not match_name(cells, "question")
    return width if is_question else 0
