"""JSON Lines. A row is a line, and a unit owns the lines that begin in its range."""

import io
import json
import operator
from collections.abc import Callable, Iterator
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
)
from lmshard.sources.decoding import HEAD_BYTES, Chunks

OVERLONG = b"\xff overlong\n"  # stands in for a line that was not kept
_PARSE_ERRORS = (ValueError, RecursionError)


def line_batches(chunks: Chunks, skip_first: bool = False, within: int | None = None) -> Iterator[list[bytes]]:
    """The lines that begin in the first `within` bytes, a batch at a time."""
    lines: list[bytes] = []
    partial: list[bytes] = []
    size = partial_size = position = 0
    dropping = skip_first
    while True:
        try:
            chunk = next(chunks)
        except StopIteration:
            break
        except BrokenFile:
            yield from [lines] * bool(lines)  # so that the fault is placed at its line
            raise
        finished = False
        if within is not None and position + len(chunk) >= within:
            end = chunk.find(b"\n", max(0, within - 1 - position))
            finished = end >= 0 or dropping
            chunk = chunk[: end + 1] if end >= 0 else chunk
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
            partial, partial_size, dropping = [], 0, False
        if rest and not dropping:
            partial.append(rest)
            partial_size += len(rest)
        if partial_size > MAX_RECORD_BYTES:  # report it now: its end may be gigabytes away
            lines.append(OVERLONG)
            partial, partial_size, dropping, size = [], 0, True, BATCH_BYTES
        if finished:
            break
        if size >= BATCH_BYTES and lines:
            yield lines
            lines, size = [], 0
    if partial:
        lines.append(b"".join(partial))
    if lines:
        yield lines


def read_jsonl(head: bytes, batches: Iterator[list[bytes]], reading: Reading) -> Iterator[RecordBatch]:
    """`head` is the start of the file, so that every unit of it settles on the same field."""
    candidates = reading.text_fields
    chosen = selection.choose_field(_first_records(head), candidates)
    path = chosen[1] if chosen else tuple(candidates[0].split("."))
    decode, take = _fast_decoder(path if reading.columns is None else ())
    row = 0
    for lines in batches:
        rows, row = range(row + 1, row + 1 + len(lines)), row + len(lines)
        try:
            batch = RecordBatch(rows, list(map(take, map(decode, lines))), row)
        except _PARSE_ERRORS:
            yield _read_carefully(lines, rows, decode, take, reading, chosen[:1] if chosen else candidates)
        else:
            yield batch if reading.columns else selection.keep_texts(batch)


def _first_records(head: bytes) -> list[Any]:
    records = []
    for line in head[:HEAD_BYTES].split(b"\n", 200)[:200]:
        try:
            records.append(_parse(line))
        except BadRecord:
            continue
    return records


def _fast_decoder(path: tuple[str, ...]) -> tuple[Callable[[bytes], Any], Callable[[Any], Any]]:
    """A decoder that builds only the string at `path`, and the function that takes it out."""
    if not path or any(character in name for name in path for character in '"\\' + "".join(map(chr, range(32)))):
        return msgspec.json.Decoder(dict if not path else _Unmatchable).decode, lambda record: record
    shape: Any = str | None
    for name in reversed(path):
        shape = msgspec.defstruct("Record", [("value", shape)], rename={"value": name}, gc=False)
    return msgspec.json.Decoder(shape).decode, operator.attrgetter(".".join(["value"] * len(path)))


class _Unmatchable:
    """For field names that msgspec cannot spell: no line decodes to this, so each takes the careful path."""


def _read_carefully(
    lines: list[bytes],
    rows: range,
    decode: Callable[[bytes], Any],
    take: Callable[[Any], Any],
    reading: Reading,
    candidates: tuple[str, ...],
) -> RecordBatch:
    """Line by line. A line's fate never depends on its neighbours, so it does not depend on the unit size."""
    easy, hard = RecordBatch([], [], rows[-1]), RecordBatch([], [], rows[-1])
    easy_rows: list[int] = []
    hard_rows: list[int] = []
    for row, line in zip(rows, lines):
        try:
            easy.values.append(take(decode(line)))
            easy_rows.append(row)
        except _PARSE_ERRORS:
            if line.removeprefix(b"\xef\xbb\xbf").strip():
                try:
                    hard.values.append(_parse(line))
                    hard_rows.append(row)
                except BadRecord as bad:
                    hard.events.append(Event(row, bad.reason, bad.detail))
    easy.rows, hard.rows = easy_rows, hard_rows
    easy = easy if reading.columns else selection.keep_texts(easy)
    hard = selection.select(hard, reading, candidates, may_need_repair=True)
    kept = sorted([*zip(easy.rows, easy.values), *zip(hard.rows, hard.values)], key=operator.itemgetter(0))
    return RecordBatch(
        [row for row, _ in kept], [value for _, value in kept], rows[-1], easy.events + hard.events, hard.fields
    )


def _parse(line: bytes) -> Any:
    """With Python's parser, which takes NaN and lone surrogates."""
    if line is OVERLONG:
        raise BadRecord("too_large", TOO_LARGE)
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise BadRecord("invalid_utf8", NOT_UTF8) from None
    except RecursionError:
        raise BadRecord("too_deep", TOO_DEEP) from None
    except ValueError as error:
        cause = (
            f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        raise BadRecord("broken_json", f"the line is not valid JSON ({cause}). Fix the line") from None
