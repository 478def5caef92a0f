"""Choose the documents of shard 0."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from lmshard.encode.documents import KEY_END
from lmshard.format.layout import Array
from lmshard.jobs.tokenize.parts import Gathered, Part, Slice, Store, part_names, total_tokens
from lmshard.runner.stages import Stages, Step
from lmshard.runner.task import Report

_TASK_DOCUMENTS, _TASK_SLICES = 4 << 20, 256


class Splits(Struct):
    train: list[Slice]
    val: list[Slice]


class Candidates(Struct):
    """A part of the documents whose hashes are low enough to be considered."""

    piece: Slice
    counts: list[int]  # how many came from each slice


class FindCandidates(Struct, frozen=True):
    store: Store
    slices: list[Slice]
    bound: int
    name: str

    def run(self, report: Report) -> Candidates:
        found = Gathered.from_slices(self.store, [replace(piece, high=self.bound) for piece in self.slices])
        return Candidates(
            found.write_part(self.store, self.name), np.bincount(found.which, minlength=len(self.slices)).tolist()
        )


def split_head(store: Store, slices: list[Slice], target: int) -> Splits:
    """The first documents, up to the one that meets the target."""
    before = 0
    for number, piece in enumerate(slices):
        if before + piece.tokens >= target:
            entries = Part(store, piece.part).entries(piece)
            ends = entries["end"] - entries["start"][0]
            count = int(ends.searchsorted(target - before)) + 1
            tokens, cut = int(ends[count - 1]), piece.first + count
            head = replace(piece, tokens=tokens, documents=count, last=cut)
            rest = replace(piece, tokens=piece.tokens - tokens, documents=piece.documents - count, first=cut)
            return Splits([rest] * bool(rest.documents) + slices[number + 1 :], [*slices[:number], head])
        before += piece.tokens
    return Splits([], slices)


def split_sample(store: Store, slices: list[Slice], target: int, stages: Stages) -> Splits:
    """Every document whose hash is under the lowest threshold that meets the target.

    Hashes are uniform, so the threshold is known roughly in advance. Tasks copy out the documents under a generous
    bound, and the driver looks at those alone.
    """
    tokens, documents = total_tokens(slices), sum(piece.documents for piece in slices)
    share = target / tokens
    share += 0.1 * share + 8 * (share / documents) ** 0.5 + 32 / documents
    groups = list(_groups(slices))
    for attempt in itertools.count():
        bound, stage = min(KEY_END, int(KEY_END * share * 4**attempt)), f"sample-{attempt}"
        steps = [
            Step(
                FindCandidates(store, group, bound, f"{stage}-{number}"),
                total_tokens(group) // 100,
                here=len(groups) == 1,
            )
            for number, group in enumerate(groups)
        ]
        found = list(stages.run(stage, steps, Candidates))
        if bound == KEY_END or total_tokens(item.piece for item in found) >= target:
            break
        stages.workspace.free(part_names(item.piece for item in found))

    keys, lengths = [], []
    for item in found:
        index = Part(store, item.piece.part).index
        keys.append(index["key"].copy())
        lengths.append(index["end"] - index["start"])
    threshold = _threshold(np.concatenate(keys), np.concatenate(lengths), target, tokens)
    splits = Splits([], [])
    for group, item, its_keys, its_lengths in zip(groups, found, keys, lengths):
        chosen = its_keys < threshold
        origins = np.repeat(np.arange(len(group)), item.counts)[chosen]
        taken, counts = (
            np.bincount(origins, weights, len(group)).astype(np.int64).tolist()
            for weights in (its_lengths[chosen], None)
        )
        if sum(counts):
            splits.val.append(Slice(item.piece.part, sum(taken), sum(counts), high=threshold))
        splits.train += [
            replace(piece, tokens=piece.tokens - its_tokens, documents=piece.documents - count, low=threshold)
            for piece, its_tokens, count in zip(group, taken, counts)
            if count < piece.documents
        ]
    return splits


def _threshold(keys: Array, lengths: Array, target: int, tokens: int) -> int:
    distinct, copies = np.unique(keys, return_inverse=True)
    sizes = np.bincount(copies, lengths).astype(np.int64)
    totals = np.cumsum(sizes)
    last = min(int(totals.searchsorted(target)), len(distinct) - 1)
    # One huge or much repeated document must not take most of a corpus away from training.
    swamps = last > 0 and 2 * totals[last] > tokens >= 2 * target and sizes[last] > target
    return int(distinct[last]) + (not swamps)


def _groups(slices: Sequence[Slice]) -> Iterator[list[Slice]]:
    group: list[Slice] = []
    documents = 0
    for piece in slices:
        group.append(piece)
        documents += piece.documents
        if documents >= _TASK_DOCUMENTS or len(group) == _TASK_SLICES:
            yield group
            group, documents = [], 0
    if group:
        yield group
