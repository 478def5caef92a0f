"""Where each document goes among fixed-length rows, as pure functions of the lengths."""

from bisect import bisect_left, insort
from collections import Counter
from typing import NamedTuple

import numpy as np

from lmshard.format.layout import Array
from lmshard.read.order import scramble

STRATEGIES = ("best-fit", "greedy", "pad", "concat")


class Placement(NamedTuple):
    """Pieces of documents, in the order in which they lie in the rows."""

    documents: Array
    offsets: Array  # within the document
    lengths: Array
    starts: Array  # within the rows, laid end to end
    size: int  # of the rows together; for `concat`, without padding
    losses: Counter[str]


def place(
    lengths: Array, first_trained: Array | None, seq_len: int, strategy: str, overlong: str, key: int, before: int = 0
) -> Placement:
    """`before` counts the tokens of earlier groups, whose last row `concat` goes on filling."""
    if strategy == "concat":
        starts = before + np.cumsum(lengths) - lengths
        documents, offsets, sizes = _cut(lengths, starts % seq_len, seq_len)
        losses = Counter(split_documents=int(np.count_nonzero(np.bincount(documents) > 1)))
        return Placement(documents, offsets, sizes, np.cumsum(sizes) - sizes, int(sizes.sum()), losses)
    kept, losses = _apply_overlong(lengths, first_trained, seq_len, overlong)
    documents, offsets, sizes = _cut(kept, np.zeros_like(kept), seq_len)
    if strategy == "best-fit":
        rows, columns = best_fit(sizes, seq_len)
        count = int(rows.max(initial=-1)) + 1
        rows = np.argsort(scramble(np.arange(count), key))[rows]  # or the rows would lie sorted by length
    else:
        rows, columns = (
            greedy(sizes, seq_len) if strategy == "greedy" else (np.arange(len(sizes)), np.zeros_like(sizes))
        )
        count = int(rows.max(initial=-1)) + 1
    starts = rows * seq_len + columns
    order = np.argsort(starts)
    return Placement(documents[order], offsets[order], sizes[order], starts[order], count * seq_len, losses)


def _apply_overlong(
    lengths: Array, first_trained: Array | None, seq_len: int, overlong: str
) -> tuple[Array, Counter[str]]:
    """How much of each document is kept, and what that loses."""
    long = lengths > seq_len
    if overlong == "split":
        return lengths, Counter(split_documents=int(long.sum()))
    untrainable = (
        long & (first_trained >= seq_len) if first_trained is not None and overlong == "truncate" else long & False
    )
    dropped = long if overlong == "drop" else untrainable
    kept = np.where(dropped, 0, np.minimum(lengths, seq_len))
    return kept, Counter(
        truncated_documents=int((long & ~dropped).sum()),
        cut_tokens=int((lengths - kept)[~dropped].sum()),
        dropped_documents=int(dropped.sum()),
        dropped_tokens=int(lengths[dropped].sum()),
        untrainable_documents=int(untrainable.sum()),
    )


def _cut(lengths: Array, columns: Array, seq_len: int) -> tuple[Array, Array, Array]:
    """The document, offset and length of each piece, when documents that begin at `columns` are cut at rows' ends."""
    counts = np.where(lengths > 0, -(-(columns + lengths) // seq_len), 0)
    documents = np.repeat(np.arange(len(lengths)), counts)
    row_starts = (np.arange(len(documents)) - (np.cumsum(counts) - counts)[documents]) * seq_len - columns[documents]
    offsets = np.maximum(row_starts, 0)
    return documents, offsets, np.minimum(row_starts + seq_len, lengths[documents]) - offsets


def greedy(sizes: Array, seq_len: int) -> tuple[Array, Array]:
    """The row and column of each piece: in order, with a new row when the next does not fit."""
    ends = np.cumsum(sizes)
    starts = ends - sizes
    following, firsts, piece = ends.searchsorted(starts + seq_len, "right").tolist(), [], 0
    while piece < len(sizes):
        firsts.append(piece)
        piece = following[piece]
    rows = np.repeat(np.arange(len(firsts)), np.diff(np.array([*firsts, len(sizes)])))
    return rows, starts - starts[firsts][rows]


def best_fit(sizes: Array, seq_len: int) -> tuple[Array, Array]:
    """The row and column of each piece, by best-fit decreasing.

    A row that takes a piece stays the tightest fit until another of that size no longer fits. So all pieces of one
    size go into all rows of one free space at once, and the Python loop is as long as the number of distinct sizes.
    """
    order = np.argsort((seq_len - sizes).astype(np.min_scalar_type(seq_len)), kind="stable")
    rows, columns = np.empty(len(sizes), np.int64), np.empty(len(sizes), np.int64)
    spaces: list[int] = []  # sorted keys of `open_rows`
    open_rows: dict[int, list[Array]] = {}
    placed = opened = 0

    def keep_open(some: Array, space: int) -> None:
        if len(some) and space:
            if space not in open_rows:
                insort(spaces, space)
            open_rows.setdefault(space, []).append(some)

    distinct, counts = np.unique(sizes, return_counts=True)
    for size, left in zip(distinct[::-1].tolist(), counts[::-1].tolist()):
        while left:
            if (at := bisect_left(spaces, size)) < len(spaces):
                space = spaces.pop(at)
                some = np.concatenate(open_rows.pop(space))
            else:
                space, some = seq_len, np.arange(opened, opened + -(-left // (seq_len // size)))
                opened += len(some)
            each = space // size
            count = min(left, each * len(some))
            which, turn = np.divmod(np.arange(count), each)
            pieces = order[placed : placed + count]
            rows[pieces], columns[pieces] = some[which], seq_len - space + turn * size
            full, rest = divmod(count, each)
            keep_open(some[:full], space - each * size)
            keep_open(some[full : full + bool(rest)], space - rest * size)
            keep_open(some[full + bool(rest) :], space)
            placed, left = placed + count, left - count
    return rows, columns
