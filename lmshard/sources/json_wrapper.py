"""Records that lie under the one list of a JSON object, as in {"version": 1, "data": [...]}. A row is an element."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from lmshard.format.events import Event
from lmshard.lookup import find_path, match_name
from lmshard.sources.batches import BrokenFile, Flawed, Noted, Reading, RecordBatch, Sift, batched
from lmshard.sources.decoding import Chunks
from lmshard.sources.json_array import JsonScanner, array_elements
from lmshard.sources.selection import repair, select_all

LOOK_BYTES = 1 << 20  # an object that goes on for longer than this is taken to be the whole file
_LONG_TEXT = 500  # characters; a title or a licence is shorter


class Wrapper(NamedTuple):
    key: str  # of the list
    reading: Reading  # for its elements
    is_named: bool  # by --text-field, as in data.text
    is_whole: bool  # whether the end of the object was in sight


class _Member(NamedTuple):
    """A value of the object, or one element of a value that is a list."""

    key: str
    value: Any
    size: int
    place: int | None = None  # in the list


def find_wrapper(head: bytes, reading: Reading) -> Wrapper | None:
    """None if the file begins with an ordinary record."""
    scanner = JsonScanner(iter([head]))
    if scanner.next_character() != "{":
        return None
    named_list, _, inner_field = (reading.text_field or "").partition(".")
    firsts: dict[str, Any] = {}  # the first record of each list
    is_whole = False
    try:
        for member in _members(scanner):
            is_first_record = member.place == 0 and _is_record(member.value)
            if is_first_record:
                firsts[member.key] = member.value
            if not member.place and _is_wanted(member, reading):
                return None
        if scanner.next_character():
            return None
        is_whole = True
    except BrokenFile:  # the head ends here, or the reader will report the fault
        pass
    if inner_field and (key := match_name(firsts, named_list)):
        return Wrapper(key, replace(reading, text_field=inner_field), True, is_whole)
    keys = [key for key, record in firsts.items() if _has_field(record, reading)] or list(firsts)
    return Wrapper(keys[0], reading, False, is_whole) if keys else None


def noting_unread_list(batches: Iterator[RecordBatch], head: bytes, reading: Reading) -> Iterator[RecordBatch]:
    """For a file that is read as records though it may be one object round a list, and has a text of its own."""
    key = None if reading.columns else _list_with_field(head, reading)
    for batch in batches:
        if key is not None and list(batch.rows) == [1]:
            flag = repair(f"--text-field {key}.{reading.text_field or 'text'}")
            batch.events.append(Event(1, "list_beside_text", f"to read the list instead, pass {flag}"))
        key = None
        yield batch


def _list_with_field(head: bytes, reading: Reading) -> str | None:
    scanner = JsonScanner(iter([head]))
    if scanner.next_character() != "{":
        return None
    key = None
    with suppress(BrokenFile):  # the head ends here
        for member in _members(scanner):
            if key is None and member.place == 0 and _is_record(member.value) and _has_field(member.value, reading):
                key = member.key
        if scanner.next_character():
            return None
    return key


def read_wrapped(chunks: Chunks, wrapper: Wrapper, sift: Sift | None) -> Iterator[RecordBatch]:
    records = _records(JsonScanner(chunks), wrapper)
    return select_all(batched(records), wrapper.reading, may_need_repair=True, sift=sift)


def _records(scanner: JsonScanner, wrapper: Wrapper) -> Iterator[tuple[Any, int]]:
    """Each record is held back until the next, so that the last can carry a note about the whole object."""
    held: tuple[Any, int] | None = None
    unread_text = None
    for member in _members(scanner):
        if member.key == wrapper.key:
            if held:
                yield held
            held = member.value, member.size
        elif wrapper.is_named or member.place:
            continue
        elif _is_wanted(member, wrapper.reading):
            raise _not_a_wrapper(wrapper, scanner)
        elif member.place == 0 and _has_field(member.value, wrapper.reading):
            raise _two_lists(wrapper, member.key, scanner)
        elif isinstance(member.value, str) and len(member.value) > _LONG_TEXT:
            unread_text = member.key
    if scanner.next_character():
        raise _not_a_wrapper(wrapper, scanner)
    if held and unread_text and not isinstance(held[0], Flawed):
        detail = repair(f"the list is {wrapper.key!r}, and the text {unread_text!r}")
        yield Noted(held[0], Event(0, "text_beside_list", detail)), held[1]
    elif held:
        yield held


def _members(scanner: JsonScanner) -> Iterator[_Member]:
    scanner.take("{")
    if scanner.take("}"):
        return
    while True:
        key, _ = scanner.value()
        if not isinstance(key, str) or not scanner.take(":"):
            raise scanner.broken("Expecting a key and ':'")
        if scanner.take("["):
            for place, (value, size) in enumerate(array_elements(scanner)):
                yield _Member(key, value, size, place)
        else:
            yield _Member(key, *scanner.value())
        if scanner.take("}"):
            return
        if not scanner.take(","):
            raise scanner.broken("Expecting ',' or '}'")


def _is_record(value: Any) -> bool:
    """A list of messages is one conversation, and not many records."""
    if not isinstance(value, dict):
        return False
    return not ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def _has_field(record: Any, reading: Reading) -> bool:
    return any(find_path(record, field) for field in reading.columns or reading.text_fields)


def _is_wanted(member: _Member, reading: Reading) -> bool:
    """Whether this is a field to read, which makes the object itself a record."""
    if member.place is None:
        return _has_field({member.key: member.value}, reading)
    holds_records = _is_record(member.value) and _has_field(member.value, reading)
    if holds_records and reading.columns:  # a list named `messages` holds turns, unless each has a list of its own
        lists = {key: value for key, value in member.value.items() if isinstance(value, list)}
        holds_records = any(match_name(lists, column) for column in reading.columns if column != "content")
    return _has_field({member.key: []}, reading) and not holds_records


def _not_a_wrapper(wrapper: Wrapper, scanner: JsonScanner) -> BrokenFile:
    return BrokenFile(
        f"the records seemed to lie under {wrapper.key!r}, but the file has other records too. If each line is a "
        "record, pass --format jsonl; otherwise save the records as one array",
        scanner.line(),
    )


def _two_lists(wrapper: Wrapper, other: str, scanner: JsonScanner) -> BrokenFile:
    remedy = "Save the one to read as a file of its own"
    if not wrapper.reading.columns:
        remedy = f"Choose one, as in --text-field {repair(wrapper.key)}.{wrapper.reading.text_fields[0]}"
    return BrokenFile(f"both {wrapper.key!r} and {other!r} hold a list of records. {remedy}", scanner.line())
