"""What every format's reader takes, gives and raises.

A reader takes a `Reading`, parses records, and gives them in a `RecordBatch` at a time. `select` then reduces each
record to its text, unless the caller wants whole records. A record that cannot be used becomes an event of its batch;
a fault that leaves the rest of the file in doubt raises `BrokenFile`.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.fields import MISSING, find_path, lookup
from lmshard.format.events import Event

MAX_RECORD_BYTES = 128 << 20  # parsed, a record that is all tiny lists takes 20 to 30 times its size in memory
BATCH_BYTES = 1 << 20  # large enough that a batch's fixed costs vanish; more would only spill from the CPU's cache
SURROGATE = re.compile("[\ud800-\udfff]")
RECORD_OVERHEAD = 64  # counted for each record, which costs about that as a Python object however short it is
_MOST_FIELD_NAMES = 50

TOO_LARGE = f"the record is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB. Split it into smaller records"
TOO_DEEP = "the record is nested too deeply (500 levels are always accepted). Flatten it"
NOT_UTF8 = "the record is not valid UTF-8. If the file has another encoding, name it with --encoding"
STORED_NOT_UTF8 = "the value is binary data, and not UTF-8 text. Read another column, or store this one as text"
KEYED_BY_ROW = "keyed by row number. Save the records as a list, as pandas does with orient='records'"
_IF_TOKEN_IDS = "If these are token ids, pass --kind tokens, which reads them from a field input_ids or --ids-field"
_KINDS = {bool: "a boolean", int: "a number", float: "a number", list: "a list", dict: "an object", str: "a string"}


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
    keep: tuple[str, ...] = ()  # the fields whose values go to each batch's `kept`

    @property
    def text_fields(self) -> tuple[str, ...]:
        return (self.text_field,) if self.text_field else ("text", "content")


class Kept(NamedTuple):
    """The fields that --keep names, of a batch's records that passed --where."""

    rows: Sequence[int]
    columns: list[list[Any]]  # as the conditions see them


@dataclass
class RecordBatch:
    """Records in file order.

    Rows count from 1 at the start of the unit. Each row is either in `rows` or has an event that says why not. One
    `filtered` event stands for consecutive rows that --where rejected.
    """

    rows: Sequence[int]
    values: list[Any]
    last_row: int
    events: list[Event] = dataclasses.field(default_factory=list)
    example: dict[str, Any] | None = None  # for messages: a record with no text field, or the outline of a table
    flawed: dict[int, Any] = dataclasses.field(default_factory=dict)  # by row: bad records that --where may yet reject
    kept: Kept | None = None

    @property
    def fields(self) -> list[str]:
        return field_names(self.example or {})


BatchFilter = Callable[[RecordBatch], RecordBatch]  # takes out the records that fail --where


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
            size += record_size + RECORD_OVERHEAD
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


# From parsed records to what the caller asked for.


def select_all(
    batches: Iterator[RecordBatch],
    reading: Reading,
    may_need_repair: bool = False,
    where: BatchFilter | None = None,
    has_cells: bool = False,
) -> Iterator[RecordBatch]:
    """`select` for a whole file, which keeps to the field that its first records have."""
    field = TextField(reading.text_fields)
    for number, batch in enumerate(batches):
        if number == 0:
            field = TextField.of(batch.values, reading, has_cells)
        yield select(where(batch) if where else batch, reading, field, may_need_repair)


class TextField(NamedTuple):
    """Where the records of a file have their text, going by its first ones."""

    candidates: tuple[str, ...]
    beside: frozenset[str] = frozenset()  # the fields that are filled in records with a text
    nulls: tuple[Any, ...] = (None,)

    @classmethod
    def of(cls, firsts: Sequence[Any], reading: Reading, has_cells: bool = False) -> "TextField":
        chosen = choose_field(firsts, reading.text_fields)
        field = cls((chosen.name,) if chosen else reading.text_fields, nulls=(None, "") if has_cells else (None,))
        with_text = (
            each for each in firsts if isinstance(each, dict) and field.value(each) not in (MISSING, *field.nulls)
        )
        return field._replace(beside=frozenset(name for record in with_text for name in field._filled(record)))

    def value(self, record: dict[str, Any]) -> Any:
        """A record of another sort lacks the field, though a table gives it a null there. Its own fields show that."""
        for name in self.candidates:
            if (value := lookup(record, name)) is not MISSING:
                return MISSING if value in self.nulls and not self.beside.issuperset(self._filled(record)) else value
        return MISSING

    def _filled(self, record: dict[str, Any]) -> list[str]:
        return [name for name, value in record.items() if value not in self.nulls]


def select(batch: RecordBatch, reading: Reading, field: TextField, may_need_repair: bool) -> RecordBatch:
    """Reduce parsed records to what `reading` asks for."""
    records = keep_objects(batch).values
    if reading.columns is None:
        batch.values = list(map(field.value, records))
        lacking = (record for record, value in zip(records, batch.values) if value is MISSING)
        batch.example = batch.example or next(lacking, None)
        return keep_texts(batch, may_need_repair)
    if may_need_repair:
        _repair_columns(batch, reading.columns)
    return batch


class ChosenField(NamedTuple):
    name: str  # as it was asked for
    path: tuple[str, ...]  # the keys that lead to it, as the file spells them


