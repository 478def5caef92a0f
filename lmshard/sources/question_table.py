"""Tables without a header. MMLU's are read: each row is a question, its choices and a letter. Others are refused."""

import csv
import itertools
import re
import string
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from lmshard.lookup import match_name
from lmshard.sources.batches import BrokenFile, Reading

_NARROWEST = 4  # cells: the question, two choices and the answer
_MMLU_CHOICES = 4
_ROWS_TO_JUDGE_BY = 50
_SIGNS_OF_A_HEADER = 2  # a question may show any one of them
_REPEATS = 10  # a column whose values each come this often holds categories
_LETTERS = list(string.ascii_uppercase)
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")
_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T][\d:.+Z]+)?")
_IDENTIFIER = re.compile(r"[\w-]*\d[\w-]*", re.ASCII)
_ASKS = re.compile(r"[?\uff1f\u061f]|__|[:=]$")

Row = list[str]


class QuestionColumns(NamedTuple):
    question: int  # 1 if the rows begin with an index or an id
    width: int  # the cells up to the answer
    header_lines: int  # 1 if pandas has numbered the columns

    def record(self, cells: Row, subject: str) -> dict[str, Any]:
        question, *choices, answer = cells[self.question : self.width]
        return {"question": question, "choices": choices, "answer": answer, "subject": subject}


def find_question_columns(lines: list[str], delimiter: str, reading: Reading) -> QuestionColumns | None:
    """None unless these lines begin with a question. It takes more to guess the kind than to obey --kind choice."""
    if not reading.columns:
        return None
    rows = _rows(lines, delimiter)
    header_lines = 1 if rows and _numbers_the_columns(rows[0]) else 0
    rows = rows[header_lines:]
    if not rows or len(rows[0]) < _NARROWEST or rows[0][-1] not in _LETTERS or _is_header(rows, reading):
        return None
    width = len(rows[0])
    whole = [row for row in rows if len(row) == width]
    question = 1 if width > _NARROWEST and _begin_with_an_id(whole) else 0
    _require_question_first([row[question:] for row in whole], question)
    if reading.guessing and not _look_like_questions([row[question:] for row in whole]):
        return None
    return QuestionColumns(question, width, header_lines)


def require_header(lines: list[str], delimiter: str) -> None:
    """For a table whose first line names no wanted field: refuse it if that line is a row like the next."""
    rows = _rows(lines, delimiter)[:2]
    if not rows or len(rows[0]) < 2 or _shape(rows[0]) != _shape(rows[-1]):
        return
    first = rows[0]
    has_sentence = any(_is_wordy(cell) and cell.endswith((".", "?", "!")) for cell in first)
    if has_sentence or _NUMBER.fullmatch(first[0]) or (len(rows) > 1 and first[-1] in _LETTERS):
        remedy = "Add a line that names the columns"
        if len(first) >= _NARROWEST and first[-1] in _LETTERS:
            remedy += "; if each row is a question, its choices and a letter, pass --kind choice"
        raise BrokenFile(f"there is no header: the first line looks like a record. {remedy}", 1)


def _rows(lines: list[str], delimiter: str) -> list[Row]:
    """The first rows, without the blank cells at their ends. There are none if the first is blank."""
    rows: list[Row] = []
    with suppress(csv.Error):
        for cells in itertools.islice(csv.reader(lines, delimiter=delimiter), _ROWS_TO_JUDGE_BY):
            row = [cell.strip() for cell in cells]
            while row and not row[-1]:
                row.pop()
            if row:
                rows.append(row)
            elif not rows:
                break
    return rows


def _numbers_the_columns(row: Row) -> bool:
    names = row if row[0] else row[1:]
    return names == [str(number) for number in range(len(names))]


def _is_header(rows: list[Row], reading: Reading) -> bool:
    """Whether a first row that ends in a capital names columns all the same, as `prompt,answer,A,B,C,D` does."""
    first, *below = rows
    if match_name(first, "question"):
        return True
    letters = _LETTERS[: _LETTERS.index(first[-1]) + 1]
    ends_with_alphabet = len(letters) > 1 and first[-len(letters) :] == letters
    names_a_field = any(match_name(first, name) for name in reading.columns or () if len(name) > 1)
    unlike_rows_below = bool(below) and not any(row[-1] in _LETTERS for row in below)
    begins_with_a_name = not any(map(_is_wordy, first[:2]))
    return ends_with_alphabet + names_a_field + unlike_rows_below + begins_with_a_name >= _SIGNS_OF_A_HEADER


def _begin_with_an_id(rows: list[Row]) -> bool:
    firsts = [row[0] for row in rows]
    if not all(_IDENTIFIER.fullmatch(cell) for cell in firsts):
        return False
    counts_rows = any(firsts == [str(start + n) for n in range(len(rows))] for start in (0, 1))
    return counts_rows or _most(_is_wordy(row[1]) for row in rows)


def _require_question_first(rows: list[Row], columns_before: int) -> None:
    """A subject or a passage before the question would become the question, and shift every answer."""
    asking = [sum(bool(_ASKS.search(row[column])) for row in rows) for column in range(len(rows[0]) - 2)]
    most = max(asking)
    if 2 * most >= len(rows) and most > 2 * asking[0]:
        raise BrokenFile(
            f"there is no header, and the questions seem to be in column {columns_before + asking.index(most) + 1}. "
            "Add a line that names the columns, such as subject,passage,question,A,B,C,D,answer",
            1,
        )


def _look_like_questions(rows: list[Row]) -> bool:
    choices = len(rows[0]) - 2
    if not _most(row[-1] in _LETTERS[:choices] for row in rows):
        return False
    if not _most(_is_wordy(row[0]) for row in rows):
        return False
    columns = list(zip(*rows))[1:-1]
    if _differ_in(_DATE, columns):
        return False
    if 10 * sum(bool(_ASKS.search(row[0])) for row in rows) >= len(rows):
        return True
    # Nothing asks, so the choices must be alike. A column of years beside one of names is something else.
    if _differ_in(_NUMBER, columns) or any(_REPEATS * len(set(column)) <= len(rows) for column in columns):
        return False
    return choices == _MMLU_CHOICES or not all(row[0].endswith(".") for row in rows)


def _differ_in(pattern: re.Pattern[str], columns: list[tuple[str, ...]]) -> bool:
    """Whether all cells of one column match, and none of another."""
    matches = [{bool(pattern.fullmatch(cell)) for cell in column} for column in columns]
    return {True} in matches and {False} in matches


def _is_wordy(cell: str) -> bool:
    """Whether this could be a question, and is no name, number or code. Some scripts have no spaces."""
    has_no_spaces = len(cell) > 5 and sum(character.isascii() for character in cell) < len(cell) / 2
    return len(cell.split()) > 2 or has_no_spaces or bool(_ASKS.search(cell))


def _shape(row: Row) -> list[tuple[bool, bool]]:
    return [(bool(_NUMBER.fullmatch(cell)), cell in _LETTERS) for cell in row]


def _most(truths: Iterable[bool]) -> bool:
    found = list(truths)
    return 2 * sum(found) >= len(found)
