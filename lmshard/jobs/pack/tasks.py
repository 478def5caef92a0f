"""The two tasks of packing: plan a group of documents, and write a shard of rows."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format.arrays import own_array
from lmshard.format.layout import PACKED_INDEX, Array
from lmshard.format.manifest import Manifest, state_with_checksum
from lmshard.format.recipe import PackRecipe
from lmshard.format.writing import write_array
from lmshard.jobs.commit import Written, write_shard
from lmshard.jobs.copying import copy_ranges
from lmshard.jobs.excluding import ExcludedFile
from lmshard.jobs.pack.placement import Placement, place
from lmshard.jobs.pack.source import source_manifest
from lmshard.read.dataset import Dataset
from lmshard.read.exclusion import Excluded
from lmshard.read.foreign.ids import require_token_ids
from lmshard.read.order import derive_key
from lmshard.read.split import Split
from lmshard.read.stream import Stream
from lmshard.runner.task import Report
from lmshard.runner.workspace import PARTS
from lmshard.storage import locate
from lmshard.storage.remote.array import Items, sorted_between

_COPY_PIECES = 1 << 16
# A piece's index entry, and where it begins in the token stream that it is copied from.
_PIECE = np.dtype([*PACKED_INDEX.descr, ("source", "<i8")])


class SplitReference(Struct, frozen=True):
    """How a task finds the documents to pack."""

    path: str
    checksum: str  # of the manifest
    split: str

    def open(self) -> Split:
        return _open(self.path, self.checksum).split(self.split)


@functools.lru_cache(maxsize=1)
def _open(path: str, checksum: str) -> Dataset:
    dataset = Dataset(path)
    source_as_planned(dataset, checksum)
    return dataset


def source_as_planned(dataset: Dataset, checksum: str) -> Manifest:
    """An append to the source does no harm: its documents keep their places."""
    source = state_with_checksum(source_manifest(dataset), checksum)
    if source is None:
        raise LmshardError(f"{dataset.location} changed while it was being packed. Pack again with --overwrite.")
    return source


class Group(Struct):
    """What planning made of some documents. The pieces themselves are in the part of this name."""

    name: str
    pieces: int
    size: int
    packed_tokens: int
    losses: dict[str, int]


class PlanGroup(Struct, frozen=True):
    source: SplitReference
    first: int  # document
    last: int
    recipe: PackRecipe
    folder: str
    origin: int = 0  # how many of the split's tokens before this group are in none of this run's rows
    excluded: ExcludedFile | None = None

    def preview(self, excluded: Excluded | None) -> Group:
        """The result of `run`, with nothing written."""
        return self._group(self._place(self._entries(), excluded))

    def excluded_tokens(self, excluded: Excluded) -> int:
        entries = self._entries()
        return int((entries["end"] - entries["start"])[excluded.holds(entries)].sum())

    def run(self, report: Report) -> Group:
        entries = self._entries()
        placement = self._place(entries, self.excluded.read() if self.excluded else None)
        group = self._group(placement)
        pieces = np.empty(group.pieces, _PIECE)
        pieces["start"] = placement.starts
        pieces["end"] = placement.starts + placement.lengths
        pieces["file"] = entries["file"][placement.documents]
        pieces["row"] = entries["row"][placement.documents]
        pieces["offset"] = placement.offsets
        pieces["source"] = entries["start"][placement.documents] + placement.offsets
        write_array(locate(self.folder) / PARTS / group.name, _PIECE, pieces.shape, [pieces])
        report(0, group.packed_tokens)
        return group

    def _entries(self) -> Array:
        return self.source.open().entries(self.first, self.last)

    def _place(self, entries: Array, excluded: Excluded | None) -> Placement:
        recipe = self.recipe
        lengths = entries["end"] - entries["start"]
        first_trained = entries["first_trained"] if "first_trained" in (entries.dtype.names or ()) else None
        key = derive_key(recipe.seed, self.source.split, self.first)
        before = int(entries["start"][0]) - self.origin
        is_excluded = excluded.holds(entries) if excluded else np.zeros(len(entries), bool)
        kept = np.where(is_excluded, 0, lengths)  # a document of no tokens gets no piece
        placement = place(kept, first_trained, recipe.seq_len, recipe.strategy, recipe.overlong, key, before)
        placement.losses.update(
            excluded_documents=int(np.count_nonzero(lengths[is_excluded])),
            excluded_tokens=int(lengths[is_excluded].sum()),
            empty_documents=int(np.count_nonzero(lengths == 0)),
        )
        return placement

    def _group(self, placement: Placement) -> Group:
        return Group(
            name=f"plan-{self.source.split}-{self.first}",
            pieces=len(placement.starts),
            size=placement.size,
            packed_tokens=int(placement.lengths.sum()),
            losses=dict(placement.losses),
        )


class CountExcluded(Struct, frozen=True):
    group: PlanGroup

    def run(self, report: Report) -> int:
        assert self.group.excluded
        return self.group.excluded_tokens(self.group.excluded.read())


class GroupInShard(NamedTuple):
    name: str
    pieces: int
    start: int  # of its rows, counted from the shard's start; negative if it began in an earlier shard


class WriteRows(Struct, frozen=True):
    source: SplitReference
    folder: str
    task: int
    groups: list[GroupInShard]
    rows: int
    seq_len: int
    pad_id: int
    dtype: str

    def run(self, report: Report) -> Written:
        split = self.source.open()
        size = self.rows * self.seq_len
        index, sources = self._pieces(size)
        gaps = np.append(index["start"][1:], size) - index["end"]

        def copy(stream: Stream, padding: int) -> Iterator[Array]:
            for at in range(0, len(index), _COPY_PIECES):
                some = slice(at, at + _COPY_PIECES)
                lengths = index["end"][some] - index["start"][some]
                yield from _padded(stream, sources[some], lengths, gaps[some], padding)

        dtype = np.dtype(self.dtype)
        tokens = (self._converted(chunk, dtype) for chunk in copy(split.tokens, self.pad_id))
        masks = None if split.mask is None else copy(split.mask, 0)
        shape = (self.rows, self.seq_len)
        written = write_shard(locate(self.folder), self.task, dtype, shape, tokens, index, masks)
        report(0, size)
        return written

    def _converted(self, tokens: Array, dtype: np.dtype[Any]) -> Array:
        """Another trainer's files may have another type."""
        if tokens.dtype != dtype:
            require_token_ids(tokens, self.source.path)
        return tokens.astype(dtype, copy=False)

    def _pieces(self, size: int) -> tuple[Array, Array]:
        """The shard's index, and where each of its pieces is copied from."""
        chosen = []
        for group in self.groups:
            pieces = own_array(locate(self.folder) / PARTS / group.name, _PIECE, group.pieces)
            chosen.append(sorted_between(pieces, "start", -group.start, size - group.start)[1])
        index = np.empty(sum(map(len, chosen)), PACKED_INDEX)
        for column in PACKED_INDEX.names or ():
            index[column] = np.concatenate([pieces[column] for pieces in chosen])
        group_starts = np.repeat([group.start for group in self.groups], [len(pieces) for pieces in chosen])
        index["start"] += group_starts
        index["end"] += group_starts
        return index, np.concatenate([pieces["source"] for pieces in chosen])


def _padded(stream: Stream, starts: Array, lengths: Array, gaps: Array, padding: int) -> Iterator[Array]:
    """Each piece of the stream, followed by its gap, which is copied from an array of padding."""
    edges = np.array(stream.edges)
    shards = edges.searchsorted(starts, "right") - 1
    used, which = np.unique(shards, return_inverse=True)
    arrays: list[Items] = [*map(stream.unread, used.tolist()), np.full(gaps.max(), padding, stream.dtype)]
    within_shard = starts - edges[shards]
    ranges = np.empty((2 * len(starts), 3), np.int64)  # array, start and end
    ranges[0::2] = np.column_stack([which, within_shard, within_shard + lengths])
    ranges[1::2] = np.column_stack([np.full_like(gaps, len(used)), np.zeros_like(gaps), gaps])
    not_empty = ranges[ranges[:, 2] > ranges[:, 1]]
    return copy_ranges(arrays, *not_empty.T)
