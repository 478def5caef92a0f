"""Whole documents, in batches, from the pieces that the index lists."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format.keys import differs_from_previous, origins_of
from lmshard.format.layout import Array
from lmshard.jobs.copying import copy_ranges
from lmshard.read.dataset import Dataset
from lmshard.read.split import Split
from lmshard.storage.remote.array import sorted_between

# A document, or a piece of one. `start` and `end` count from the split's start.
PIECE = np.dtype([(name, "<i8") for name in ("origin", "start", "end", "offset")])
ENTRIES_AT_ONCE = 1 << 16
_BATCH_TOKENS = 1 << 18  # with its text, a batch stays in the CPU's cache


class DocumentBatch(NamedTuple):
    """Documents laid end to end. With --per-turn several have one origin, and those are in one batch."""

    tokens: Array
    edges: Array  # where each document begins, and where the last one ends
    origins: Array  # distinct; each is a file's number and a row, in one integer
    origin_places: Array  # for each document, its place in `origins`

    def document(self, number: int) -> Array:
        return self.tokens[self.edges[number] : self.edges[number + 1]]


class TokenRange(Struct, frozen=True, tag=True):
    """The documents that begin among tokens [start, stop) of a split in which each one's pieces follow each other."""

    split: str
    start: int
    stop: int

    def pieces(self, dataset: Dataset) -> Iterator[Array]:
        """Each array holds whole documents."""
        split = dataset.split(self.split)
        first = _next_document(split, first_entry_from(split, self.start))
        last = _next_document(split, first_entry_from(split, self.stop))
        while first < last:
            end = _next_document(split, min(last, first + ENTRIES_AT_ONCE))
            yield read_pieces(dataset, split, first, end)
            first = end


def first_entry_from(split: Split, token: int) -> int:
    """The number of the first entry that begins at this token or later."""
    for shard, within, _ in split.tokens.spans(token, token + 1):
        return split.index.edges[shard] + sorted_between(split.index.unread(shard), "start", within, within)[0]
    return len(split.index)


def _next_document(split: Split, entry: int) -> int:
    """The first entry from this one on that is not the rest of an earlier document."""
    if "offset" not in (split.index.dtype.names or ()):
        return entry
    while entry < len(split.index) and split.index[entry : entry + 1]["offset"][0]:
        entry += 1
    return entry


def read_pieces(dataset: Dataset, split: Split, first: int, last: int) -> Array:
    entries = split.entries(first, last)
    pieces = np.zeros(len(entries), PIECE)
    if ((entries["file"] < 0) | (entries["file"] >= len(dataset.sources))).any():
        raise LmshardError(f"The index of {dataset.location} is damaged. `lmshard verify` names the file.")
    pieces["origin"] = origins_of(entries)
    pieces["start"] = entries["start"]
    pieces["end"] = entries["end"]
    if dataset.packing:
        pieces["offset"] = entries["offset"]
    return pieces


def batches_of(split: Split, pieces: Array) -> Iterator[DocumentBatch]:
    """`pieces` hold whole documents, each in order, and those of one origin are neighbours."""
    if not len(pieces):
        return
    lengths = pieces["end"] - pieces["start"]
    origin_starts = np.flatnonzero(differs_from_previous(pieces["origin"]))
    tokens_before = (np.cumsum(lengths) - lengths)[origin_starts]
    batch_starts = origin_starts[differs_from_previous(tokens_before // _BATCH_TOKENS)]
    shard_edges = np.array(split.tokens.edges)
    for first, last in pairwise([*batch_starts.tolist(), len(pieces)]):
        split.require_unchanged()
        yield _batch(split, shard_edges, pieces[first:last])


def _batch(split: Split, shard_edges: Array, pieces: Array) -> DocumentBatch:
    lengths = pieces["end"] - pieces["start"]
    begins_document = pieces["offset"] == 0
    edges = np.append((np.cumsum(lengths) - lengths)[begins_document], lengths.sum())
    origins = pieces["origin"][begins_document]
    is_new = differs_from_previous(origins)
    return DocumentBatch(_tokens_of(split, shard_edges, pieces), edges, origins[is_new], np.cumsum(is_new) - 1)


def _tokens_of(split: Split, shard_edges: Array, pieces: Array) -> Array:
    shards = shard_edges.searchsorted(pieces["start"], "right") - 1
    used, which = np.unique(shards, return_inverse=True)
    shifts = shard_edges[shards]
    starts, ends = pieces["start"] - shifts, pieces["end"] - shifts
    if len(used) == 1 and (starts[1:] == ends[:-1]).all():  # as is usual, and needs no copy
        return split.tokens.part(int(used[0]), int(starts[0]), int(ends[-1]))
    arrays = [split.tokens.unread(shard) for shard in used.tolist()]
    return np.concatenate(list(copy_ranges(arrays, which, starts, ends)))
