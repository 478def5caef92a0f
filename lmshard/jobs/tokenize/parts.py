"""Parts: the files that hold documents between encoding and assembly, and slices of them.

A part is tokens, index, mask, fields and notes, end to end, and then the sizes of those five. Each document's fields
are a MessagePack list. The notes are events or, in a part that `select` wrote, the shard from which it borrows its
tokens and mask: such a part has only an index into that shard, and so costs no copy.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import BinaryIO, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from lmshard.encode.documents import HASH_END
from lmshard.format import layout
from lmshard.format.events import Event
from lmshard.format.layout import Array, KindName
from lmshard.format.writing import own_array
from lmshard.jobs.copying import copy_ranges, laid_end_to_end
from lmshard.runner.stages import Stages
from lmshard.runner.workspace import PARTS
from lmshard.storage import Location, locate
from lmshard.storage.arrays import Items, LazyArray, sections
from lmshard.storage.maps import done_with
from lmshard.storage.object_store import folder_for_copies, writing_with_copy

FileEvent = tuple[int, Event]  # with the number of its file
_FIELD_RANGE = ("fields_start", "fields_end")
_BORROWED = (layout.SHARDS, layout.MASKS)
_SHORT_RUN_BYTES = 2 << 30  # of input for each worker, which is about half a minute of text
_PARTS_AT_ONCE = 8  # whose indexes are held while they are fetched from a store
_GROUP_DOCUMENTS, _GROUP_SLICES = 4 << 20, 256


class PartStore(Struct, frozen=True):
    """Where a job's parts are, and what they hold."""

    folder: str
    kind: KindName
    dtype: str
    durable: bool = True
    last_column: Literal["content_hash", "shuffle_key"] = "content_hash"
    copies: str | None = None  # a local folder in which some parts of a remote `folder` are kept too
    fields: tuple[str, ...] = ()  # whose values each document has

    def of_runs(self) -> "PartStore":
        """The parts that the shuffle writes. Validation is chosen by then, so they need no content hashes."""
        return msgspec.structs.replace(self, last_column="shuffle_key")

    @property
    def columns(self) -> np.dtype[np.void]:
        """Those of the dataset's index, where a document's fields lie, and one more."""
        more = [*(_FIELD_RANGE if self.fields else ()), self.last_column]
        return np.dtype([*layout.index_dtype(self.kind).descr, *((name, "<i8") for name in more)])

    def file(self, part: str) -> Location:
        """To read."""
        if self.copies and (copy := locate(self.copies) / part).is_file():
            return copy
        return locate(self.folder) / PARTS / part

    def writing(self, part: str) -> AbstractContextManager[BinaryIO]:
        file = locate(self.folder) / PARTS / part
        if self.copies:
            return writing_with_copy(file, locate(self.copies) / part)
        return file.writing(durable=self.durable)


@contextmanager
def part_store(
    kind: KindName, dtype: str, fields: tuple[str, ...], input_bytes: int | None, stages: Stages
) -> Iterator[PartStore]:
    """A short local run is cheaper to repeat after a power cut than to guard against one. Shards are always flushed."""
    workspace = stages.workspace
    store = PartStore(str(workspace.folder), kind, dtype, fields=fields)
    if not workspace.folder.is_remote:
        is_short = input_bytes is not None and input_bytes <= _SHORT_RUN_BYTES * stages.workers
        in_memory = is_short and stages.executor.shares_memory and workspace.rely_on_memory()
        if not in_memory:  # the run may have begun as a short local one
            workspace.flush_parts()
        yield msgspec.structs.replace(store, durable=not in_memory)
    elif stages.executor.shares_memory:
        with folder_for_copies() as copies:
            yield msgspec.structs.replace(store, copies=copies)
    else:
        yield store


class KeptFlags(NamedTuple):
    """A bool for each document of a part, in a file beside the parts."""

    file: str
    offset: int  # at which the part's first document would have its flag


class Slice(Struct, frozen=True, array_like=True, gc=False):
    """Documents [first, last) of a part whose content hashes are in [hash_low, hash_high)."""

    part: str
    tokens: int
    documents: int
    first: int = 0
    last: int | None = None
    hash_low: int = 0
    hash_high: int = HASH_END
    file_base: int = 0  # a unit numbers files and rows from its own start
    row_base: int = 0
    exception: int | None = None  # a hash that is left out though it is in the range, or taken though it is not
    kept: KeptFlags | None = None  # false for the documents that --dedup leaves out
    has_gaps: bool = False  # between its documents' tokens, as where they are borrowed

    @property
    def is_contiguous(self) -> bool:
        is_whole = (self.hash_low, self.hash_high, self.exception, self.kept) == (0, HASH_END, None, None)
        return is_whole and not self.has_gaps


