"""Where each document goes among fixed-length rows, as pure functions of the lengths."""

import heapq
import math
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from typing import NamedTuple

import numpy as np

from lmshard.format.layout import Array, differs_from_previous
from lmshard.read.order import derive_key, scramble

_HALF, _LOW_HALF = np.uint64(32), np.uint64(2**32 - 1)
_SHORT_FRACTIONS = (2, 3, 4, 8)  # of a row, which a short piece does not pass
_MOST_PASSES, _LEAST_EFFORT, _ROUND_EFFORT = 3, 50_000, 1000
_SLACK_USED = 0.7  # by the rows of one round, of their share
_MOST_IDLE = 4  # rounds in a row that close nothing
_LEFT_ONE_IN = 100  # of the pieces, which best fit may place after all
_TRADED_ONE_IN = 10  # if it has to place more, its rows trade
_TINY_FRACTION = 16
_LONG_ROWS_ONE_IN = 20
_LEAST_SPARES = 1000
_TRADING_EFFORT, _TURN_EFFORT = 200_000, 200  # in pieces looked at


class Placement(NamedTuple):
    """Pieces of documents, in the order in which they lie in the rows."""

    documents: Array
    offsets: Array  # within the document
    lengths: Array
    starts: Array  # within the rows, laid end to end
    size: int  # of the rows together; for `concat`, without padding
    losses: Counter[str]


class RowShape(NamedTuple):
    seq_len: int
    align: int = 1  # divides `seq_len`
    most_pieces: int | None = None


