"""The tasks that read inputs, encode their records and write the documents to parts.

`EncodeUnit` does that for one unit, and returns a summary for the driver's accounting. A large JSON Lines file that can
only be read from the front, such as a compressed one, goes to `EncodeInBlocks`. That decompresses it in one process and
has workers of its own encode it, block by block. A resumed task decompresses finished blocks again, and does not encode
them.
"""

import itertools
import mmap
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from lmshard.encode.choice import merge_choices
from lmshard.encode.documents import Encoded, EncoderSettings
from lmshard.encode.kinds import load_encoder
from lmshard.format.columns import TypeConflict, Types, widened
from lmshard.format.events import NOTES, RUNAWAY_TEMPLATE, Event, is_bad
from lmshard.format.layout import Array
from lmshard.format.manifest import Choice
from lmshard.inputs.batches import BrokenFile, Reading, RecordBatch
from lmshard.inputs.filter import TYPE_ERROR, Lacking, LacksFields, count_reasons, joined
from lmshard.inputs.input import Unit
from lmshard.inputs.json import BlockRecords, JsonLines
from lmshard.inputs.keep import MEND_FIELD, packed_fields
from lmshard.inputs.lines import BlockCutter
from lmshard.inputs.records import Records
from lmshard.inputs.stream import CHUNK, Chunks, failing
from lmshard.jobs.copying import laid_end_to_end
from lmshard.jobs.tokenize.advice import Shape
from lmshard.jobs.tokenize.dedup import DigestTable, without_validation
from lmshard.jobs.tokenize.identify import Digest
from lmshard.jobs.tokenize.parts import FileEvent, PartStore, count_records, extra_tokens, finish_part
from lmshard.runner.local import Pool
from lmshard.runner.workspace import Report
from lmshard.storage.location import waiting_out_outages
from lmshard.tokenizer.engine import REFERENCE, AuditedEngine, Mismatch

_SKIPPED_WITH_FIELD = ("blank", "null", "empty_answer", "in_validation")
FATAL_REASONS = (RUNAWAY_TEMPLATE, TYPE_ERROR)  # which stop a run whatever --on-error says

# The sizes of blocks.
_FIRST_BYTES = 1 << 20  # the task encodes these itself, so a short input starts no worker
_LEAST_BYTES, _MOST_BYTES = 4 << 20, 32 << 20
_GROWTH = 32  # a block is this fraction of what came before it: few for a long file, and none is long in a short one
_SLOT_BYTES = _MOST_BYTES + (8 << 20)  # with room for a block's last line
_LONE_BYTES = 256 << 20  # with no workers, a block is only what a resume may have to repeat


class Limits(Struct, frozen=True):
    """Skip `skip` documents, then keep whole ones up to these bounds."""

    skip: int = 0
    documents: int | None = None
    tokens: int | None = None

    @property
    def bounded(self) -> bool:
        return self.documents is not None or self.tokens is not None

    def are_met(self, documents: int, tokens_past_skip: int) -> bool:
        enough_documents = self.documents is not None and documents >= self.skip + self.documents
        return enough_documents or (self.tokens is not None and tokens_past_skip >= self.tokens)

    def after(self, skipped: int, documents: int, tokens: int) -> "Limits":
        """What is left."""
        return Limits(
            self.skip - skipped,
            None if self.documents is None else self.documents - documents,
            None if self.tokens is None else self.tokens - tokens,
        )


class PartSummary(Struct, array_like=True, gc=False):
    name: str
    tokens: int
    documents: int
    events: dict[str, int]
    extra_documents: int = 0  # those after the first of each record
    row_base: int = 0  # the unit's rows before the block that this part is of
    extra_tokens: int = 0  # in the documents before the last of each record


class FileSummary(Struct, array_like=True, gc=False):
    rows: int = 0
    with_field: int = 0  # records that have the field, even if it is blank
    without_field: int = 0
    shape: Shape | None = None  # of the first record without it
    format: str | None = None
    lacking: Lacking | None = None  # the fields of --where that no record has
    rejected_with_field: bool = False  # whether --where rejected a record that has the field
    digest: Digest = Digest()

    def add(self, later: "FileSummary") -> None:
        self.digest = self.digest.then(later.digest, self.rows)
        self.rows += later.rows
        self.with_field += later.with_field
        self.without_field += later.without_field
        self.format = later.format or self.format
        self.shape = self.shape or later.shape
        self.lacking = joined(self.lacking, later.lacking)
        self.rejected_with_field |= later.rejected_with_field


