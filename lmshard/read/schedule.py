"""Which rows each step of a plan holds, and at which steps a token is served. Pure, and it may never change.

A run's rows are numbered by their *position*, step after step. mixture.py gives each position a source, cutting.py
gives each of a source's rows a window of its draws and a piece of that, and order.py shuffles each epoch's windows.

A source takes the next slot in the first stage that gives it weight. The slot keys its shuffle, and only the sources
that have one are in a stage's mixture. So nothing in a later stage can change an earlier step.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from lmshard.format.layout import Array
from lmshard.read.cutting import Cut
from lmshard.read.mixture import Mixture
from lmshard.read.order import draws_of, samples_at


@dataclass(frozen=True)
class Stage:
    name: str
    start: int  # its first step
    steps: int
    seq_len: int
    global_batch_size: int
    weights: dict[str, float]  # by the source's name, as they were given
    weights_by: str

    @property
    def stop(self) -> int:
        return self.start + self.steps

    @property
    def tokens(self) -> int:
        return self.steps * self.global_batch_size * self.seq_len


class Source(NamedTuple):
    """All that the order needs to know of one."""

    name: str
    origin: str  # its fingerprint before any append. Sources that begin in one stage take their slots in this order.
    windows: int  # in an epoch
    window: int  # tokens in each: the plan's max_seq_len, or a packed dataset's own length
    trained_share: float


class Used(NamedTuple):
    """Of one source."""

    rows: int = 0
    tokens: int = 0
    skipped: int = 0  # tokens


class Schedule:
    """Sources are numbered as they were given, unless a name says `slot`."""

    def __init__(self, stages: Sequence[Stage], sources: Sequence[Source], seed: int) -> None:
        self.stages, self.sources, self.seed = stages, sources, seed
        self.edges = list(accumulate((stage.steps * stage.global_batch_size for stage in stages), initial=0))
        self._starts = [stage.start for stage in stages]
        self.slots: list[int] = []  # the source in each
        self.mixtures: list[Mixture] = []  # of each stage, by slot
        self._cuts: list[list[Cut]] = [[] for _ in sources]
        for stage, start, stop in zip(stages, self.edges, self.edges[1:]):
            self.mixtures.append(self._mixture_of(stage, start))
            self._cut_for(stage, self.mixtures[-1], stop)

    def _mixture_of(self, stage: Stage, start: int) -> Mixture:
        weights = [stage.weights.get(source.name, 0.0) for source in self.sources]
        if stage.weights_by == "trained_tokens":
            weights = [weight and weight / source.trained_share for weight, source in zip(weights, self.sources)]
        joining = {number for number, weight in enumerate(weights) if weight}.difference(self.slots)
        self.slots += sorted(joining, key=lambda number: (self.sources[number].origin, self.sources[number].name))
        by_slot = [weights[number] for number in self.slots]
        if not self.mixtures:
            return Mixture.fresh(by_slot)
        return self.mixtures[-1].joined(len(joining), start).reweighted(by_slot, start)

    def _cut_for(self, stage: Stage, mixture: Mixture, stop: int) -> None:
        step_rows = mixture.most_draws(stage.global_batch_size)
        for number, first, last, most in zip(self.slots, mixture.counts, mixture.counts_at(stop), step_rows):
            cuts, source = self._cuts[number], self.sources[number]
            if first == last:
                continue
            if not cuts:
                cuts.append(Cut.first(source.windows, source.window, stage.seq_len, most))
            elif (cut := cuts[-1].then(first, stage.seq_len, most)) is not cuts[-1]:
                cuts.append(cut)

    @property
    def order(self) -> list[object]:
        """All that decides the rows of each step, as JSON. Names do not."""
        sources = [(self.sources[number].origin, self.sources[number].window) for number in self.slots]
        shapes = [(stage.steps, stage.seq_len, stage.global_batch_size) for stage in self.stages]
        return [self.seed, sources, shapes, [mixture.weights for mixture in self.mixtures]]

    # The end of the run counts as being in its last stage.

    def stage_of_step(self, step: int) -> int:
        return bisect_right(self._starts, step) - 1

    def position_of(self, step: int) -> int:
        number = self.stage_of_step(step)
        return self.edges[number] + (step - self._starts[number]) * self.stages[number].global_batch_size

    def step_at(self, position: int) -> int:
        number = min(bisect_right(self.edges, position), len(self.stages)) - 1
        return self._starts[number] + (position - self.edges[number]) // self.stages[number].global_batch_size

    def at(self, stage: int, positions: Array) -> tuple[Array, Array, Array]:
        """For ascending positions within a stage: the source, its sample, and where in that the row begins."""
        slots, rows = self.mixtures[stage].draws(positions)
        samples, offsets = np.empty_like(rows), np.empty_like(rows)
        for slot in np.unique(slots).tolist():
            mine = np.flatnonzero(slots == slot)
            source, cut = self.sources[self.slots[slot]], self._cut_at(self.slots[slot], int(rows[mine[0]]))
            draws, pieces = cut.at(rows[mine])
            samples[mine] = samples_at(draws, source.windows, True, self.seed, slot, source.window)
            offsets[mine] = pieces * cut.length
        return np.array(self.slots)[slots], samples, offsets

    def _cut_at(self, source: int, row: int) -> Cut:
        cuts = self._cuts[source]
        return cuts[bisect_right(cuts, row, key=lambda cut: cut.first_row) - 1]

    def _rows_before(self, step: int) -> dict[int, int]:
        return dict(zip(self.slots, self.mixtures[self.stage_of_step(step)].counts_at(self.position_of(step))))

    def used_before(self, step: int) -> list[Used]:
        used = [Used()] * len(self.sources)
        for source, rows in self._rows_before(step).items():
            if rows:
                cut = self._cut_at(source, rows - 1)
                tokens = int(cut.used.sum()) * cut.length - cut.skipped + (rows - cut.first_row) * cut.length
                used[source] = Used(rows, tokens, cut.skipped)
        return used

    def steps_serving(self, source: int, starts: Array, stops: Array, before: int) -> tuple[Array, Array]:
        """The rows of the steps `before` one that hold any of the source's tokens [starts[i], stops[i]), as inputs.

        For each it gives i, and the step.
        """
        rows = self._rows_before(before).get(source, 0)
        if not rows:
            return np.empty(0, np.int64), np.empty(0, np.int64)
        _, _, windows, window, _ = self.sources[source]
        slot = self.slots.index(source)
        spans, samples = _ranges(starts // window, np.minimum(-(-stops // window), windows))
        lows = np.maximum(starts[spans] - samples * window, 0)
        highs = np.minimum(stops[spans] - samples * window, window)

        cuts = self._cuts[source][: bisect_left(self._cuts[source], rows, key=lambda cut: cut.first_row)]
        found_spans, found_rows = [], []
        for cut, end in zip(cuts, [*(cut.first_row for cut in cuts[1:]), rows]):
            which, pieces = _ranges(lows // cut.length, -(-highs // cut.length))
            for epoch in range(int(cut.used[-1]) // windows, -(-int(cut.used_before(end)[0]) // windows)):
                its_rows = cut.rows_of(draws_of(samples, windows, self.seed, slot, epoch)[which], pieces)
                is_served = (its_rows >= 0) & (its_rows < end)
                found_spans.append(spans[which[is_served]])
                found_rows.append(its_rows[is_served])
        return np.concatenate(found_spans), self._steps_of(slot, np.concatenate(found_rows))

    def _steps_of(self, slot: int, rows: Array) -> Array:
        firsts = [mixture.counts[slot] if slot < len(mixture.counts) else 0 for mixture in self.mixtures]
        stages = np.searchsorted(firsts, rows, "right") - 1
        steps = np.empty_like(rows)
        for number in np.unique(stages).tolist():
            mine, stage = stages == number, self.stages[number]
            positions = self.mixtures[number].positions_of(slot, rows[mine])
            steps[mine] = stage.start + (positions - self.edges[number]) // stage.global_batch_size
        return steps


def _ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Every number of each range, after that range's index."""
    counts = np.maximum(stops - starts, 0)
    which = np.repeat(np.arange(len(counts)), counts)
    return which, np.arange(len(which)) + (starts - np.cumsum(counts) + counts)[which]
