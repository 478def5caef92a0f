"""Which source each position of the global sequence draws from. Like the order, this may never change.

The sources are the leaves of a balanced tree. Each node deals its draws left or right by Bresenham's rule, so a
source's count stays within one sample for each level of the tree, and any position is found without replaying the
ones before it. A node's phase carries over a change of weights; otherwise weights set at every step would starve a
rare source.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lmshard.format.layout import Array

PHASE_END = 1 << 32  # phases and rates are fractions of this
_HALF = PHASE_END // 2


def are_weights(values: Sequence[float]) -> bool:
    """Finite, none negative, and not all 0."""
    return all(value >= 0 for value in values) and 0 < sum(values) < math.inf


@dataclass(frozen=True)
class Mixture:
    weights: tuple[float, ...]
    start: int  # the position from which these weights hold
    counts: tuple[int, ...]  # each source's draws before `start`
    phases: tuple[int, ...]  # at `start`; entry i belongs to the node between sources i and i + 1
    before: tuple[int, int] = (0, 0)  # the source and draw at `start - 1`, a window that may be partly served

    @classmethod
    def fresh(cls, weights: Sequence[float]) -> "Mixture":
        return cls(tuple(weights), 0, (0,) * len(weights), (_HALF,) * (len(weights) - 1))

    def draws(self, positions: Array) -> tuple[Array, Array]:
        """For ascending positions, the source, and how many draws that source has made before."""
        sources = np.full(len(positions), self.before[0], np.int64)
        draws = np.full(len(positions), self.before[1], np.int64)

        def deal(low: int, high: int, where: Array, turns: Array) -> None:
            if high - low == 1:
                sources[where], draws[where] = low, turns + self.counts[low]
            elif len(where):
                middle, rate = self._node(low, high)
                first = int(turns[0])  # Python integers for the part that would overflow
                base, phase = divmod(first * rate + self.phases[middle - 1], PHASE_END)
                lefts, phases = np.divmod((turns - first) * rate + phase, PHASE_END)
                lefts += base
                left = phases + rate >= PHASE_END
                deal(low, middle, where[left], lefts[left])
                deal(middle, high, where[~left], (turns - lefts)[~left])

        current = np.flatnonzero(positions >= self.start)
        deal(0, len(self.weights), current, positions[current] - self.start)
        return sources, draws

    def positions_of(self, source: int, draws: Array) -> Array:
        """The inverse of `draws`, for those that a source makes from `start` on."""

        def turns_in(low: int, high: int) -> Any:
            if high - low == 1:
                return (draws - self.counts[source]).astype(object)  # Python integers, which do not overflow
            middle, rate = self._node(low, high)
            if source < middle:
                return ((turns_in(low, middle) + 1) * PHASE_END - self.phases[middle - 1] - 1) // rate
            return (turns_in(middle, high) * PHASE_END + self.phases[middle - 1]) // (PHASE_END - rate)

        return np.array(turns_in(0, len(self.weights)) + self.start, np.int64)

    def most_draws(self, positions: int) -> list[int]:
        """A bound on each source's draws in so many consecutive positions: its share, rounded up at each node."""

        def most(low: int, high: int, turns: int) -> list[int]:
            if high - low == 1:
                return [turns]
            middle, rate = self._node(low, high)
            most_left, most_right = -(-turns * rate // PHASE_END), turns - turns * rate // PHASE_END
            return most(low, middle, most_left) + most(middle, high, most_right)

        return most(0, len(self.weights), positions)

    def rates(self) -> list[int]:
        """Of the nodes. They are all that the weights decide."""

        def within(low: int, high: int) -> list[int]:
            middle, rate = self._node(low, high)
            return [*within(low, middle), rate, *within(middle, high)] if high - low > 1 else []

        return within(0, len(self.weights))

    def source_at(self, position: int) -> int:
        return int(self.draws(np.array([position]))[0][0])

    def counts_at(self, position: int) -> tuple[int, ...]:
        """Each source's draws before `position`, which is taken to be no earlier than the window before `start`."""
        if position >= self.start:
            return self._advanced(position)[0]
        return tuple(count - (source == self.before[0]) for source, count in enumerate(self.counts))

    def joined(self, sources: int, position: int) -> "Mixture":
        """The mixture that takes over at `position`, with so many more sources, of weight 0."""
        now = self.reweighted(self.weights, position)
        weights = now.weights + (0.0,) * sources
        return Mixture(weights, position, now.counts + (0,) * sources, now.phases + (_HALF,) * sources, now.before)

    def reweighted(self, weights: Sequence[float], position: int) -> "Mixture":
        """The mixture that takes over at `position`, with every source going on where it stood."""
        source, draw = self.draws(np.array([position - 1]))
        return Mixture(tuple(weights), position, *self._advanced(position), (int(source[0]), int(draw[0])))

    def _advanced(self, position: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The counts and the phases at `position`."""
        counts, phases = list(self.counts), list(self.phases)

        def advance(low: int, high: int, turns: int) -> None:
            if high - low == 1:
                counts[low] += turns
                return
            middle, rate = self._node(low, high)
            lefts, phases[middle - 1] = divmod(turns * rate + phases[middle - 1], PHASE_END)
            advance(low, middle, lefts)
            advance(middle, high, turns - lefts)

        advance(0, len(self.weights), position - self.start)
        return tuple(counts), tuple(phases)

    def _node(self, low: int, high: int) -> tuple[int, int]:
        """Where a node divides its sources, and the share of its draws that go left."""
        middle, total = (low + high) // 2, math.fsum(self.weights[low:high])
        return middle, round(math.fsum(self.weights[low:middle]) / total * PHASE_END) if total else 0
