"""JSON Lines. A row is a line, and a unit owns the lines that begin in its range."""

import codecs
import io
import json
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from lmshard.format.events import BadRecord, Event
from lmshard.sources import selection
from lmshard.sources.batches import (
    BATCH_BYTES,
    MAX_RECORD_BYTES,
    NOT_UTF8,
    TOO_DEEP,
    TOO_LARGE,
    BrokenFile,
    Reading,
    RecordBatch,
    Sift,
)
from lmshard.sources.decoding import HEAD_BYTES, Chunks

OVERLONG = b"\xff overlong\n"  # stands in for a line that was not kept
_PARSE_ERRORS = (ValueError, RecursionError)
_OUTLINE_DECODER = msgspec.json.Decoder(dict[str, msgspec.Raw])
_SAMPLE_LINES = 200  # the text field is chosen from this many lines
_NEEDS_ESCAPE = re.compile(r'["\\\x00-\x1f]')  # msgspec refuses these characters in the name of a field


def line_batches(chunks: Chunks, skip_first: bool = False, within: int | None = None) -> Iterator[list[bytes]]:
    """The lines that begin in the first `within` bytes, a batch at a time."""
    lines: list[bytes] = []
    size = 0
    partial: list[bytes] = []  # the pieces of a line whose end has not been read yet
    partial_size = 0
    position = 0
    dropping = skip_first  # whether the current line is being thrown away
    while True:
        try:
            chunk = next(chunks)
        except StopIteration:
            break
        except BrokenFile:
            if lines:
                yield lines  # so that the fault is reported at the right line
            raise
        finished = False
        if within is not None and position + len(chunk) >= within:
            end = chunk.find(b"\n", max(0, within - 1 - position))
            finished = end >= 0 or dropping
            if end >= 0:
                chunk = chunk[: end + 1]
        position += len(chunk)
        found = io.BytesIO(chunk).readlines()
        rest = found.pop() if found and not found[-1].endswith(b"\n") else b""
        if found:
            if dropping:
                del found[0]
            elif partial:
                too_long = partial_size + len(found[0]) > MAX_RECORD_BYTES
                found[0] = OVERLONG if too_long else b"".join([*partial, found[0]])
            lines += found
            size += partial_size + len(chunk) - len(rest)
            finished = finished and not rest
            partial, partial_size = [], 0
            dropping = False
        if rest and not dropping:
            partial.append(rest)
            partial_size += len(rest)
        if partial_size > MAX_RECORD_BYTES:  # report it now: its end may be gigabytes away
            lines.append(OVERLONG)
            size = BATCH_BYTES
            partial, partial_size = [], 0
            dropping = True
        if finished:
            break
        if size >= BATCH_BYTES and lines:
            yield lines
            lines, size = [], 0
    if partial:
        lines.append(b"".join(partial))
    if lines:
        yield lines


def read_jsonl(
    head: bytes, batches: Iterator[list[bytes]], reading: Reading, sift: Sift | None
) -> Iterator[RecordBatch]:
    """`head` is the start of the file, so that every unit of it settles on the same field."""
    candidates = reading.text_fields
    chosen = selection.choose_field(_first_records(head), candidates)
    if chosen:
        candidates = (chosen.name,)
        path = chosen.path
    else:
        path = tuple(candidates[0].split("."))
    decode, take = _fast_decoder(path if reading.columns is None else ())

    def read(lines: list[bytes], rows: Sequence[int], last_row: int) -> RecordBatch:
        try:
            batch = RecordBatch(rows, list(map(take, map(decode, lines))), last_row)
        except _PARSE_ERRORS:
            return _read_carefully(lines, rows, last_row, decode, take, reading, candidates)
        return batch if reading.columns else selection.keep_texts(batch)

    row = 0
    for lines in batches:
        rows = range(row + 1, row + 1 + len(lines))
        row += len(lines)
        if sift:  # the lines that pass are then read just as they would be without --where
            passed = sift(_outlines(lines, rows))
            batch = read([lines[number - rows.start] for number in passed.rows], passed.rows, row)
            batch.events += passed.events
            yield batch
        else:
            yield read(lines, rows, row)