class Fault(Struct):
    """Where a unit stopped, in the last of its files."""

    detail: str
    line: int | None = None
    mismatch: bool = False
    is_of_file: bool = False  # and of no row in particular
    lacking: Lacking | None = None  # if the file's schema lacks a field of --where


class UnitSummary(Struct, gc=False, omit_defaults=True):
    engine: str
    fallback: str | None
    parts: list[PartSummary]
    files: list[FileSummary]
    fault: Fault | None = None
    stopped_on_record: bool = False
    choice: Choice | None = None
    warnings: list[str] = []  # about no record in particular; the driver gives each once
    met_limits: bool = False
    types: Types = {}  # of the fields that --keep names
    # Of the last of its files, if that is compressed and there are limits:
    damage: str | None = None  # which may lie before them, wherever it came to light
    unchecked: bool = False  # whether its checksum was too far off


class EncodeUnit(Struct, frozen=True):
    """Files and rows are numbered from the unit's own start, so a unit needs nothing from those before it."""

    unit: Unit
    name: str
    store: PartStore
    tokenizer: str
    fast: bool
    reading: Reading
    settings: EncoderSettings
    limits: Limits  # a unit that meets these alone has done enough, wherever it lies
    stop_on_bad: bool
    part_tokens: int
    part_documents: int
    validation: DigestTable | None = None  # documents to leave out
    duplicates: tuple[int, ...] = ()  # those of the unit's files that are not read

    def run(self, report: Report) -> UnitSummary:
        sources = deque(Records(item, self.reading, self.unit) for item in self.unit.inputs)

        def in_turn() -> Iterator[Records]:
            """Leaves first in `sources` the one at which the reading stops."""
            while sources:
                yield sources[0]
                sources.popleft()

        summary = self.encode(in_turn(), self.name, report)
        return self.with_rest_checked(summary, sources[0], report) if sources else summary

    def with_rest_checked(self, summary: UnitSummary, records: Records, report: Report) -> UnitSummary:
        """`records` are of the summary's last file. Without limits, a run reads all of a file or fails."""
        if self.limits.bounded:
            before = sum(item.size or 0 for item in self.unit.inputs[: len(summary.files) - 1])
            tokens = sum(part.tokens for part in summary.parts)
            try:
                summary.unchecked = not records.check_rest(lambda: report(before + records.bytes_read, tokens))
            except BrokenFile as error:
                summary.damage = str(error)
        return summary

    def encode(
        self, sources: Iterable[Records | BlockRecords], name: str, report: Callable[[int, int], None]
    ) -> UnitSummary:
        """Faults are returned, not raised: only the driver knows whether they lie before the end of the run."""
        encoder = load_encoder(self.tokenizer, self.settings, self.fast)
        engine = AuditedEngine(encoder.engine)
        summary = UnitSummary(encoder.engine.name, encoder.engine.fallback, [], [], warnings=list(encoder.warnings))
        with _PartWriter(self, name, summary.parts) as writer:
            try:
                for file, batch, bytes_read in self._batches(sources, summary.files):
                    encoded = encoder.encode(batch.rows, batch.values, engine)
                    if self.validation:
                        encoded = without_validation(encoded, self.validation)
                    events = _events(batch, encoded)
                    _tally(summary.files[file], batch, encoded, events)
                    fields, summary.types = packed_fields(
                        batch, encoded.rows.tolist(), self.reading.keep, summary.types
                    )
                    writer.add(file, encoded, fields, events)
                    summary.choice = merge_choices(summary.choice, encoded.choice)
                    report(bytes_read, writer.tokens)
                    summary.stopped_on_record = self.stop_on_bad and any(is_bad(event.reason) for event in events)
                    summary.stopped_on_record |= any(event.reason in FATAL_REASONS for event in events)
                    summary.met_limits = writer.has_enough
                    if summary.stopped_on_record or summary.met_limits:
                        break
            except LacksFields as error:
                summary.fault = Fault(str(error), lacking=error.lacking)
            except TypeConflict as error:
                summary.fault = Fault(f"{error}. {MEND_FIELD}", is_of_file=True)
            except BrokenFile as error:
                summary.fault = Fault(str(error), error.line)
            except Mismatch:
                summary.fault = Fault("the fast engine differed from the reference on a document", mismatch=True)
        return summary

    def _batches(
        self, sources: Iterable[Records | BlockRecords], files: list[FileSummary]
    ) -> Iterator[tuple[int, RecordBatch, int]]:
        before = 0
        for number, (item, records) in enumerate(zip(self.unit.inputs, sources)):
            file = FileSummary()
            files.append(file)
            for batch in () if number in self.duplicates else records:
                file.rows = batch.last_row
                file.format = records.format
                if records.filter:
                    file.lacking = records.filter.lacking
                    file.rejected_with_field = records.filter.rejected_with_field
                yield number, batch, before + records.bytes_read
            before += item.size or 0


