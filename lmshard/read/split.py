"""The shards of one split, as streams of tokens, mask bits and index entries."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array
from lmshard.read.shards import ShardSet
from lmshard.read.stream import Span, Stream
from lmshard.storage.arrays import Items

if TYPE_CHECKING:
    from lmshard.read.index_search import IndexSearcher, Search

SPLITS = ("train", "val")


class Pieces(NamedTuple):
    """The documents, or pieces of them, that lie in some rows. Each array has an item for each, in order."""

    rows: Array
    starts: Array  # counted from the row's start, so the first may be negative
    ends: Array
    entries: Array  # of the index
    row_ends: Array  # for each row, the end of its last piece, and of the padding that aligns it


class Reads(NamedTuple):
    """What making some rows will ask of a split."""

    starts: list[int]
    width: int  # of tokens and masks
    piece_width: int = 0  # for `pieces`, if that is called


class Split:
    def __init__(self, shard_set: ShardSet, name: str, scattered: bool = False) -> None:
        """`scattered` says that tokens will be read a window at a time, in no order."""
        first_train = bisect_right(shard_set.shards, 0, key=lambda shard: shard.number)
        shards = shard_set.shards[:first_train] if name == "val" else shard_set.shards[first_train:]
        sizes = [shard.tokens for shard in shards]
        self.name = name
        self.shards = shards
        self._shard_set = shard_set
        self._scattered = scattered
        packing = shard_set.manifest["packing"] if shard_set.manifest else None
        self.align = packing.get("align", 1) if packing else 1
        self.least_length = 0 if shard_set.has_empty_documents else 1  # of a document
        self.tokens = self._stream(lambda at: shard_set.tokens(shards[at], scattered), sizes, shard_set.dtype)
        # Where rows are cut from the stream, padding ends a stretch of it: the split, or what one append added.
        ends = [
            (end, shard) for end, shard in zip(self.tokens.edges[1:], shards) if shard.padding or shard is shards[-1]
        ]
        self._stretch_ends = np.array([end for end, _ in ends], np.int64)
        self._real_ends = np.array([end - shard.padding for end, shard in ends], np.int64)
        self.first_real_end = int(self._real_ends[0]) if shards else 0
        self.mask: Stream | None = None
        if shard_set.has_masks:
            self.mask = self._stream(lambda at: shard_set.mask(shards[at], scattered), sizes, np.dtype(bool))
        self._index: Stream | None = None
        if shard_set.index_dtype is not None:
            documents = [shard.documents for shard in shards]
            self._index = self._stream(lambda at: shard_set.index(shards[at]), documents, shard_set.index_dtype)

    def _stream(self, open_file: Callable[[int], Items], counts: Sequence[int], dtype: np.dtype[Any]) -> Stream:
        return Stream(open_file, counts, dtype, self._scattered, before_slice=self._shard_set.require_unchanged)

    @property
    def index(self) -> Stream:
        return self.require_index("reading documents")

    def require_index(self, purpose: str) -> Stream:
        if self._index is None:
            raise LmshardError(
                f"{self._shard_set.root} is {self._shard_set.what}, and {purpose} needs stored document boundaries. "
                "Read plain windows from it, or build the dataset with `lmshard tokenize`."
            )
        return self._index

    def require_ids(self, rows: Array, starts: Sequence[int]) -> None:
        """Raises unless these rows, which were read from `starts`, hold only ids of the vocabulary."""
        end = self._shard_set.vocab_size
        # argmax takes less setting up than max, which counts in a batch.
        if rows.size and (rows.item(rows.argmax()) >= end or (rows.dtype.kind == "i" and rows.min() < 0)):
            row, column = np.argwhere((rows < 0) | (rows > min(end - 1, np.iinfo(rows.dtype).max)))[0].tolist()
            shard = self.shards[bisect_right(self.tokens.edges, starts[row] + column) - 1]
            raise self._shard_set.unknown_id(shard, int(rows[row, column]))

    def real_ends(self, starts: Array) -> Array:
        """Where the real tokens that follow each start end."""
        return np.asarray(self._real_ends.take(self._stretch_ends.searchsorted(starts, "right"), mode="clip"))

    def entries(self, first: int, last: int) -> Array:
        """The index entries of documents [first, last), with `start` and `end` counted from the split's start."""
        found = []
        for number, low, high in self.index.spans(first, last):
            entries = self.index.part(number, low, high).copy()
            if not _lie_in_order(entries, self.shards[number].tokens, self.least_length):
                raise self.damaged_index(number)
            entries["start"] += self.tokens.edges[number]
            entries["end"] += self.tokens.edges[number]
            found.append(entries)
        if len(found) == 1:
            return found[0]
        return np.concatenate([np.empty(0, self.index.dtype), *found])

    def pieces(self, starts: list[int], width: int, padded: bool = False) -> Pieces:
        """What lies in the row of `width` tokens from each start. They fill it, unless rows are `padded`.

        The entries are checked here, as they are used: to check a whole index would be to read it all on every rank.
        """
        rows, spans = self._spans_of_rows(starts, width)
        found = self._entries_in(spans)
        shifts = [self.tokens.edges[span[0]] - starts[row] for row, span in zip(rows, spans)]
        counts = list(map(len, found))
        entries = np.frombuffer(b"".join(found), self.index.dtype)  # several times faster than np.concatenate
        piece_rows = np.repeat(rows, counts)
        shift = np.repeat(shifts, counts)
        row_ends = np.zeros(len(starts), np.int64)
        ends = entries["end"] + shift
        aligned_ends = ends if self.align == 1 else ends + -ends % self.align
        row_ends[piece_rows] = aligned_ends  # the last for each row stays
        pieces = Pieces(piece_rows, entries["start"] + shift, ends, entries, row_ends)

        if padded:
            sound = (row_ends > 0) & (row_ends <= width)
        else:
            firsts = np.array(starts)
            sound = row_ends >= np.minimum(width, self.real_ends(firsts) - firsts)
        sound[piece_rows[~_tile_their_rows(pieces, aligned_ends, may_begin_before=not padded)]] = False
        if not sound.all():
            raise self.damaged_index(bisect_right(self.tokens.edges, starts[sound.argmin()]) - 1)
        return pieces

    def _spans_of_rows(self, starts: list[int], width: int) -> tuple[list[int], list[Span]]:
        """Each span's row, and the spans. A row ends with its stretch."""
        firsts = np.array(starts)
        stretch_ends = self._stretch_ends.take(self._stretch_ends.searchsorted(firsts, "right"), mode="clip")
        stops = np.minimum(firsts + width, stretch_ends).tolist()
        rows, spans = [], []
        for row, (start, stop) in enumerate(zip(starts, stops)):
            for span in self.tokens.spans(start, stop):
                rows.append(row)
                spans.append(span)
        return rows, spans

    def _entries_in(self, spans: list[Span]) -> list[Any]:
        """For each span of tokens, the index entries that overlap it."""
        if self._shard_set.root.is_remote:
            found = self._searcher.find(spans)
        else:
            index, overlapping = self.index.unread, self._shard_set.overlapping
            found = [overlapping(index(number), low, high) for number, low, high in spans]
        return found if self.least_length else [entries[entries["start"] < entries["end"]] for entries in found]

    @cached_property
    def _searcher(self) -> "IndexSearcher":
        from lmshard.read.index_search import IndexSearcher

        return IndexSearcher(self.shards, self.index)

    def request(self, reads: Reads) -> tuple[list["Search"], list[object]]:
        """Begin to fetch from a store: the searches of the index, and the rows. They last while they are held."""
        searches = []
        if reads.piece_width:  # first, since these take several round trips
            searches = list(map(self._searcher.begin, self._spans_of_rows(reads.starts, reads.piece_width)[1]))
        spans = [span for start in reads.starts for span in self.tokens.spans(start, start + reads.width)]
        return searches, [stream.request(spans) for stream in (self.tokens, self.mask) if stream is not None]

    def require_unchanged(self) -> None:
        self._shard_set.require_unchanged()

    def damaged_index(self, at: int) -> LmshardError:
        """The error for the shard at this index in the split."""
        return self._shard_set.damaged_index(self.shards[at])


def _lie_in_order(entries: Array, tokens: int, least_length: int) -> bool:
    starts, ends = entries["start"], entries["end"]
    are_long_enough = (ends - starts >= least_length).all()
    return bool(starts[0] >= 0 and ends[-1] <= tokens and are_long_enough and (starts[1:] >= ends[:-1]).all())


def _tile_their_rows(pieces: Pieces, aligned_ends: Array, may_begin_before: bool) -> Array:
    """For each piece, whether it begins where the one before it ends, or at the start of its row."""
    is_first = np.diff(pieces.rows, prepend=-1) != 0
    opens_row = pieces.starts <= 0 if may_begin_before else pieces.starts == 0
    follows = pieces.starts == np.roll(aligned_ends, 1)
    return np.asarray(np.where(is_first, opens_row, follows) & (pieces.starts < pieces.ends))
