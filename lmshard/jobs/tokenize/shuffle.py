"""The corpus-wide shuffle: a sort by a seeded hash of each document's position.

The order is that of the keys, however the work is divided. The first pass sorts stretches of the corpus into runs.
Each later pass takes groups of runs that are wider by a factor of at most `fan_in`, and deals each group out by key
range, so that a task reads one contiguous piece of each of a few files. The last pass's runs are the corpus in order.
"""

import math

import numpy as np
from msgspec import Struct

from lmshard.encode.documents import KEY_END
from lmshard.format.layout import Array
from lmshard.jobs.tokenize.parts import Gathered, Part, Slice, Store, part_names, total_tokens
from lmshard.options.jobs import Sizes
from lmshard.read.order import derive_key, scramble
from lmshard.runner.stages import Stages, Step
from lmshard.runner.task import Report

_PAGE_TOKENS = 1024


class SortStretch(Struct, frozen=True):
    """Key some slices' documents by position, and sort one share of the key range."""

    store: Store
    slices: list[Slice]
    first_document: int
    seed: int
    share: int
    shares: int
    name: str

    def run(self, report: Report) -> Slice:
        found = Gathered.from_slices(self.store, self.slices)
        positions = np.arange(self.first_document, self.first_document + len(found.entries))
        keys = found.entries["key"] = (scramble(positions, derive_key(self.seed, "shuffle")) >> np.uint64(2)).astype(
            np.int64
        )
        low, high = _key_range(self.share, self.shares)
        for part in found.parts:
            _read_ahead(part.tokens)
        return _write_sorted(found.take((keys >= low) & (keys < high)), self.store, self.name, report)


class MergeRuns(Struct, frozen=True):
    """One share of the key range, from the runs of the pass before."""

    store: Store
    stage_before: str
    runs: tuple[int, int, int]  # a range
    share: int
    shares: int
    name: str

    def run(self, report: Report) -> Slice:
        parts = [Part(self.store, f"{self.stage_before}-{number}") for number in range(*self.runs)]
        bounds = _key_range(self.share, self.shares)
        entries = [part.index[slice(*part.index["key"].searchsorted(bounds))] for part in parts]
        for part, some in zip(parts, entries):
            if len(some):
                _read_ahead(part.tokens[some["start"][0] : some["end"][-1]])
        return _write_sorted(Gathered.of(self.store, parts, entries), self.store, self.name, report)


def _key_range(share: int, shares: int) -> tuple[int, int]:
    return KEY_END * share // shares, KEY_END * (share + 1) // shares


def _read_ahead(tokens: Array) -> None:
    """Touch each page in order, so that the disk sees one long read and not a seek for each document."""
    tokens[::_PAGE_TOKENS].sum()


def _write_sorted(found: Gathered, store: Store, name: str, report: Report) -> Slice:
    run = found.take(np.argsort(found.entries["key"], kind="stable")).write_part(store, name)
    report(0, run.tokens)
    return run


def fan_ins(runs: int, most: int) -> list[int]:
    """One factor for each merging pass: the fewest, and as even as can be, whose product is at least `runs`."""
    factors: list[int] = []
    for left in range(math.ceil(math.log(runs, most) - 1e-9), 0, -1):
        factors.append(math.ceil((runs / math.prod(factors)) ** (1 / left) - 1e-9))
    return factors


def _runs(tokens: int, documents: int, sizes: Sizes) -> int:
    return max(-(-tokens // sizes.run_tokens), -(-documents // (2 * sizes.part_documents)))


def passes(tokens: int, documents: int, sizes: Sizes) -> int:
    """How often a shuffle copies the corpus."""
    runs = _runs(tokens, documents, sizes)
    return 1 if runs <= sizes.direct_runs else 1 + len(fan_ins(runs, sizes.fan_in))


def shuffle(store: Store, slices: list[Slice], seed: int, sizes: Sizes, keep: set[str], stages: Stages) -> list[Slice]:
    """The same documents in their shuffled order. Each pass frees the one before, except for the parts in `keep`."""
    tokens, documents = total_tokens(slices), sum(piece.documents for piece in slices)
    width = np.dtype(store.dtype).itemsize
    count = _runs(tokens, documents, sizes)
    if count <= sizes.direct_runs:  # small enough for every task to look at all of it
        factors, count = [], max(count, min(2, len(slices)))
        first = [SortStretch(store, slices, 0, seed, share, count, f"shuffle-0-{share}") for share in range(count)]
    else:
        factors = fan_ins(count, sizes.fan_in)
        count, first, before = math.prod(factors), [], 0
        stretches: list[list[Slice]] = [[] for _ in range(count)]
        for piece in slices:
            stretches[before * count // tokens].append(piece)
            before += piece.tokens
        before = 0
        for number, stretch in enumerate(stretches):
            first.append(SortStretch(store, stretch, before, seed, 0, 1, f"shuffle-0-{number}"))
            before += sum(piece.documents for piece in stretch)

    def run_pass(number: int, works: list[SortStretch] | list[MergeRuns], inputs: list[Slice]) -> list[Slice]:
        steps = [Step(work, tokens * width // count) for work in works]
        runs = list(stages.run(f"shuffle-{number}", steps, Slice))
        stages.workspace.free(part_names(inputs) - keep)
        return runs

    runs, narrow = run_pass(0, first, slices), 1
    for number, factor in enumerate(factors, 1):
        wide, merges = narrow * factor, []
        for run in range(count):
            group, share = divmod(run, wide)
            sources = (group * wide + share // factor, (group + 1) * wide, narrow)
            merges.append(MergeRuns(store, f"shuffle-{number - 1}", sources, share, wide, f"shuffle-{number}-{run}"))
        runs, narrow = run_pass(number, merges, runs), wide
    return [run for run in runs if run.documents]