def _events(batch: RecordBatch, encoded: Encoded) -> list[Event]:
    """In row order. A note is about a document, so one on a record that was skipped after all is dropped."""
    events = batch.events + encoded.events
    if any(event.reason in NOTES for event in events):
        kept = set(encoded.rows.tolist())
        events = [event for event in events if event.reason not in NOTES or event.row in kept]
    return sorted(events, key=lambda event: event.row)


def _tally(file: FileSummary, batch: RecordBatch, encoded: Encoded, events: list[Event]) -> None:
    file.digest = file.digest.then(Digest.of(batch.rows, encoded.utf8 or batch.values))
    reasons = Counter(event.reason for event in events)
    file.with_field += len(encoded.rows) + sum(reasons[reason] for reason in _SKIPPED_WITH_FIELD)
    file.without_field += reasons["missing_field"]
    if reasons["missing_field"] and not file.shape:
        row = next(event.row for event in events if event.reason == "missing_field")
        file.shape = Shape.of(batch.example or dict(zip(batch.rows, batch.values)).get(row, {}))


class _PartWriter(ExitStack):
    """Starts a new part whenever one is full, so that memory is bounded and parts can be freed one by one."""

    def __init__(self, task: EncodeUnit, name: str, summaries: list[PartSummary]) -> None:
        super().__init__()
        self._task, self._name, self._summaries = task, name, summaries
        self._file: BinaryIO | None = None
        self._columns = task.store.columns
        self.tokens = self._documents = self._tokens_past_skip = 0

    @property
    def has_enough(self) -> bool:
        return self._task.limits.are_met(self._documents, self._tokens_past_skip)

    def add(self, file: int, encoded: Encoded, fields: list[bytes], events: list[Event]) -> None:
        task = self._task
        if self._file is None:
            self._begin()
        assert self._file
        self._file.write(encoded.tokens.data)
        entries = np.zeros(len(encoded.rows), self._columns)
        entries["end"] = encoded.lengths  # they are laid end to end when the part is finished
        entries["file"] = file
        entries["row"] = encoded.rows
        entries["content_hash"] = encoded.hashes
        for name, column in encoded.columns.items():
            entries[name] = column
        if task.store.fields:
            entries["fields_end"] = list(map(len, fields))
            self._fields.append(b"".join(fields))
        self._entries.append(entries)
        if encoded.mask is not None:
            self._masks.append(encoded.mask)
        self._events += [(file, event) for event in events]
        still_to_skip = max(0, task.limits.skip - self._documents)
        self._tokens_past_skip += int(encoded.lengths[still_to_skip:].sum())
        self.tokens += len(encoded.tokens)
        self._documents += len(entries)
        part = self._summaries[-1]
        part.tokens += len(encoded.tokens)
        part.documents += len(entries)
        if part.tokens >= task.part_tokens or part.documents + len(self._events) >= task.part_documents:
            self.close()

    def _begin(self) -> None:
        name = f"{self._name}-{len(self._summaries)}"
        self._summaries.append(PartSummary(name, 0, 0, {}))
        self._entries: list[Array] = []
        self._masks: list[Array] = []
        self._fields: list[bytes] = []
        self._events: list[FileEvent] = []
        self._file = self.enter_context(self._task.store.writing(name))
        self.push(self._finish)

    def _finish(self, error_type: object, *_: object) -> None:
        assert self._file
        if error_type is None:
            entries = np.concatenate(self._entries)
            finish_part(self._file, laid_end_to_end(entries), self._masks, self._fields, self._events)
            self._summaries[-1].extra_documents = len(entries) - count_records(entries)
            self._summaries[-1].extra_tokens = extra_tokens(entries)
            self._summaries[-1].events = dict(count_reasons(event for _, event in self._events))
        self._file = None


class _Checkpoint(Struct):
    """What a finished block leaves beside its parts, so that a resumed task need not encode it again.

    A compressed file's checksum comes at its end, so a block may have been encoded from damaged text. The sound copy
    that replaces such a file often has its size and time. So a checkpoint counts only for the text that it was made of.
    """

    start: int  # in the text
    stop: int
    digest: str
    summary: UnitSummary


