"""The two tasks of packing: plan a group of documents, and write a shard of rows."""

import functools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.layout import Array
from lmshard.format.mapping import map_array
from lmshard.format.writing import write_array
from lmshard.jobs.commit import Written, write_shard
from lmshard.jobs.pack.placement import Placement, place
from lmshard.jobs.tokenize.parts import copy_ranges
from lmshard.read.dataset import Dataset, Split
from lmshard.read.order import derive_key
from lmshard.read.stream import Stream
from lmshard.runner.task import SCRATCH, Report
from lmshard.runner.workspace import PARTS

_COPY_PIECES = 1 << 16
_INDEX = layout.index_dtype("text", packed=True)
_PLAN = np.dtype([*_INDEX.descr, ("source", "<i8")])  # where the piece begins in the dataset's stream


class Source(Struct, frozen=True):
    path: str
    checksum: str  # of its manifest
    split: str

    def open(self) -> Split:
        return _open(self.path, self.checksum).split(self.split)


@functools.lru_cache(maxsize=1)
def _open(path: str, checksum: str) -> Dataset:
    dataset = Dataset(path)
    if dataset.require_manifest("packing")["checksum"] != checksum:
        raise LmshardError(f"{path} changed while it was being packed. Pack again with --overwrite.")
    return dataset


class Group(Struct):
    name: str
    pieces: int
    size: int
    packed_tokens: int
    losses: dict[str, int]


class PlanGroup(Struct, frozen=True):
    source: Source
    first: int
    last: int
    seq_len: int
    strategy: str
    overlong: str
    seed: int
    folder: str = ""

    def placed(self) -> tuple[Group, Placement, Array]:
        """From the index alone."""
        entries = self.source.open().entries(self.first, self.last)
        first_trained = entries["first_trained"] if "first_trained" in (entries.dtype.names or ()) else None
        key, lengths = derive_key(self.seed, self.source.split, self.first), entries["end"] - entries["start"]
        placement = place(
            lengths, first_trained, self.seq_len, self.strategy, self.overlong, key, int(entries["start"][0])
        )
        name = f"plan-{self.source.split}-{self.first}"
        return (
            Group(name, len(placement.starts), placement.size, int(placement.lengths.sum()), dict(placement.losses)),
            placement,
            entries,
        )

    def run(self, report: Report) -> Group:
        group, placement, entries = self.placed()
        plan = np.empty(group.pieces, _PLAN)
        plan["start"], plan["end"], plan["offset"] = (
            placement.starts,
            placement.starts + placement.lengths,
            placement.offsets,
        )
        plan["source"] = entries["start"][placement.documents] + placement.offsets
        for column in ("file", "row"):
            plan[column] = entries[column][placement.documents]
        write_array(Path(self.folder, PARTS, group.name), _PLAN, plan.shape, [plan], Path(self.folder, SCRATCH))
        report(0, group.packed_tokens)
        return group


class WriteRows(Struct, frozen=True):
    source: Source
    folder: str
    key: int
    groups: list[tuple[str, int, int]]  # name, pieces, and where its rows begin relative to this shard's
    rows: int
    seq_len: int
    pad_id: int

    def run(self, report: Report) -> Written:
        split, size = self.source.open(), self.rows * self.seq_len
        plans = []
        for name, pieces, base in self.groups:
            plan = map_array(Path(self.folder, PARTS, name), _PLAN, pieces)
            plans.append((plan[slice(*plan["start"].searchsorted([-base, size - base]))], base))
        index = np.empty(sum(len(plan) for plan, _ in plans), _INDEX)
        for column in _INDEX.names or ():
            index[column] = np.concatenate([plan[column] + base * (column in ("start", "end")) for plan, base in plans])
        sources = np.concatenate([plan["source"] for plan, _ in plans])
        gaps = np.append(index["start"][1:], size) - index["end"]

        def copy(stream: Stream, padding: int) -> Iterator[Array]:
            for at in range(0, len(index), _COPY_PIECES):
                some = slice(at, at + _COPY_PIECES)
                lengths = index["end"][some] - index["start"][some]
                yield from _padded(stream, sources[some], lengths, gaps[some], padding)

        masks = None if split.mask is None else copy(split.mask, 0)
        dtype, shape = split.tokens.dtype.name, (self.rows, self.seq_len)
        written = write_shard(self.folder, self.key, dtype, shape, copy(split.tokens, self.pad_id), index, masks)
        report(0, size)
        return written


def _padded(stream: Stream, starts: Array, lengths: Array, gaps: Array, padding: int) -> Iterator[Array]:
    """Each piece of the stream, followed by its gap, which is copied from an array of padding."""
    edges = np.array(stream.edges)
    shards = edges.searchsorted(starts, "right") - 1
    used, which = np.unique(shards, return_inverse=True)
    arrays = [*map(stream.file, used.tolist()), np.full(gaps.max(), padding, stream.dtype)]
    starts = starts - edges[shards]
    columns = [which, starts, starts + lengths, np.full(len(gaps), len(used)), 0 * gaps, gaps]
    ranges = np.stack(columns, axis=1).reshape(-1, 3)
    return copy_ranges(arrays, *ranges[ranges[:, 2] > ranges[:, 1]].T)
