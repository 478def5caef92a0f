"""How a plan cuts a source's windows into rows. Like the order, this may never change.

A source's windows are numbered as they are drawn, across epochs. It opens `width` of them at a time, or all that are
left of the epoch if those are fewer than twice as many, and serves that group in passes: pass j gives the j-th row of
each window. So two rows of a window lie `width` or more apart, and an epoch ends before the next begins.

When the length changes, or a step may draw more than `width` rows, a new `Cut` takes over. Its first group is the
windows that are still open and the next `width`. It leaves out each row that begins within what was served.
"""

from dataclasses import dataclass

import numpy as np

from lmshard.format.layout import Array

# A wider group keeps a window's rows more steps apart, and leaves more open when the length changes.
_STEPS_APART = 64
_GROUPS_AN_EPOCH = 1024


@dataclass(frozen=True, eq=False)
class Cut:
    """A source's rows from `first_row` on. A row is a window and a piece of it, each given by its number."""

    windows: int  # in an epoch
    length: int
    width: int
    first_row: int
    used: Array  # for each piece, in how many windows it was served or passed over before `first_row`. It never rises.
    skipped: int  # the tokens passed over, by this cut and those before

    @classmethod
    def first(cls, windows: int, window: int, length: int, step_rows: int) -> "Cut":
        """`window` is in tokens, and `step_rows` is the most that a step draws."""
        return cls(windows, length, _width(windows, step_rows), 0, np.zeros(window // length, np.int64), 0)

    def then(self, row: int, length: int, step_rows: int) -> "Cut":
        """The cut that serves from `row` on, which is this one if it can."""
        if length == self.length and step_rows <= self.width:
            return self
        before = self.used_before(row)
        used = before[np.arange(0, len(before) * self.length, length) // self.length]
        skipped = self.skipped + int(used.sum()) * length - int(before.sum()) * self.length
        return Cut(self.windows, length, _width(self.windows, step_rows), row, used, skipped)

    def at(self, rows: Array) -> tuple[Array, Array]:
        """The window and the piece of each row."""
        rows = rows - self.first_row
        count = len(self.used)
        if count == 1:
            return rows + self.used[0], np.zeros_like(rows)
        stop, passes = self._first_group()
        later = rows + (stop * count - passes[-1])  # as if every window before had been served whole
        starts, stops = self._groups(later // count, stop)
        pieces, within = np.divmod(later - starts * count, np.maximum(stops - starts, 1))
        windows = starts + within
        if (is_early := rows < passes[-1]).any():
            pieces[is_early] = its = passes.searchsorted(rows[is_early], "right") - 1
            windows[is_early] = self.used[its] + rows[is_early] - passes[its]
        return windows, pieces

    def rows_of(self, windows: Array, pieces: Array) -> Array:
        """The inverse of `at`, and -1 for a piece that was used before this cut."""
        stop, passes = self._first_group()
        starts, stops = self._groups(windows, stop)
        early = passes[pieces] + windows - self.used[pieces]
        later = passes[-1] + (starts - stop) * len(self.used) + pieces * (stops - starts) + windows - starts
        return np.where(windows < self.used[pieces], -1, self.first_row + np.where(windows < stop, early, later))

    def used_before(self, row: int) -> Array:
        """As `used`, at a later row."""
        (window,), (piece,) = self.at(np.array([row]))
        stop, _ = self._first_group()
        start = self.used
        if window >= stop:
            start, (stop,) = self._groups(np.array([window]), stop)
        used = np.where(np.arange(len(self.used)) < piece, stop, start)
        used[piece] = window
        return used

    def _first_group(self) -> tuple[int, Array]:
        """The window at which it stops, and the row at which each of its passes begins, and the last ends."""
        stop = fresh = int(self.used[0])
        if fresh % self.windows or fresh == self.used[-1]:  # else the open windows are the last of their epoch
            left = self.windows - fresh % self.windows
            stop += self.width if left >= 2 * self.width else left
        return stop, np.concatenate([[0], np.cumsum(stop - self.used)])

    def _groups(self, windows: Array, first: int) -> tuple[Array, Array]:
        """Where each window's group starts and stops, for groups that begin at the window `first`."""
        epoch_start = windows - windows % self.windows
        start, end = np.maximum(epoch_start, first), epoch_start + self.windows
        last = np.maximum((end - start) // self.width, 1) - 1
        group = np.minimum((windows - start) // self.width, last)
        starts = start + group * self.width
        return starts, np.where(group == last, end, starts + self.width)


def _width(windows: int, step_rows: int) -> int:
    """How many windows are open at once: a step's rows, or up to 64 times that if within a 1024th of the windows."""
    return max(step_rows, min(_STEPS_APART * step_rows, windows // _GROUPS_AN_EPOCH))