class _BlockText:
    """A block's chunks, digested as they are read. The file's head counts too, since it decides the text field."""

    def __init__(self, head: bytes, chunks: Chunks) -> None:
        self._hasher = xxhash.xxh3_128(head)
        self.chunks = self._digested(chunks)

    def _digested(self, chunks: Chunks) -> Chunks:
        for chunk in chunks:
            self._hasher.update(chunk)
            yield chunk

    def digest(self) -> str:
        """Of all the block. Reads what is left of it."""
        for _ in self.chunks:
            pass
        return self._hasher.hexdigest()


class _Checkpoints:
    """Those of one unit."""

    def __init__(self, work: EncodeUnit) -> None:
        self._store = work.store
        self._unit_name = work.name

    def write(self, checkpoint: _Checkpoint) -> None:
        with self._store.writing(self._name(checkpoint.start)) as file:
            file.write(msgspec.json.encode(checkpoint))

    def following(self, start: int) -> Iterator[_Checkpoint]:
        """From the block that begins at `start`, up to the first that was not finished."""
        while (file := self._store.file(self._name(start))).is_file():
            checkpoint = msgspec.json.decode(file.read(), type=_Checkpoint)
            yield checkpoint
            start = checkpoint.stop

    def forget_from(self, start: int) -> None:
        for checkpoint in self.following(start):
            self._store.file(self._name(checkpoint.start)).remove()

    def _name(self, start: int) -> str:
        return f"{self._unit_name}-{start}.json"