class Borrowed(Struct, frozen=True):
    """A shard of a finished dataset."""

    root: str
    number: int
    tokens: int
    has_mask: bool

    def arrays(self, dtype: str) -> tuple[Items, Items]:
        """Its tokens and its mask."""
        tokens, mask = (locate(self.root) / layout.shard_file(each, self.number, self.tokens) for each in _BORROWED)
        return (
            own_array(tokens, np.dtype(dtype), self.tokens),
            own_array(mask, np.dtype(bool), self.tokens) if self.has_mask else _AllTrained(self.tokens),
        )


class _AllTrained(LazyArray):
    """The mask of a text."""

    dtype = np.dtype(bool)
    is_ready = True

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def request(self, start: int, stop: int) -> "_AllTrained":
        return _AllTrained(stop - start)

    def items(self) -> Array:
        return np.ones(self._length, bool)


class Part:
    def __init__(self, store: PartStore, name: str) -> None:
        self._store = store
        dtypes = (np.dtype(store.dtype), store.columns, np.dtype(bool), np.dtype(np.uint8), np.dtype(np.uint8))
        self.tokens, self.unread_index, self.mask, self.fields, self._notes = sections(store.file(name), dtypes)
        self._is_borrowed = len(self.unread_index) > 0 and not len(self.tokens)
        if self._is_borrowed:
            self.tokens, self.mask = msgspec.json.decode(self._notes[:].data, type=Borrowed).arrays(store.dtype)

    @cached_property
    def index(self) -> Array:
        return self.unread_index[:]

    @property
    def events(self) -> list[FileEvent]:
        return [] if self._is_borrowed else msgspec.json.decode(self._notes[:].data, type=list[FileEvent])

    def entries(self, piece: Slice) -> Array:
        """A copy of a slice's index entries, with files and rows numbered for the whole corpus."""
        entries = self.index[piece.first : piece.last]
        entries = entries.copy() if piece.is_contiguous else entries.compress(self.chosen(piece))
        entries["file"] += piece.file_base
        entries["row"] += piece.row_base
        return entries

    def chosen(self, piece: Slice) -> Array:
        """For each of documents [first, last), whether it is in the slice."""
        hashes = self.index["content_hash"][piece.first : piece.last]
        chosen: Array = (hashes >= piece.hash_low) & (hashes < piece.hash_high)
        if piece.exception is not None:
            chosen ^= hashes == piece.exception
        if piece.kept:
            start = piece.kept.offset + piece.first
            chosen &= np.frombuffer(self._store.file(piece.kept.file).read(start, start + len(chosen)), bool)
        return chosen

    def entries_beginning(self, piece: Slice, start: int, stop: int) -> Array:
        """Those of a slice's documents that begin in its tokens [start, stop)."""
        if piece.is_contiguous:  # then only the wanted entries are read, however many the slice has
            entries = self.index[piece.first : piece.last]
            base = int(entries["start"][0])
            self._require_tokens(piece, int(entries["end"][-1]) - base)
            first, last = (piece.first + bisect_left(entries["start"], base + edge) for edge in (start, stop))
            return self.entries(msgspec.structs.replace(piece, first=first, last=last))
        entries = self.entries(piece)
        lengths = entries["end"] - entries["start"]
        self._require_tokens(piece, int(lengths.sum()))
        first, last = (np.cumsum(lengths) - lengths).searchsorted([start, stop])
        return entries[first:last]

    @staticmethod
    def _require_tokens(piece: Slice, found: int) -> None:
        if found != piece.tokens:
            raise RuntimeError(f"part {piece.part} does not hold what its summary says")


def finish_part(
    file: BinaryIO,
    entries: Array,
    masks: Iterable[Array],
    fields: Iterable[bytes | memoryview] = (),
    notes: Sequence[FileEvent] | Borrowed = (),
) -> None:
    """Write the rest of a part, whose tokens are in `file` already. Of each entry's fields, only the size counts."""
    if "fields_end" in (entries.dtype.names or ()):
        entries = laid_end_to_end(entries, columns=_FIELD_RANGE)
    file.write(bytes(-file.tell() % 8))  # so that the index is aligned
    ends = [file.tell()]
    for section in ([entries.view(np.uint8).data], (mask.data for mask in masks), fields, [msgspec.json.encode(notes)]):
        file.writelines(section)
        ends.append(file.tell())
    file.write(np.diff(ends, prepend=0).astype("<i8").tobytes())