def choose_field(records: Sequence[Any], candidates: tuple[str, ...]) -> ChosenField | None:
    """The first candidate that any of a file's first records has."""
    for field in candidates:
        for record in records:
            if path := find_path(record, field):
                return ChosenField(field, path)
    return None


def keep_texts(batch: RecordBatch, may_need_repair: bool = False) -> RecordBatch:
    """Leave only texts worth encoding in `values`, with an event for each other value."""
    if not may_need_repair and _all_good_texts(batch.values):
        return batch
    rows, texts = [], []
    for row, value in zip(batch.rows, batch.values):
        if isinstance(value, bytes):
            try:
                value = value.decode()
            except UnicodeDecodeError:
                batch.events.append(Event(row, "invalid_utf8", STORED_NOT_UTF8))
                continue
        if value is None:
            batch.events.append(Event(row, "null"))
        elif value is MISSING:
            batch.events.append(Event(row, "missing_field"))
        elif not isinstance(value, str):
            batch.events.append(Event(row, "not_text", _why_not_text(value)))
        elif not value or value.isspace():
            batch.events.append(Event(row, "blank"))
        elif len(value) > MAX_RECORD_BYTES:
            batch.events.append(Event(row, "too_large", TOO_LARGE))
        else:
            if may_need_repair and not value.isascii() and SURROGATE.search(value):
                value = repair(value)
                batch.events.append(Event(row, "lone_surrogate"))
            rows.append(row)
            texts.append(value)
    batch.rows, batch.values = rows, texts
    return batch


def keep_objects(batch: RecordBatch) -> RecordBatch:
    """Leave only records that have fields. A bare list of messages gets one."""
    if not set(map(type, batch.values)) <= {dict}:
        values = ({"messages": value} if is_conversation(value) else value for value in batch.values)
        pairs = list(zip(batch.rows, values))
        for row, value in pairs:
            if value is None:
                batch.events.append(Event(row, "null"))
            elif not isinstance(value, dict):
                detail = f'the record is {_kind_of(value)}, not an object. Write it like {{"text": "..."}}'
                if _are_ids(value):
                    detail = f"the record is a list of numbers, not an object. {_IF_TOKEN_IDS}"
                batch.events.append(Event(row, "not_an_object", detail))
        batch.rows = [row for row, value in pairs if isinstance(value, dict)]
        batch.values = [value for _, value in pairs if isinstance(value, dict)]
    return batch


def is_conversation(value: Any) -> bool:
    """Whether this is a list that begins with a message."""
    if not isinstance(value, list) or not value or not isinstance(first := value[0], dict):
        return False
    return ("role" in first and ("content" in first or "parts" in first)) or {"from", "value"} <= first.keys()


def _all_good_texts(values: list[Any]) -> bool:
    """The usual case, checked without a loop in Python: all are strings, and none is blank or too large."""
    return (
        set(map(type, values)) <= {str}
        and all(values)
        and not any(map(str.isspace, values))
        and max(map(len, values), default=0) <= MAX_RECORD_BYTES
    )


def repair(value: Any) -> Any:
    """The value with U+FFFD for each lone surrogate in it."""
    if isinstance(value, str):
        return SURROGATE.sub("\ufffd", value)
    if isinstance(value, dict):
        return {repair(key): repair(item) for key, item in value.items()}
    if isinstance(value, list):
        return [repair(item) for item in value]
    return value


def _repair_columns(batch: RecordBatch, columns: tuple[str, ...]) -> None:
    """Replace lone surrogates, in place, in the fields that will be read."""
    wanted = {column.partition(".")[0].casefold() for column in columns}
    for row, record in zip(batch.rows, batch.values):
        read = {name: value for name, value in record.items() if name.casefold() in wanted}
        try:
            repaired = repair(read)
        except RecursionError:  # the encoder will refuse it
            continue
        if repaired != read:
            record.update(repaired)
            batch.events.append(Event(row, "lone_surrogate"))


# For messages.


def field_names(record: dict[str, Any], depth: int = 2) -> list[str]:
    """The fields of a record, with dotted paths to nested ones."""
    names = []
    for name, value in list(record.items())[:_MOST_FIELD_NAMES]:
        if isinstance(value, dict) and value and depth:
            names += [f"{name}.{inner}" for inner in field_names(value, depth - 1)]
        else:
            names.append(str(name))
    return [SURROGATE.sub("\ufffd", name) for name in names[:_MOST_FIELD_NAMES]]


def _why_not_text(value: Any) -> str:
    if _are_ids(value):
        return f"the text is a list of numbers, not a string. {_IF_TOKEN_IDS}"
    if isinstance(value, list) and set(map(type, value)) == {str}:
        return "the text is a list of strings, not a string. Join them, or make a record of each"
    if isinstance(value, dict) and value and all(str(key).isdigit() for key in value):
        return f"the text is a whole column, {KEYED_BY_ROW}"
    if isinstance(value, dict) and value:
        return (
            f"the text is an object, not a string. Reach one of {field_names(value)!s:.200} with a dot in --text-field"
        )
    return f"the text is {_kind_of(value)}, not a string. Fix the record, or check --text-field"


def _kind_of(value: Any) -> str:
    return _KINDS.get(type(value), f"a {type(value).__name__}")


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}
