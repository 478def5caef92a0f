"""CSV and TSV. A row is a record below the header."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any

from lmshard.format.events import Event
from lmshard.sources.decoding import Chunks
from lmshard.sources.fields import SURROGATE, match_name
from lmshard.sources.jsonl import OVERLONG, line_batches
from lmshard.sources.model import BATCH_BYTES, MAX_RECORD_BYTES, NOT_UTF8, TOO_LARGE, Batch, BrokenFile, Reading

_TITLE_LINES = 20


def read_delimited(chunks: Chunks, form: str, name: str, reading: Reading) -> Iterator[Batch]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = _lines(chunks)
    head = list(itertools.islice(lines, 10 * _TITLE_LINES))
    quoting = csv.QUOTE_NONE if form == "tsv-unquoted" else csv.QUOTE_MINIMAL
    delimiter, header, skipped = _find_header(head, form, reading)
    if reading.columns and skipped is None and (first := _mmlu_row(head, delimiter)):
        header, skipped = None, 0
    width, skipped = len(first if header is None else header), 1 if skipped is None else skipped
    table = csv.reader(itertools.chain(head[skipped:], lines), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    subject = re.sub(r"(_(test|val|dev|train))?\..*", "", PurePosixPath(name).name, flags=re.IGNORECASE)

    rows: list[int] = []
    batch, size = Batch(rows, [], 0), 0
    while True:
        line, row = skipped + table.line_num + 1, batch.last_row + 1
        try:
            cells = next(table)
        except StopIteration:
            break
        except csv.Error as error:
            detail = (
                f"the quoting is broken ({error}). Fix the row"
                + "; if quotes are text, pass --format tsv-unquoted" * (delimiter == "\t")
            )
            if skipped + table.line_num > line or "end of data" in str(error):  # it may have swallowed other rows
                yield batch
                raise BrokenFile(TOO_LARGE if "field limit" in str(error) else detail, line) from None
            batch.events.append(Event(row, "broken_row", detail, line))
        else:
            if not any(map(str.strip, cells)) and (width > 1 or not cells):
                continue
            size += sum(map(len, cells)) + 64
            if len(cells) < width or any(cells[width:]):
                detail = (
                    f"the row has {len(cells)} cells, not {width}. Quote cells that hold a {delimiter!r} or a newline"
                )
                batch.events.append(Event(row, "broken_row", detail, line))
            elif any(not cell.isascii() and SURROGATE.search(cell) for cell in cells):
                batch.events.append(Event(row, "invalid_utf8", NOT_UTF8, line))
            else:
                rows.append(row)
                batch.values.append(_question(cells[:width], subject) if header is None else dict(zip(header, cells)))
        batch.last_row = row
        if size >= BATCH_BYTES:
            yield batch
            rows, size = [], 0
            batch = Batch(rows, [], row)
    yield batch


def _lines(chunks: Chunks) -> Iterator[str]:
    for number, line in enumerate(itertools.chain.from_iterable(line_batches(chunks)), 1):
        if line is OVERLONG:
            raise BrokenFile(TOO_LARGE, number)
        # Old Mac spreadsheets end their rows with a carriage return alone.
        for piece in line.splitlines(keepends=True) if b"\r" in line else (line,):
            yield piece.decode("utf-8", "surrogateescape")


def _cells(lines: Iterable[str], delimiter: str) -> list[str]:
    try:
        return next(csv.reader(lines, delimiter=delimiter), [])
    except csv.Error:
        return []


def _find_header(head: list[str], form: str, reading: Reading) -> tuple[str, list[str] | None, int | None]:
    """The delimiter, the header, and the number of lines up to its end: None if no line names a wanted field."""
    delimiters = ",;\t|" if form == "csv" else "\t,;|"
    # Columns named by a letter are left out: a question's answer looks the same.
    wanted = [field for field in reading.columns or reading.text_fields if len(field) > 1 or not reading.columns]
    for number, line in enumerate(head[:_TITLE_LINES]):
        split = [(delimiter, _cells([line], delimiter)) for delimiter in delimiters]
        for delimiter, cells in sorted(split, key=lambda pair: -len(pair[1])):
            if any(match_name(cells, field) for field in wanted) and not (
                reading.columns and _mmlu_row(head, delimiter)
            ):
                if repeated := next((field for field in wanted if cells.count(field) > 1), None):
                    raise BrokenFile(f"two columns are named {repeated!r}. Rename one", number + 1)
                return delimiter, cells, number + 1
    delimiter = max(delimiters, key=lambda delimiter: (bool(_mmlu_row(head, delimiter)), len(_cells(head, delimiter))))
    return delimiter, _cells(head, delimiter), None


def _mmlu_row(head: list[str], delimiter: str) -> list[str]:
    """The first row, if it is a question, its choices and a letter, as in MMLU's files, which have no header."""
    cells = _cells((line for line in itertools.dropwhile(str.isspace, head)), delimiter)
    is_question = len(cells) >= 4 and re.fullmatch("[A-Z]", cells[-1].strip())
    return cells if is_question and not match_name(cells, "question") else []


def _question(cells: list[str], subject: str) -> dict[str, Any]:
    return {"question": cells[0], "choices": cells[1:-1], "answer": cells[-1], "subject": subject}