def record_starts(entries: Array) -> Array:
    """Where each record begins, among index entries in source order. Its documents are together, and in one part."""
    files, rows = entries["file"], entries["row"]
    opens_record = np.ones(len(entries), bool)
    opens_record[1:] = (rows[1:] != rows[:-1]) | (files[1:] != files[:-1])
    return np.flatnonzero(opens_record)


def count_records(entries: Array) -> int:
    return len(record_starts(entries))


def extra_tokens(entries: Array) -> int:
    """Of the documents before the last of each record."""
    lengths = entries["end"] - entries["start"]
    return int(lengths.sum() - lengths[record_starts(entries) - 1].sum())


class Gathered(NamedTuple):
    """Documents chosen from some parts. No token is read until they are copied."""

    part_tokens: list[Items]
    part_masks: list[Items]
    part_fields: list[Items]
    which: Array  # each document's part
    entries: Array

    @classmethod
    def of(cls, store: PartStore, names: Sequence[str], choose: Callable[[int, Part], Array]) -> "Gathered":
        """`choose` is given each part with its number among `names`, and returns entries of its index."""

        def read(number: int) -> tuple[Items, Items, Items, Array]:
            part = Part(store, names[number])
            entries = choose(number, part)
            done_with(part.unread_index)  # its map lasts as long as the tokens are held
            return part.tokens, part.mask, part.fields, entries

        found = locate(store.folder).map_concurrently(read, range(len(names)), most=_PARTS_AT_ONCE)
        tokens, masks, fields, entries = (list(each) for each in zip(*found)) if found else ([], [], [], [])
        return cls(
            tokens,
            masks,
            fields,
            np.repeat(np.arange(len(names)), [len(some) for some in entries]),
            np.concatenate([np.empty(0, store.columns), *entries]),
        )

    @classmethod
    def from_slices(cls, store: PartStore, slices: Sequence[Slice]) -> "Gathered":
        return cls.of(store, [piece.part for piece in slices], lambda number, part: part.entries(slices[number]))

    @property
    def lengths(self) -> Array:
        return np.asarray(self.entries["end"] - self.entries["start"])

    def take(self, chosen: Array | slice) -> "Gathered":
        return self._replace(which=self.which[chosen], entries=self.entries[chosen])

    def tokens(self) -> Iterator[Array]:
        return copy_ranges(self.part_tokens, self.which, self.entries["start"], self.entries["end"])

    def masks(self) -> Iterator[Array]:
        return copy_ranges(self.part_masks, self.which, self.entries["start"], self.entries["end"])

    def fields(self) -> Iterator[memoryview]:
        if "fields_end" in (self.entries.dtype.names or ()):
            starts, ends = (self.entries[column] for column in _FIELD_RANGE)
            yield from (chunk.data for chunk in copy_ranges(self.part_fields, self.which, starts, ends))

    def write_part(self, store: PartStore, name: str) -> Slice:
        with store.writing(name) as file:
            file.writelines(chunk.data for chunk in self.tokens())
            masks = self.masks() if layout.has_masks(store.kind) else ()
            finish_part(file, laid_end_to_end(self.entries), masks, self.fields())
        return Slice(name, int(self.lengths.sum()), len(self.entries))


def part_names(*streams: Iterable[Slice]) -> set[str]:
    return {piece.part for stream in streams for piece in stream}


def total_tokens(slices: Iterable[Slice]) -> int:
    return sum(piece.tokens for piece in slices)


def total_documents(slices: Iterable[Slice]) -> int:
    return sum(piece.documents for piece in slices)


def in_groups(slices: Iterable[Slice], most_slices: int = _GROUP_SLICES) -> Iterator[list[Slice]]:
    """As many as one task should read the indexes of."""
    group: list[Slice] = []
    documents = 0
    for piece in slices:
        group.append(piece)
        documents += piece.documents
        if documents >= _GROUP_DOCUMENTS or len(group) == min(most_slices, _GROUP_SLICES):
            yield group
            group, documents = [], 0
    if group:
        yield group
