"""For a run without --dedup: how much of the corpus is copies, and how much of training is in validation too.

Both come from the content hashes in the parts' indexes, so no token is read, except with --per-turn.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from lmshard.encode.documents import HASH_END
from lmshard.format.keys import is_among
from lmshard.format.layout import Array
from lmshard.jobs.tokenize.digests import digests_of
from lmshard.jobs.tokenize.parts import Part, PartStore, Slice, in_groups
from lmshard.jobs.tokenize.validation import Division
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.task import Report
from lmshard.storage import locate

_SAMPLE = 1 << 15  # documents, about. A smaller corpus is counted exactly.
_FEW_GROUPS = 4  # are read by the driver, sooner than a cluster would start a worker


class Origin(NamedTuple):
    file: int
    row: int


class Copies(Struct):
    documents: int
    share: float
    in_validation: int  # training documents that equal one there
    first_in_validation: Origin | None


class Sampled(Struct):
    documents: int
    sampled: int  # of those, with a hash under the bound
    hashes: list[int]  # the distinct ones of those
    in_validation: int
    first_in_validation: Origin | None

    @classmethod
    def joined(cls, found: list["Sampled"]) -> "Sampled":
        return cls(
            documents=sum(some.documents for some in found),
            sampled=sum(some.sampled for some in found),
            hashes=list(set().union(*(some.hashes for some in found))),
            in_validation=sum(some.in_validation for some in found),
            first_in_validation=next((some.first_in_validation for some in found if some.first_in_validation), None),
        )


class SampleHashes(Struct, frozen=True):
    store: PartStore
    slices: list[Slice]
    bound: int
    val: list[Slice]  # to compare with
    per_turn: bool

    def run(self, report: Report) -> Sampled:
        val_hashes = np.sort(np.concatenate([[-1], *(self._entries(piece)["content_hash"] for piece in self.val)]))

        def sample(piece: Slice) -> Sampled:
            entries = self._entries(piece)
            hashes = entries["content_hash"]
            low = hashes[hashes < self.bound]
            shared = entries[is_among(hashes, val_hashes)] if self.val else entries[:0]
            first = Origin(*shared[["file", "row"]][0].item()) if len(shared) else None
            return Sampled(len(entries), len(low), np.unique(low).tolist(), len(shared), first)

        return Sampled.joined(locate(self.store.folder).at_once(sample, self.slices, most=1 if self.per_turn else 8))

    def _entries(self, piece: Slice) -> Array:
        part = Part(self.store, piece.part)
        entries = part.entries(piece)
        if self.per_turn:  # a turn has the hash of its whole conversation, so one of its own is made
            digests = digests_of(part.tokens[:], entries["start"], entries["end"])
            entries["content_hash"] = digests.view("<i8")[::2] % HASH_END
        return entries


def survey_copies(store: PartStore, division: Division, by_hash: bool, per_turn: bool, stages: Stages) -> Copies:
    """Validation that was chosen `by_hash` shares no record with training, though it may share a turn."""
    documents = sum(piece.documents for piece in [*division.train, *division.val])
    if not documents:
        return Copies(0, 0, 0, None)
    bound = min(HASH_END, HASH_END * _SAMPLE // documents)
    to_compare = [] if by_hash and not per_turn else division.val
    works = [SampleHashes(store, group, bound, to_compare, per_turn) for group in in_groups(division.train)]
    here = len(works) <= _FEW_GROUPS
    works += [SampleHashes(store, group, bound, [], per_turn) for group in in_groups(division.val)]
    weights = [sum(piece.documents for piece in work.slices) * store.columns.itemsize for work in works]
    assignments = [Assignment(work, weight, here=here) for work, weight in zip(works, weights)]
    found = Sampled.joined(list(stages.run("copies", assignments, Sampled)))
    share = estimated_share(found.documents, found.sampled, len(found.hashes), rate=bound / HASH_END)
    return Copies(documents, share, found.in_validation, found.first_in_validation)


def estimated_share(documents: int, sampled: int, distinct: int, rate: float) -> float:
    """A sample by hash takes each text with all its copies, or not at all.

    The share within the sample is exactly 0 for a corpus without copies. But it goes wrong if a few texts make up much
    of the corpus, and the sample is then far from its expected size. The distinct texts are sampled fairly even so.
    """
    expected = documents * rate
    if sampled and abs(sampled - expected) <= 4 * math.sqrt(expected):
        return 1 - distinct / sampled
    return max(0, 1 - max(1, distinct / rate) / documents)
