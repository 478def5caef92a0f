"""Copy many short ranges of token arrays quickly."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from lmshard.format.layout import Array

_CHUNK_BYTES = 1 << 20


def copy_ranges(arrays: Sequence[Array], which: Array, starts: Array, ends: Array) -> Iterator[Array]:
    """`arrays[which[i]][starts[i] : ends[i]]` for each i, in chunks that are worth a write and stay in the cache."""
    if not len(which):
        return
    which, starts, ends = _join_neighbours(which, starts, ends)
    dtype = arrays[0].dtype
    views = [array.data for array in arrays]
    step = _CHUNK_BYTES // dtype.itemsize
    for low, high in itertools.pairwise(_chunk_edges(ends - starts, step)):
        ranges = zip(which[low:high].tolist(), starts[low:high].tolist(), ends[low:high].tolist())
        pieces = [views[number][start:end] for number, start, end in ranges]
        if len(pieces) > 1:
            yield np.frombuffer(b"".join(pieces), dtype)
        else:  # a long range needs no copy
            yield from (np.frombuffer(pieces[0][at : at + step], dtype) for at in range(0, len(pieces[0]), step))


def laid_end_to_end(entries: Array) -> Array:
    """Index entries for documents that are copied, in this order, to a new file."""
    moved = entries.copy()
    lengths = entries["end"] - entries["start"]
    moved["end"] = np.cumsum(lengths)
    moved["start"] = moved["end"] - lengths
    return moved


def _join_neighbours(which: Array, starts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Make one range of each run of ranges that follow each other in one array."""
    breaks = np.flatnonzero((which[1:] != which[:-1]) | (starts[1:] != ends[:-1]))
    firsts = np.append(0, breaks + 1)
    lasts = np.append(breaks, len(ends) - 1)
    return which[firsts], starts[firsts], ends[lasts]


def _chunk_edges(lengths: Array, step: int) -> list[int]:
    """Where to cut the list of ranges: about every `step` items, and on both sides of any range that long."""
    long = np.flatnonzero(lengths >= step)
    regular = np.flatnonzero(np.diff(np.cumsum(lengths) // step)) + 1
    return list(np.unique(np.concatenate([[0, len(lengths)], regular, long, long + 1])).tolist())
