"""The shards that an export copies, without the documents that it leaves out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmshard.format.layout import Array
from lmshard.jobs.copying import copy_ranges
from lmshard.read.exclusion import Excluded
from lmshard.read.split import Split


class KeptShard(NamedTuple):
    """What is kept of the shard at one place in a split. It holds no array, so a list of them is small."""

    split: Split
    at: int
    excluded: Excluded | None  # None if the whole shard is kept
    tokens: int  # without padding

    @property
    def number(self) -> int:
        return self.split.shards[self.at].number

    def entries(self) -> Array:
        """Of the index. Their `start` and `end` are places in the whole shard."""
        index = self.split.index.file(self.at)
        return index if self.excluded is None else index[~self.excluded.holds(index)]

    def lengths(self) -> Array:
        entries = self.entries()
        return np.asarray(entries["end"] - entries["start"])

    def chunks(self) -> Iterator[Array]:
        """The tokens of an unpacked shard."""
        tokens = self.split.tokens.unread(self.at)
        if self.excluded is None:  # a bare folder has no index
            starts, ends = np.array([0]), np.array([len(tokens)])
        else:
            entries = self.entries()
            starts, ends = entries["start"], entries["end"]
        return copy_ranges([tokens], np.zeros_like(starts), starts, ends)


class KeptSplit(NamedTuple):
    shards: list[KeptShard]  # those with anything left
    excluded_documents: int
    excluded_tokens: int


def kept_of(split: Split, excluded: Excluded | None) -> KeptSplit:
    shards = []
    documents = tokens = 0
    for at, shard in enumerate(split.shards):
        its_tokens = 0
        if excluded:
            index = split.index.file(at)
            gone = index[excluded.holds(index)]
            its_tokens = int((gone["end"] - gone["start"]).sum())
            is_packed = "offset" in (gone.dtype.names or ())
            documents += int(np.count_nonzero(gone["offset"] == 0)) if is_packed else len(gone)
            tokens += its_tokens
        if left := shard.tokens - shard.padding - its_tokens:
            shards.append(KeptShard(split, at, excluded if its_tokens else None, left))
    return KeptSplit(shards, documents, tokens)
