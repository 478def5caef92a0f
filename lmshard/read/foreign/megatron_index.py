"""A Megatron .idx as index entries. They are made as they are asked for, since it may list billions of documents."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array, index_dtype
from lmshard.read.remote.search import IndexSearcher
from lmshard.read.remote.split import RemoteSplit
from lmshard.read.shards import ShardSet
from lmshard.read.split import Split
from lmshard.read.stream import Span, Stream
from lmshard.storage.remote.array import Items, Pending, RemoteArray

_ENTRY = index_dtype("text")


class MegatronIndex(NamedTuple):
    first_sequences: Items  # of each document, and then the count of sequences
    offsets: Items  # of each sequence, in bytes
    lengths: Items  # of each sequence, in tokens
    token_bytes: int
    tokens: int
    damage: LmshardError

    @property
    def documents(self) -> int:
        return len(self.first_sequences) - 1

    def entries(self, first: int, last: int) -> Array:
        """Of documents [first, last)."""
        sequences = self.first_sequences[first : last + 1]
        low, high = self.range_of(sequences)
        offsets = self.offsets[low:high]
        lengths = self.lengths[low:high][:-1].astype(np.int64)
        if (np.diff(offsets) != lengths * self.token_bytes).any():
            raise self.damage
        return self.entries_from(first, sequences, offsets)

    def range_of(self, sequences: Array) -> tuple[int, int]:
        """The offsets that documents with these first sequences need. There is at least one."""
        count = len(self.offsets)
        if sequences[0] < 0 or sequences[-1] > count or (sequences[1:] < sequences[:-1]).any():
            raise self.damage
        return min(int(sequences[0]), count - 1), min(int(sequences[-1]) + 1, count)

    def entries_from(self, first: int, sequences: Array, offsets: Array) -> Array:
        low = min(int(sequences[0]), len(self.offsets) - 1)
        end = self.tokens * self.token_bytes  # where the sequence after the last would lie
        edges, odd_bytes = np.divmod(np.append(offsets, end)[sequences - low], self.token_bytes)
        if odd_bytes.any() or edges[0] < 0 or edges[-1] > self.tokens or (edges[1:] < edges[:-1]).any():
            raise self.damage
        entries = np.zeros(len(edges) - 1, _ENTRY)
        entries["start"] = edges[:-1]
        entries["end"] = edges[1:]
        entries["row"] = np.arange(first + 1, first + len(edges))
        return entries


class _Entries(Stream):
    """Keeps none of them."""

    def __init__(self, index: MegatronIndex, counts: list[int]) -> None:
        super().__init__(self.file, counts, _ENTRY)
        self._index = index

    def file(self, number: int) -> Array:
        return self._index.entries(0, self._index.documents)

    def part(self, number: int, low: int, high: int) -> Array:
        return self._index.entries(low, high)


class MegatronSplit(Split):
    def __init__(self, shard_set: ShardSet, name: str, scattered: bool, index: MegatronIndex) -> None:
        super().__init__(shard_set, name, scattered)
        self._megatron = index
        self._index = _Entries(index, [shard.documents for shard in self.shards])

    def _entries_in(self, spans: list[Span]) -> list[Any]:
        """numpy's own search would copy the arrays, which are not aligned."""
        index = self._megatron
        offsets: Any = index.offsets
        first_sequences: Any = index.first_sequences
        found = []
        for _, low, high in spans:
            first_sequence = bisect_right(offsets, low * index.token_bytes) - 1
            stop_sequence = bisect_left(offsets, high * index.token_bytes)
            first = bisect_right(first_sequences, first_sequence) - 1
            last = bisect_left(first_sequences, stop_sequence)
            if not 0 <= first < last <= index.documents:
                raise index.damage
            found.append(_not_empty(index.entries(first, last)))
        return found


class _PendingEntries:
    """Two requests, of which the second is sent when the first has come."""

    def __init__(self, index: MegatronIndex, first: int, last: int) -> None:
        self._index = index
        self._first = first
        self._sequences = _request(index.first_sequences)(first, last + 1)
        self._offsets: Pending | None = None
        self._entries: Array | None = None

    @property
    def has_come(self) -> bool:
        return self._sequences.has_come and self._ask_for_offsets().has_come

    def items(self) -> Array:
        if self._entries is None:
            offsets = self._ask_for_offsets().items()
            self._entries = self._index.entries_from(self._first, self._sequences.items(), offsets)
        return self._entries

    def _ask_for_offsets(self) -> Pending:
        if self._offsets is None:
            self._offsets = _request(self._index.offsets)(*self._index.range_of(self._sequences.items()))
        return self._offsets


class RemoteMegatronSplit(RemoteSplit, MegatronSplit):
    def _new_searcher(self) -> IndexSearcher:
        return IndexSearcher(self.shards, _ENTRY, lambda _, first, last: _PendingEntries(self._megatron, first, last))

    def _entries_in(self, spans: list[Span]) -> list[Any]:
        return list(map(_not_empty, super()._entries_in(spans)))


def _request(array: Items) -> Callable[[int, int], Pending]:
    assert isinstance(array, RemoteArray)
    return array.request


def _not_empty(entries: Array) -> Array:
    return np.asarray(entries[entries["start"] < entries["end"]])