class EncodeInBlocks(Struct, frozen=True):
    """Gives the result of `work`, for one file that is too much for one worker or one attempt."""

    work: EncodeUnit
    workers: int
    block_bytes: int | None = None  # for tests

    def run(self, report: Report) -> UnitSummary:
        work = self.work
        records = Records(work.unit.inputs[0], work.reading, work.unit)
        try:
            text = records.json_lines()
        except BrokenFile as error:
            text = JsonLines(b"", failing(error), may_be_one_object=False)
        if text is None:
            return work.with_rest_checked(work.encode([records], work.name, report), records, report)
        feeder = _BlockFeeder(self, text, lambda tokens: report(records.bytes_read, tokens))
        if not feeder.take_finished_blocks():
            return self.run(report)  # read from the start again, now that the stale checkpoints are removed
        return work.with_rest_checked(feeder.run(), records, report)

    def size_at(self, start: int) -> int:
        if self.block_bytes:
            return self.block_bytes
        if self.workers == 1:
            return _LONE_BYTES
        return min(max(start // _GROWTH, _LEAST_BYTES), _MOST_BYTES) if start else _FIRST_BYTES


class _Block(NamedTuple):
    number: int
    start: int  # in the text
    slot: int = -1  # that holds it
    length: int = 0


class _JoinedBlocks:
    """The summaries of the blocks as one. They may come in any order."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._early: dict[int, UnitSummary] = {}
        self.summary: UnitSummary | None = None
        self.blocks = self.tokens = self._documents = self._tokens_past_skip = 0

    @property
    def is_over(self) -> bool:
        return self.summary is not None and _is_cut_short(self.summary)

    def add(self, number: int, block: UnitSummary) -> None:
        self._early[number] = block
        while self.blocks in self._early and not self.is_over:
            self._append(self._early.pop(self.blocks))
            self.blocks += 1

    def _append(self, block: UnitSummary) -> None:
        tokens = sum(part.tokens for part in block.parts)
        self.tokens += tokens
        if self._documents >= self._limits.skip:
            self._tokens_past_skip += tokens
        self._documents += sum(part.documents for part in block.parts)
        if (whole := self.summary) is None:
            whole = self.summary = block
        else:
            whole.parts += [replace(part, row_base=whole.files[0].rows) for part in block.parts]
            whole.files[0].add(block.files[0])
            whole.choice = merge_choices(whole.choice, block.choice)
            whole.fault, whole.stopped_on_record = block.fault, block.stopped_on_record
            try:
                whole.types = widened(whole.types, block.types)
            except TypeConflict as error:
                whole.fault = Fault(f"{error}. {MEND_FIELD}", is_of_file=True)
            if whole.engine == REFERENCE:  # a resumed run may have used both
                whole.engine = block.engine
        whole.met_limits = block.met_limits or self._limits.are_met(self._documents, self._tokens_past_skip)


class _BlockFeeder:
    """Cuts the text into blocks, and hands each to a worker in a slot of shared memory."""

    def __init__(self, task: EncodeInBlocks, text: JsonLines, report: Callable[[int], None]) -> None:
        self._task = task
        self._work = task.work
        self._text = text
        self._report = report
        self._joined = _JoinedBlocks(task.work.limits)
        self._cutter = BlockCutter(text.chunks)
        self._checkpoints = _Checkpoints(task.work)
        slots = task.workers + 1 if task.workers > 1 else 0  # one is filled while all workers are busy
        self._slots = [mmap.mmap(-1, _SLOT_BYTES) for _ in range(slots)]
        self._free_slots = list(range(slots))
        name = task.work.unit.inputs[0].name
        self._pool: Pool[_Block, UnitSummary] = Pool(self._encode_from_slot, task.workers, lambda _: name)

    def run(self) -> UnitSummary:
        numbers = itertools.count(self._joined.blocks)
        with closing(self._pool):
            has_more = True
            while has_more and not self._joined.is_over:
                has_more = self._read(_Block(next(numbers), self._cutter.position))
                self._collect(timeout=0)
            while self._pool.is_busy and not self._joined.is_over:
                self._collect()
        assert self._joined.summary
        return self._joined.summary

    def take_finished_blocks(self) -> bool:
        """Those of an earlier attempt. False if one was made of other text: it and the later ones are forgotten."""
        for checkpoint in self._checkpoints.following(0):
            block, summary = _Block(self._joined.blocks, checkpoint.start), checkpoint.summary
            try:
                text = _BlockText(self._text.head, self._cutter.block(checkpoint.stop - checkpoint.start))
                if text.digest() != checkpoint.digest:
                    self._checkpoints.forget_from(checkpoint.start)
                    return False
            except BrokenFile as error:  # the checkpoints stay, since a connection may be all that failed
                summary = self._encode(block, failing(error), lambda *_: None)
            self._finish(block, summary)
            if self._joined.is_over:
                break
        return True

    def _read(self, block: _Block) -> bool:
        """Encode the next block, or have it encoded. Returns whether another should follow."""
        chunks = self._cutter.block(self._task.size_at(block.start))
        if self._slots and block.start:
            block, rest = self._fill_slot(block, chunks)
            if rest is None:
                while not self._pool.has_room:
                    self._collect()
                self._pool.submit(block)
                return not self._cutter.is_at_end
            chunks = itertools.chain(self._chunks_in_slot(block), rest)
        text = _BlockText(self._text.head, chunks)
        summary = self._encode(block, text.chunks, lambda _, tokens: self._report(self._joined.tokens + tokens))
        has_more = not _is_cut_short(summary) and not self._cutter.is_at_end
        if has_more:
            self._checkpoints.write(_Checkpoint(block.start, self._cutter.position, text.digest(), summary))
        self._finish(block, summary)
        return has_more

    def _fill_slot(self, block: _Block, chunks: Chunks) -> tuple[_Block, Chunks | None]:
        """Also returns the rest, if the block is one for the task itself: it does not fit, or ends in a fault."""
        slot = self._free_slots.pop()
        length = 0
        rest = None
        try:
            for chunk in chunks:
                if length + len(chunk) > _SLOT_BYTES:
                    rest = itertools.chain([chunk], chunks)
                    break
                self._slots[slot][length : length + len(chunk)] = chunk
                length += len(chunk)
        except BrokenFile as error:
            return block._replace(slot=slot, length=length), failing(error)
        return block._replace(slot=slot, length=length), rest

    def _chunks_in_slot(self, block: _Block) -> Chunks:
        for at in range(0, block.length, CHUNK):
            yield self._slots[block.slot][at : min(at + CHUNK, block.length)]

    @waiting_out_outages()
    def _encode_from_slot(self, block: _Block) -> UnitSummary:
        """In a worker."""
        text = _BlockText(self._text.head, self._chunks_in_slot(block))
        summary = self._encode(block, text.chunks, lambda *_: None)
        if block.length and not _is_cut_short(summary):
            self._checkpoints.write(_Checkpoint(block.start, block.start + block.length, text.digest(), summary))
        return summary

    def _encode(self, block: _Block, chunks: Chunks, report: Callable[[int, int], None]) -> UnitSummary:
        text = JsonLines(self._text.head, chunks, self._text.may_be_one_object and not block.start)
        name = f"{self._work.name}-{block.start}+{self._task.size_at(block.start)}"  # all that decides its parts
        return self._work.encode([BlockRecords(text, self._work.reading, self._work.unit.inputs[0].name)], name, report)

    def _collect(self, timeout: float | None = None) -> None:
        if self._pool.is_busy:
            for block, summary in self._pool.finished(timeout):
                self._finish(block, summary)

    def _finish(self, block: _Block, summary: UnitSummary) -> None:
        if block.slot >= 0:
            self._free_slots.append(block.slot)
        self._joined.add(block.number, summary)
        self._report(self._joined.tokens)


def _is_cut_short(summary: UnitSummary) -> bool:
    return summary.fault is not None or summary.stopped_on_record or summary.met_limits
