"""The shards of one split, as streams of tokens, mask bits and index entries."""

from collections.abc import Iterator

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array
from lmshard.read.shards import ShardSet
from lmshard.read.stream import Stream

SPLITS = ("train", "val")


class Split:
    def __init__(self, shard_set: ShardSet, name: str, scattered: bool = False) -> None:
        """`scattered` says that tokens will be read a window at a time, in no order."""
        shards = [shard for shard in shard_set.shards if (shard.number == 0) == (name == "val")]
        sizes = [shard.tokens for shard in shards]
        self.name = name
        self.shards = shards
        self.real_tokens = sum(shard.tokens - shard.padding for shard in shards)
        self.tokens = Stream(lambda at: shard_set.tokens(shards[at], scattered), sizes, shard_set.dtype, scattered)
        self.mask: Stream | None = None
        if shard_set.has_masks:
            self.mask = Stream(lambda at: shard_set.mask(shards[at], scattered), sizes, np.dtype(bool), scattered)
        self._root = shard_set.root
        self._index: Stream | None = None
        if shard_set.index_dtype is not None:
            documents = [shard.documents for shard in shards]
            self._index = Stream(lambda at: shard_set.index(shards[at]), documents, shard_set.index_dtype)

    @property
    def index(self) -> Stream:
        return self.require_index("reading documents")

    def require_index(self, purpose: str) -> Stream:
        if self._index is None:
            raise LmshardError(
                f"{self._root} is a bare folder of shards, and {purpose} needs stored document boundaries. "
                "Read plain windows from it, or build the dataset with `lmshard tokenize`."
            )
        return self._index

    def entries(self, first: int, last: int) -> Array:
        """The index entries of documents [first, last), with `start` and `end` counted from the split's start."""
        found = []
        for number, low, high in self.index.spans(first, last):
            entries = self.index.file(number)[low:high].copy()
            entries["start"] += self.tokens.edges[number]
            entries["end"] += self.tokens.edges[number]
            found.append(entries)
        if len(found) == 1:
            return found[0]
        return np.concatenate([np.empty(0, self.index.dtype), *found])

    def overlapping(self, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        """For each shard under tokens [start, stop): its first token's position, and its entries that lie there."""
        for number, low, high in self.tokens.spans(start, stop):
            entries = self.index.file(number)
            first = entries["end"].searchsorted(low, "right")
            last = entries["start"].searchsorted(high)
            yield self.tokens.edges[number], entries[first:last]
