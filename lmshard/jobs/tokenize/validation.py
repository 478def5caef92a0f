"""Choose the documents of shard 0."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from lmshard.encode.documents import HASH_END
from lmshard.format.layout import Array
from lmshard.jobs.tokenize.parts import (
    Gathered,
    Part,
    PartStore,
    Slice,
    count_records,
    in_groups,
    part_names,
    total_tokens,
)
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.task import Report
from lmshard.storage import locate

_SHORT_TOKENS = 1 << 29  # so few are sampled sooner than workers would start
_LEAST_GROUPS = 64  # of a longer corpus, whose parts may have to come from the disk


class Division(Struct):
    train: list[Slice]
    val: list[Slice]


class Candidates(Struct):
    """A part of the documents whose hashes are low enough to be considered."""

    piece: Slice
    counts: list[int]  # how many came from each slice


class FindCandidates(Struct, frozen=True):
    store: PartStore
    slices: list[Slice]
    bound: int
    name: str

    def run(self, report: Report) -> Candidates:
        found = Gathered.from_slices(self.store, [replace(piece, hash_high=self.bound) for piece in self.slices])
        counts = np.bincount(found.which, minlength=len(self.slices))
        return Candidates(found.write_part(self.store, self.name), counts.tolist())


def split_head(store: PartStore, slices: list[Slice], target: int) -> Division:
    """The first documents, up to the one that meets the target."""
    before = 0
    for number, piece in enumerate(slices):
        if before + piece.tokens >= target:
            head, rest = _cut_after(Part(store, piece.part), piece, target - before)
            later = slices[number + 1 :]
            return Division(train=[rest, *later] if rest.documents else later, val=[*slices[:number], head])
        before += piece.tokens
    return Division([], slices)


def _cut_after(part: Part, piece: Slice, tokens: int) -> tuple[Slice, Slice]:
    """A slice's records up to the one that reaches so many tokens, and the rest."""
    index, chosen = part.index[piece.first : piece.last], part.chosen(piece)
    ends = np.cumsum((index["end"] - index["start"]) * chosen)
    count = int(ends.searchsorted(tokens)) + 1
    while count < len(index) and count_records(index[count - 1 : count + 1]) == 1:
        count += 1  # the turns of one conversation stay together
    taken, documents, cut = int(ends[count - 1]), int(chosen[:count].sum()), piece.first + count
    head = replace(piece, tokens=taken, documents=documents, last=cut)
    return head, replace(piece, tokens=piece.tokens - taken, documents=piece.documents - documents, first=cut)


def head_with_copies(store: PartStore, slices: list[Slice], head: list[Slice]) -> Division:
    """Divide `slices` where `head` ends, which was taken from what deduplication left of them."""
    number = [piece.part for piece in slices].index(head[-1].part)
    index = Part(store, head[-1].part).index[slices[number].first : head[-1].last]
    return split_head(store, slices, total_tokens(slices[:number]) + int(index["end"][-1] - index["start"][0]))


def split_sample(store: PartStore, slices: list[Slice], target: int, stages: Stages) -> Division:
    """Every document whose hash is under the lowest threshold that meets the target.

    Hashes are uniform, so the threshold is known roughly in advance. Tasks copy out the documents under a generous
    bound, and the driver looks at those alone.
    """
    is_short = total_tokens(slices) <= _SHORT_TOKENS
    groups = list(in_groups(slices) if is_short else in_groups(slices, math.ceil(len(slices) / _LEAST_GROUPS)))
    found = _find_candidates(store, groups, target, stages)
    hashed = locate(store.folder).at_once(lambda candidates: _Hashed.read(store, candidates), found)
    every = _Hashed(*map(np.concatenate, zip(*hashed)))
    threshold, exception = _threshold(every, target, total_tokens(slices))
    division = Division([], [])
    for group, candidates, (hashes, lengths) in zip(groups, found, hashed):
        chosen = (hashes < threshold) & (hashes != exception)
        origins = np.repeat(np.arange(len(group)), candidates.counts)[chosen]
        tokens_taken = np.bincount(origins, lengths[chosen], len(group)).astype(np.int64).tolist()
        documents_taken = np.bincount(origins, minlength=len(group)).tolist()
        if chosen.any():
            taken = Slice(
                candidates.piece.part, sum(tokens_taken), sum(documents_taken), hash_high=threshold, exception=exception
            )
            division.val.append(taken)
        for piece, tokens, documents in zip(group, tokens_taken, documents_taken):
            if left := piece.documents - documents:
                rest = replace(piece, tokens=piece.tokens - tokens, documents=left)
                division.train.append(replace(rest, hash_low=threshold, exception=exception))
    return division


def _find_candidates(store: PartStore, groups: list[list[Slice]], target: int, stages: Stages) -> list[Candidates]:
    """Enough to meet the target. In the rare case that a bound is too low, one four times as high is tried."""
    tokens = sum(map(total_tokens, groups))
    documents = sum(piece.documents for group in groups for piece in group)
    share = target / tokens
    share += 0.1 * share + 8 * (share / documents) ** 0.5 + 32 / documents  # a margin for chance and uneven lengths
    for attempt in itertools.count():
        stage = f"sample-{attempt}"
        bound = min(HASH_END, int(HASH_END * share * 4**attempt))
        assignments = []
        for number, group in enumerate(groups):
            work = FindCandidates(store, group, bound, f"{stage}-{number}")
            assignments.append(Assignment(work, total_tokens(group) // 100, here=len(groups) == 1))
        found = list(stages.run(stage, assignments, Candidates))
        pieces = [candidates.piece for candidates in found]
        if bound == HASH_END or total_tokens(pieces) >= target:
            break
        stages.workspace.free(part_names(pieces))
    return found


class _Hashed(NamedTuple):
    hashes: Array
    lengths: Array

    @classmethod
    def read(cls, store: PartStore, candidates: Candidates) -> "_Hashed":
        index = Part(store, candidates.piece.part).index
        return cls(index["content_hash"].copy(), index["end"] - index["start"])


def _threshold(candidates: _Hashed, target: int, tokens: int) -> tuple[int, int | None]:
    """Validation is the hashes under the first result, except for the second."""
    distinct, copies = np.unique(candidates.hashes, return_inverse=True)
    sizes = np.bincount(copies, candidates.lengths).astype(np.int64)  # of each text with all its copies
    totals = np.cumsum(sizes)
    last = min(int(totals.searchsorted(target)), len(distinct) - 1)
    # One huge or much repeated document must not take most of a corpus away from training.
    takes_most = 2 * totals[last] > tokens >= 2 * target
    if not takes_most or sizes[last] <= target:
        return int(distinct[last]) + 1, None
    if last > 0:  # stop short of it
        return int(distinct[last]), None
    # It comes first, so pass over it, and take the same share of the other documents.
    smaller_target = max(1, target * (tokens - int(sizes[0])) // tokens)
    last = min(int(totals.searchsorted(sizes[0] + smaller_target)), len(distinct) - 1)
    return int(distinct[last]) + 1, int(distinct[0])
