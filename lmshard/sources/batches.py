"""What every format's reader takes, gives and raises."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format.events import Event

MAX_RECORD_BYTES = 128 << 20
BATCH_BYTES = 1 << 18  # a batch and its tokens stay in the CPU's cache
_RECORD_OVERHEAD = 16  # counted for each record, so that empty records fill a batch too
TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB. Split it into smaller records"
TOO_DEEP = "the record is nested too deeply (500 levels are always accepted). Flatten it"
NOT_UTF8 = "the record is not valid UTF-8. If the file has another encoding, name it with --encoding"
STORED_NOT_UTF8 = "the value is binary data, and not UTF-8 text. Read another column, or store this one as text"


class Reading(Struct, frozen=True):
    """How to read an input. A reader yields texts, or whole records if `columns` names the fields that are needed."""

    text_field: str | None = None
    columns: tuple[str, ...] | None = None
    format: str | None = None
    encoding: str | None = None
    separator: str | None = None
    guessing: bool = False  # the kind of the records is not known yet
    other_columns: bool = False  # whether a table's other columns are wanted too, unless they hold binary data
    where: str | None = None  # the condition that a record must pass

    @property
    def text_fields(self) -> tuple[str, ...]:
        return (self.text_field,) if self.text_field else ("text", "content")


@dataclass
class RecordBatch:
    """Records in file order.

    Rows count from 1 at the start of the unit. Each row is either in `rows` or has an event that says why not. One
    `filtered` event stands for a run of rows (see where/rejections.py).
    """

    rows: Sequence[int]
    values: list[Any]
    last_row: int
    events: list[Event] = field(default_factory=list)
    fields: list[str] = field(default_factory=list)  # for messages: the fields of a record that lacks the text field
    flawed: dict[int, Any] = field(default_factory=dict)  # by row: bad records that --where may yet reject


Sift = Callable[[RecordBatch], RecordBatch]  # takes out the records that fail --where


class Noted(NamedTuple):
    """A record that is kept, with a note about it."""

    record: Any
    note: Event


class Flawed(NamedTuple):
    """A bad record whose fields can still be told apart. It is no fault if --where rejects it."""

    record: Any
    fault: Event


class BrokenFile(LmshardError):
    """A fault after which no one can say how many records are lost, so it is never skipped."""

    def __init__(self, detail: str, line: int | None = None) -> None:
        super().__init__(detail)
        self.line = line


class Unreachable(BrokenFile):
    """The file may be sound, but could not be fetched."""


def batched(records: Iterator[tuple[Any, int]]) -> Iterator[RecordBatch]:
    """Number (record, size) pairs and gather them into batches. A bad record arrives as an Event, or as Flawed."""
    rows: list[int] = []
    batch = RecordBatch(rows, [], 0)
    size = 0
    try:
        for row, (record, record_size) in enumerate(records, 1):
            batch.last_row = row
            size += record_size + _RECORD_OVERHEAD
            if isinstance(record, Noted):
                batch.events.append(record.note._replace(row=row))
                rows.append(row)
                batch.values.append(record.record)
            elif isinstance(record, Event):
                batch.events.append(record._replace(row=row))
            elif isinstance(record, Flawed):
                batch.events.append(record.fault._replace(row=row))
                batch.flawed[row] = record.record
            else:
                rows.append(row)
                batch.values.append(record)
            if size >= BATCH_BYTES:
                yield batch
                rows = []
                size = 0
                batch = RecordBatch(rows, [], row)
    except BrokenFile:
        yield batch  # a run with --max-docs may end before the fault
        raise
    yield batch
