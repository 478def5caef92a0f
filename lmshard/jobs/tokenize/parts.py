"""Parts: the files that hold documents between encoding and assembly, and slices of them.

A part is tokens, index, mask and events, end to end, and then the sizes of those four.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct

from lmshard.encode.documents import KEY_END
from lmshard.format import layout
from lmshard.format.atomic import atomic_file
from lmshard.format.events import Event
from lmshard.format.layout import Array
from lmshard.format.mapping import map_file
from lmshard.runner.task import SCRATCH
from lmshard.runner.workspace import PARTS

FileEvent = tuple[int, Event]
_COPY_BYTES = 1 << 20


class Store(Struct, frozen=True):
    """Where a job's parts are, and what they hold."""

    folder: str
    kind: str
    dtype: str
    durable: bool = True

    @property
    def columns(self) -> np.dtype[np.void]:
        """The index's, and a key: the content hash at first, and the shuffle's once there is one."""
        return np.dtype([*layout.index_dtype(self.kind).descr, ("key", "<i8")])

    def writing(self, part: str) -> AbstractContextManager[BinaryIO]:
        return atomic_file(self.path(part), Path(self.folder, SCRATCH), self.durable)

    def path(self, part: str) -> Path:
        return Path(self.folder, PARTS, part)


class Slice(Struct, frozen=True, array_like=True, gc=False):
    """Documents [first, last) of a part whose keys are in [low, high)."""

    part: str
    tokens: int
    documents: int
    first: int = 0
    last: int | None = None
    low: int = 0
    high: int = KEY_END
    file_base: int = 0  # a unit numbers files and rows from its own start
    row_base: int = 0


class Part:
    def __init__(self, store: Store, name: str) -> None:
        data = map_file(store.path(name))
        sizes = data[-32:].view("<i8")
        tokens, index, mask, self._events, _ = np.split(data, np.cumsum(sizes))
        self.tokens, self.index, self.mask = tokens.view(store.dtype), index.view(store.columns), mask.view(bool)

    @property
    def events(self) -> list[FileEvent]:
        return msgspec.json.decode(self._events.data, type=list[FileEvent])

    def entries(self, piece: Slice) -> Array:
        """A copy of a slice's index entries, with files and rows numbered for the whole corpus."""
        entries = self.index[piece.first : piece.last]
        whole = piece.low == 0 and piece.high == KEY_END
        entries = entries.copy() if whole else entries[(entries["key"] >= piece.low) & (entries["key"] < piece.high)]
        entries["file"] += piece.file_base
        entries["row"] += piece.row_base
        return entries


def finish_part(file: BinaryIO, entries: Array, masks: Iterable[Array], events: Sequence[FileEvent] = ()) -> None:
    """Write the rest of a part, whose tokens are in `file` already."""
    file.write(bytes(-file.tell() % 8))
    ends = [0, file.tell()]
    for section in ([entries.view(np.uint8).data], (mask.data for mask in masks), [msgspec.json.encode(events)]):
        file.writelines(section)
        ends.append(file.tell())
    file.write(np.diff(ends).astype("<i8").tobytes())


def laid_end_to_end(entries: Array) -> Array:
    """Index entries for documents that are copied, in this order, to a new file."""
    moved, lengths = entries.copy(), entries["end"] - entries["start"]
    moved["end"] = np.cumsum(lengths)
    moved["start"] = moved["end"] - lengths
    return moved


def copy_ranges(arrays: Sequence[Array], which: Array, starts: Array, ends: Array) -> Iterator[Array]:
    """`arrays[which[i]][starts[i] : ends[i]]` for each i, in chunks that are worth a write and stay in the cache."""
    if not len(which):
        return
    heads = np.flatnonzero(np.append(True, (which[1:] != which[:-1]) | (starts[1:] != ends[:-1])))
    which, starts, ends = which[heads], starts[heads], ends[np.append(heads[1:], len(ends)) - 1]
    dtype, views = arrays[0].dtype, [array.data for array in arrays]
    step = _COPY_BYTES // dtype.itemsize
    large = np.flatnonzero(ends - starts >= step)
    chunk_starts = np.flatnonzero(np.diff(np.cumsum(ends - starts) // step)) + 1
    edges = np.unique(np.concatenate([[0, len(which)], chunk_starts, large, large + 1])).tolist()
    for low, high in itertools.pairwise(edges):
        ranges = zip(which[low:high].tolist(), starts[low:high].tolist(), ends[low:high].tolist())
        pieces = [views[number][start:end] for number, start, end in ranges]
        if len(pieces) > 1:
            yield np.frombuffer(b"".join(pieces), dtype)
        else:
            yield from (np.frombuffer(pieces[0][at : at + step], dtype) for at in range(0, len(pieces[0]), step))


class Gathered(NamedTuple):
    """Documents chosen from some parts. No token is read until they are copied."""

    parts: list[Part]
    which: Array  # each document's part
    entries: Array

    @classmethod
    def of(cls, store: Store, parts: list[Part], entries: list[Array]) -> "Gathered":
        which = np.repeat(np.arange(len(parts)), [len(some) for some in entries])
        return cls(parts, which, np.concatenate([np.empty(0, store.columns), *entries]))

    @classmethod
    def from_slices(cls, store: Store, slices: Sequence[Slice]) -> "Gathered":
        parts = [Part(store, piece.part) for piece in slices]
        return cls.of(store, parts, [part.entries(piece) for part, piece in zip(parts, slices)])

    @property
    def lengths(self) -> Array:
        return np.asarray(self.entries["end"] - self.entries["start"])

    def take(self, chosen: Array | slice) -> "Gathered":
        return Gathered(self.parts, self.which[chosen], self.entries[chosen])

    def tokens(self) -> Iterator[Array]:
        return copy_ranges([part.tokens for part in self.parts], self.which, self.entries["start"], self.entries["end"])

    def masks(self) -> Iterator[Array]:
        return copy_ranges([part.mask for part in self.parts], self.which, self.entries["start"], self.entries["end"])

    def write_part(self, store: Store, name: str) -> Slice:
        with store.writing(name) as file:
            file.writelines(chunk.data for chunk in self.tokens())
            finish_part(file, laid_end_to_end(self.entries), self.masks() if layout.has_masks(store.kind) else ())
        return Slice(name, int(self.lengths.sum()), len(self.entries))


def part_names(*streams: Iterable[Slice]) -> set[str]:
    return {piece.part for stream in streams for piece in stream}


def total_tokens(slices: Iterable[Slice]) -> int:
    return sum(piece.tokens for piece in slices)