def _outlines(lines: list[bytes], rows: range) -> RecordBatch:
    """The records with their values left unparsed, so that a fault in one does no harm until it is needed."""
    parsed_rows: list[int] = []
    batch = RecordBatch(parsed_rows, [], rows[-1])
    for row, line in zip(rows, lines):
        try:
            batch.values.append(_OUTLINE_DECODER.decode(line))
        except _PARSE_ERRORS:
            if not line.removeprefix(codecs.BOM_UTF8).strip():
                continue
            try:
                batch.values.append(_parse_despite_encoding(line))
            except BadRecord as bad:
                batch.events.append(Event(row, bad.reason, bad.detail))
                continue
        parsed_rows.append(row)
    return batch


def _parse_despite_encoding(line: bytes) -> Any:
    try:
        return _parse(line)
    except BadRecord as bad:
        if bad.reason == "invalid_utf8":
            with suppress(*_PARSE_ERRORS):
                return json.loads(line.decode("utf-8-sig", "surrogateescape"))
        raise


def _first_records(head: bytes) -> list[Any]:
    records = []
    for line in head[:HEAD_BYTES].split(b"\n", _SAMPLE_LINES)[:_SAMPLE_LINES]:
        try:
            records.append(_parse(line))
        except BadRecord:
            continue
    return records


def _fast_decoder(path: tuple[str, ...]) -> tuple[Callable[[bytes], Any], Callable[[Any], Any]]:
    """A decoder that builds only the string at `path`, and the function that takes it out.

    With an empty path, the decoder builds the whole record.
    """
    if not path:
        return msgspec.json.Decoder(dict).decode, lambda record: record
    if any(_NEEDS_ESCAPE.search(name) for name in path):
        return msgspec.json.Decoder(_Unmatchable).decode, lambda record: record
    shape: Any = str | None
    for name in reversed(path):
        shape = msgspec.defstruct("Record", [("value", shape)], rename={"value": name}, gc=False)
    return msgspec.json.Decoder(shape).decode, operator.attrgetter(".".join(["value"] * len(path)))


class _Unmatchable:
    """For field names that msgspec cannot spell: no line decodes to this, so each takes the careful path."""


def _read_carefully(
    lines: list[bytes],
    rows: Sequence[int],
    last_row: int,
    decode: Callable[[bytes], Any],
    take: Callable[[Any], Any],
    reading: Reading,
    candidates: tuple[str, ...],
) -> RecordBatch:
    """Read a batch that the fast decoder refused, line by line.

    Each line still goes to the fast decoder first (the easy lines), and to Python's parser only if that fails (the hard
    ones). So a line's result never depends on its neighbours, and therefore not on the unit size.
    """
    easy_rows: list[int] = []
    hard_rows: list[int] = []
    easy = RecordBatch(easy_rows, [], last_row)
    hard = RecordBatch(hard_rows, [], last_row)
    for row, line in zip(rows, lines):
        try:
            easy.values.append(take(decode(line)))
            easy_rows.append(row)
        except _PARSE_ERRORS:
            if line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    hard.values.append(_parse(line))
                    hard_rows.append(row)
                except BadRecord as bad:
                    hard.events.append(Event(row, bad.reason, bad.detail))
    if not reading.columns:
        easy = selection.keep_texts(easy)
    hard = selection.select(hard, reading, candidates, may_need_repair=True)
    kept = sorted([*zip(easy.rows, easy.values), *zip(hard.rows, hard.values)], key=operator.itemgetter(0))
    return RecordBatch(
        rows=[row for row, _ in kept],
        values=[value for _, value in kept],
        last_row=last_row,
        events=easy.events + hard.events,
        fields=hard.fields,
    )


def _parse(line: bytes) -> Any:
    """Parse a line with Python's parser, which unlike msgspec accepts NaN and lone surrogates."""
    if line is OVERLONG:
        raise BadRecord("too_large", TOO_LARGE)
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadRecord("invalid_utf8", NOT_UTF8) from None
    except RecursionError:
        raise BadRecord("too_deep", TOO_DEEP) from None
    except ValueError as error:
        if b"}\r{" in line:
            raise BadRecord("broken_json", "the lines end in CR alone. Save the file with LF line ends") from None
        if isinstance(error, json.JSONDecodeError):
            cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
        else:
            cause = str(error)
        raise BadRecord("broken_json", f"the line is not valid JSON ({cause}). Fix the line") from None
