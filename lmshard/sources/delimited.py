"""CSV and TSV. A row is a record below the header."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from lmshard.format.events import BadRecord, Event
from lmshard.sources.batches import (
    MAX_RECORD_BYTES,
    NOT_UTF8,
    TOO_LARGE,
    BrokenFile,
    Flawed,
    Noted,
    Reading,
    RecordBatch,
    batched,
)
from lmshard.sources.csv_header import TITLE_LINES, Table, find_table
from lmshard.sources.csv_rows import count_merged, is_header_again, require_same_order
from lmshard.sources.decoding import Chunks
from lmshard.sources.jsonl import OVERLONG, line_batches
from lmshard.sources.selection import SURROGATE

_SPLIT_AND_EXTENSION = re.compile(r"(_(test|val|dev|train))?\..*", re.IGNORECASE)


def read_delimited(chunks: Chunks, form: str, name: str, reading: Reading) -> Iterator[RecordBatch]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines = _lines(chunks)
    head = list(itertools.islice(lines, 10 * TITLE_LINES))
    table = find_table(head, form, reading)
    subject = _SPLIT_AND_EXTENSION.sub("", PurePosixPath(name).name)  # MMLU names its files like anatomy_test.csv
    return batched(_records(itertools.chain(head[table.lines_before :], lines), table, form, subject))


def _records(lines: Iterator[str], table: Table, form: str, subject: str) -> Iterator[tuple[Any, int]]:
    quoting: Any = csv.QUOTE_NONE if form == "tsv-unquoted" else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=table.delimiter, quoting=quoting, skipinitialspace=table.spaced, strict=True)
    while True:
        lines_read = reader.line_num
        line = table.lines_before + lines_read + 1
        try:
            cells = next(reader)
            if not any(map(str.strip, cells)) and not len(cells) == table.width == 1:
                yield Event(0, "empty_row", line=line), 0
            elif table.names and is_header_again(cells, table.names):
                require_same_order(cells, table.names, line)
                yield Event(0, "repeated_header", line=line), 0
            else:
                record: Any = _record(cells, table, subject)
                if any(not cell.isascii() and SURROGATE.search(cell) for cell in cells):
                    record = Flawed(record, Event(0, "invalid_utf8", NOT_UTF8, line))
                elif reader.line_num > lines_read + 1 and (merged := count_merged(cells, table.delimiter)):
                    record = Noted(record, Event(0, "merged_rows", f"{merged:,} rows became one", line))
                yield record, sum(map(len, cells))
        except StopIteration:
            return
        except BadRecord as bad:
            yield Event(0, bad.reason, bad.detail, line), 0
        except csv.Error as error:
            detail = f"the quoting is broken ({error}). Fix the row"
            if table.delimiter == "\t":
                detail += "; if quotes are text, pass --format tsv-unquoted"
            may_have_swallowed_rows = reader.line_num > lines_read + 1 or "end of data" in str(error)
            if may_have_swallowed_rows:
                raise BrokenFile(TOO_LARGE if "field limit" in str(error) else detail, line) from None
            yield Event(0, "broken_row", detail, line), 0


def _record(cells: list[str], table: Table, subject: str) -> dict[str, Any]:
    width = table.width
    if len(cells) < width or any(cells[width:]):
        remedy = f"Quote cells that hold a {table.delimiter!r} or a newline"
        raise BadRecord("broken_row", f"the row has {len(cells)} cells, not {width}. {remedy}")
    if table.questions:
        return table.questions.record(cells, subject)
    return dict(zip(table.names or (), cells))


def _lines(chunks: Chunks) -> Iterator[str]:
    for number, line in enumerate(itertools.chain.from_iterable(line_batches(chunks)), 1):
        if line is OVERLONG:
            raise BrokenFile(TOO_LARGE, number)
        if b"\r" in line:  # old Mac spreadsheets end their rows with a carriage return alone
            for piece in line.splitlines(keepends=True):
                yield piece.decode("utf-8", "surrogateescape")
        else:
            yield line.decode("utf-8", "surrogateescape")