def place(
    lengths: Array,
    first_trained: Array | None,
    shape: RowShape,
    strategy: str,
    overlong: str,
    key: int,
    before: int = 0,
) -> Placement:
    """`before` counts the tokens of earlier groups, whose last row `concat` goes on filling."""
    seq_len, align, most_pieces = shape
    if strategy == "concat":
        starts = before + np.cumsum(lengths) - lengths
        documents, offsets, sizes = _cut(lengths, starts % seq_len, seq_len)
        losses = Counter(split_documents=int(np.count_nonzero(np.bincount(documents) > 1)))
        return Placement(documents, offsets, sizes, np.cumsum(sizes) - sizes, int(sizes.sum()), losses)
    kept, losses = _apply_overlong(lengths, first_trained, seq_len, overlong)
    documents, offsets, sizes = _cut(kept, np.zeros_like(kept), seq_len)
    slots = -(-sizes // align)  # rows are planned in units of the alignment
    losses["alignment_tokens"] = int(slots.sum() * align - sizes.sum())
    order = np.arange(len(sizes))
    if strategy == "best-fit":
        order = _shuffled(order, key)
        rows = fair_rows(slots[order], seq_len // align, most_pieces, key)
        by_row = _sorted_by(rows)
        order, rows = order[by_row], rows[by_row]
    else:  # "pad" gives each piece a row of its own
        rows = greedy(slots, seq_len // align, most_pieces) if strategy == "greedy" else order
    sizes = sizes[order]
    slots = -(-sizes // align)
    before_piece = np.cumsum(slots) - slots
    columns = before_piece - np.maximum.accumulate(before_piece * differs_from_previous(rows))
    size = (int(rows.max(initial=-1)) + 1) * seq_len
    return Placement(documents[order], offsets[order], sizes, rows * seq_len + columns * align, size, losses)


def _apply_overlong(
    lengths: Array, first_trained: Array | None, seq_len: int, overlong: str
) -> tuple[Array, Counter[str]]:
    """How much of each document is kept, and what that loses."""
    long = lengths > seq_len
    if overlong == "split":
        return lengths, Counter(split_documents=int(long.sum()))
    kept = kept_lengths(lengths, first_trained, seq_len, overlong)
    dropped = long & (kept == 0)
    return kept, Counter(
        truncated_documents=int((long & ~dropped).sum()),
        cut_tokens=int((lengths - kept)[~dropped].sum()),
        dropped_documents=int(dropped.sum()),
        dropped_tokens=int(lengths[dropped].sum()),
        untrainable_documents=int(dropped.sum()) if overlong == "truncate" else 0,
    )


def kept_lengths(lengths: Array, first_trained: Array | None, seq_len: int, overlong: str) -> Array:
    """How many tokens of each document, from its start, go into rows."""
    if overlong == "split":
        return lengths
    dropped = lengths > seq_len
    if overlong == "truncate":  # drops only those of which it would leave nothing to train on
        dropped &= first_trained is not None and first_trained >= seq_len
    return np.where(dropped, 0, np.minimum(lengths, seq_len))


def _cut(lengths: Array, columns: Array, seq_len: int) -> tuple[Array, Array, Array]:
    """The document, offset and length of each piece, when documents that begin at `columns` are cut at rows' ends."""
    if (columns + lengths).max(initial=0) <= seq_len:
        documents = np.flatnonzero(lengths)
        return documents, np.zeros(len(documents), np.int64), lengths[documents]
    counts = np.where(lengths > 0, (columns + lengths + seq_len - 1) // seq_len, 0)  # the rows that each one touches
    documents = np.repeat(np.arange(len(lengths)), counts)
    first_pieces = np.cumsum(counts) - counts
    # Where each piece's row begins, counted from the start of its document. For a first piece it may be negative.
    row_starts = (np.arange(len(documents)) - first_pieces[documents]) * seq_len - columns[documents]
    offsets = np.maximum(row_starts, 0)
    sizes = np.minimum(row_starts + seq_len, lengths[documents]) - offsets
    return documents, offsets, sizes


def _sorted_by(keys: Array) -> Array:
    """A stable argsort of keys below 2**32. Sorting each with its index below it is several times faster."""
    tagged = keys.view(np.uint64) << _HALF
    tagged |= np.arange(len(keys), dtype=np.uint64)
    tagged.sort()
    tagged &= _LOW_HALF
    return np.asarray(tagged.view(np.int64))


def _shuffled(items: Array, key: int) -> Array:
    return np.asarray(items[_sorted_by(scramble(items, key) >> _HALF)])


# Each of these gives the row of each piece.


def greedy(sizes: Array, seq_len: int, most_pieces: int | None = None) -> Array:
    """In order, with a new row when the next does not fit."""
    edges = np.append(0, np.cumsum(sizes)).data  # a buffer, whose items Python reads faster than an array's
    reach = min(most_pieces or seq_len, seq_len // int(sizes.min(initial=seq_len))) + 1
    firsts = []  # the piece that opens each row
    piece, count = 0, len(sizes)
    while piece < count:
        firsts.append(piece)
        piece = bisect_right(edges, edges[piece] + seq_len, piece, min(piece + reach, count + 1)) - 1
    return np.repeat(np.arange(len(firsts)), np.diff(np.array([*firsts, len(sizes)])))


def fair_rows(sizes: Array, seq_len: int, most_pieces: int | None, key: int) -> Array:
    """Rows in a random order, which mix lengths, and are at most 0.1% more than best fit's. The pieces are shuffled.

    Best fit gathers pieces of one length, such as the copies of a document. So its rows of short pieces are made again
    at random. Where that takes too many rows, fewer pieces count as short. Beside many rows of a long piece, those of
    tiny ones are mixed among themselves: they are the cheap rows with which `balance` makes up for the dear ones.
    Where the rows are so few that none may be added, they get one try, and if that fails they trade pieces.
    """
    fitted = best_fit(sizes, seq_len)
    rows = fitted.copy()
    longest = np.zeros(rows.max(initial=-1) + 1, np.int64)
    np.maximum.at(longest, rows, sizes)
    has_long_rows = np.count_nonzero(longest > seq_len // 2) * _LONG_ROWS_ONE_IN > len(longest)
    tiny = seq_len // _TINY_FRACTION if has_long_rows else 0
    spare = len(longest) // (2000 if tiny else 1000)

    def mix(low: int, high: int, first_row: int) -> bool:
        """Those whose longest piece is above `low` and up to `high`."""
        is_chosen = (low < longest) & (longest <= high)
        allowed = int(np.count_nonzero(is_chosen)) + spare
        pieces = np.flatnonzero(is_chosen[fitted])
        mixed = _at_random(sizes[pieces], seq_len, allowed, key)
        if fits := bool(mixed.max(initial=-1) < allowed):
            rows[pieces] = first_row + mixed
        return fits

    fractions = _SHORT_FRACTIONS if spare else _SHORT_FRACTIONS[:1]
    bounds = {int(longest.max(where=longest <= seq_len // fraction, initial=0)) for fraction in fractions}
    is_mixed = any(mix(tiny, bound, len(longest)) for bound in sorted(bounds, reverse=True))
    unmixed = [] if is_mixed else [longest > tiny]
    if tiny and not mix(0, tiny, 2 * len(longest) + spare):
        unmixed.append(longest <= tiny)
    for is_alike in () if spare else unmixed:
        pieces = np.flatnonzero(is_alike[fitted])
        rows[pieces] = _traded(sizes[pieces], rows[pieces], key)
    if most_pieces and np.bincount(rows).max(initial=0) > most_pieces:
        rows = _evenly(sizes, seq_len, most_pieces)
    used = np.flatnonzero(np.bincount(rows))
    numbers = np.zeros(used.max(initial=-1) + 1, np.int64)
    numbers[_shuffled(used, derive_key(key, "rows"))] = np.arange(len(used))
    return np.asarray(numbers[rows])


def _at_random(sizes: Array, seq_len: int, allowed: int, key: int) -> Array:
    """Aims at no more than `allowed` rows.

    Each round cuts most of the pieces, in their random order, into rows that stop short of full. It keeps the rows
    whose gap another piece closes, to within a share of the slack, and shuffles the rest for the next round.
    """
    rows = np.empty(len(sizes), np.int64)
    pool = np.arange(len(sizes))
    made = 0
    effort = _MOST_PASSES * len(sizes) + _LEAST_EFFORT  # in pieces looked at
    idle = 0
    while effort > 0 and idle < _MOST_IDLE and allowed - made > 1 and len(pool) > len(sizes) // _LEFT_ONE_IN:
        some = sizes[pool]
        sample = np.sort(some[:_LEAST_SPARES])
        slack = seq_len - int(some.sum()) / (allowed - made)  # of each row
        usual_gap = sample @ (sample - 1) / sample.sum() / 2  # that filling rows in order leaves
        if slack > usual_gap and made + (rest := greedy(some, seq_len))[-1] < allowed:
            rows[pool] = made + rest
            return rows
        tolerance = max(1, int(slack * _SLACK_USED))
        cut = len(pool) - min(len(pool) // 2, max(2 * (allowed - made), _LEAST_SPARES))
        least_gap = int(sample[len(sample) // 4])
        tried = greedy(some[:cut], max(seq_len - least_gap, int(some.max())))
        gaps = seq_len - np.bincount(tried, some[:cut]).astype(np.int64)
        closed, spares = _equal_pairs(gaps // tolerance, -(-some[cut:] // tolerance))
        numbers = np.full(len(gaps), -1)
        numbers[closed] = made + np.arange(len(closed))
        found = np.append(numbers[tried], np.full(len(pool) - cut, -1))
        found[cut + spares] = numbers[closed]
        rows[pool] = found
        made, effort = made + len(closed), effort - len(pool) - _ROUND_EFFORT
        idle = 0 if len(closed) else idle + 1
        pool = _shuffled(pool[found < 0], derive_key(key, effort))
    rest = greedy(sizes[pool], seq_len)
    if made + rest.max(initial=-1) >= allowed:
        rest = best_fit(sizes[pool], seq_len)
        if made + rest.max(initial=-1) < allowed and len(pool) > len(sizes) // _TRADED_ONE_IN:
            rest = _traded(sizes[pool], rest, key)
    rows[pool] = made + rest
    return rows


def _traded(sizes: Array, rows: Array, key: int) -> Array:
    """Rows trade bundles of pieces that have equal sums. That is slow to mix, but needs no slack."""
    order, rows = np.arange(len(sizes)), rows.copy()
    for turn in range(min(2 * len(sizes), _TRADING_EFFORT // (len(sizes) + _TURN_EFFORT))):
        order = _shuffled(order, derive_key(key, "bundles", turn))
        draws = _sorted_by(rows[order])  # each piece's place in the shuffle, which also decides the cuts and the trades
        order = order[draws]
        opens_bundle = differs_from_previous(rows[order]) | (draws & 1 == 0)
        firsts = np.flatnonzero(opens_bundle)
        sums = np.add.reduceat(sizes[order], firsts)
        takers = _sorted_by(draws[firsts])
        homes = np.empty_like(firsts)
        homes[takers[_sorted_by(sums[takers])]] = rows[order[firsts[_sorted_by(sums)]]]
        rows[order] = homes[np.cumsum(opens_bundle) - 1]
    return rows


def _equal_pairs(firsts: Array, seconds: Array) -> tuple[Array, Array]:
    """The indices of as many pairs of equal values as there can be, with no index in two."""
    first_order, second_order = _sorted_by(firsts), _sorted_by(seconds)
    ours, theirs = firsts[first_order], seconds[second_order]
    partners = theirs.searchsorted(ours) + np.arange(len(ours)) - ours.searchsorted(ours)
    has_one = partners < theirs.searchsorted(ours, "right")
    return first_order[has_one], second_order[partners[has_one]]


def _evenly(sizes: Array, seq_len: int, most_pieces: int) -> Array:
    """Largest first, to the emptiest row that is under the cap. So each row gets its share of the short pieces."""
    count = max(-(-int(sizes.sum()) // seq_len), -(-len(sizes) // most_pieces))
    heap = [(0, 0, row) for row in range(count)]  # tokens, pieces and the row's number
    order = _sorted_by(seq_len - sizes)
    chosen = []
    for size in sizes[order].tolist():
        if heap and heap[0][0] + size <= seq_len:
            tokens, pieces, row = heapq.heappop(heap)
        else:
            tokens, pieces, row, count = 0, 0, count, count + 1
        chosen.append(row)
        if pieces + 1 < most_pieces and tokens + size < seq_len:
            heapq.heappush(heap, (tokens + size, pieces + 1, row))
    rows = np.empty(len(sizes), np.int64)
    rows[order] = chosen
    return rows


def best_fit(sizes: Array, seq_len: int) -> Array:
    """Best-fit decreasing.

    A row that takes a piece stays the tightest fit until another of that size no longer fits. So all pieces of one
    size go into all rows of one free space at once, and the Python loop is as long as the number of distinct sizes.
    """
    # Largest first. The narrowest type is the fastest to sort.
    order = np.argsort((seq_len - sizes).astype(np.min_scalar_type(seq_len)), kind="stable")
    rows = np.empty(len(sizes), np.int64)
    open_rows: dict[int, list[Array]] = {}  # the rows that are not full, by their free space
    spaces: list[int] = []  # sorted keys of `open_rows`
    placed = 0  # pieces
    opened = 0  # rows

    def keep_open(some_rows: Array, space: int) -> None:
        if len(some_rows) and space:
            if space not in open_rows:
                insort(spaces, space)
            open_rows.setdefault(space, []).append(some_rows)

    distinct, counts = np.unique(sizes, return_counts=True)
    for size, left in zip(distinct[::-1].tolist(), counts[::-1].tolist()):
        while left:
            tightest = bisect_left(spaces, size)
            if tightest < len(spaces):
                space = spaces.pop(tightest)
                targets = np.concatenate(open_rows.pop(space))
            else:  # no open row has room, so open enough for all the pieces of this size
                space = seq_len
                needed = math.ceil(left / (seq_len // size))
                targets = np.arange(opened, opened + needed)
                opened += needed

            per_row = space // size
            count = min(left, per_row * len(targets))
            rows[order[placed : placed + count]] = targets[np.arange(count) // per_row]
            placed += count
            left -= count

            # The first rows took all that they could, the next may have taken the rest, and the others took none.
            filled, rest = divmod(count, per_row)
            touched = filled + 1 if rest else filled
            keep_open(targets[:filled], space - per_row * size)
            keep_open(targets[filled:touched], space - rest * size)
            keep_open(targets[touched:], space)
    return rows
