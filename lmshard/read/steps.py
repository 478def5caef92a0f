"""One rank's share of each step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmshard.read.cursor import Position, advance, finish, rows_ahead, rows_before
from lmshard.read.fields import Picks
from lmshard.read.sequence import SampleSequence

_LOOKAHEAD_ROWS = 8192


class Shape(NamedTuple):
    """Of one rank's batch."""

    batch_size: int
    length: int


def steps_from(
    sequence: SampleSequence, position: Position, rank: int, world_size: int, shape: Shape, drop_last: bool = False
) -> Iterator[tuple[Picks, Position]]:
    """Each step's picks, and the position after it.

    Computing the order costs more than copying a batch, so steps are planned many at a time. The plan starts at one
    step and doubles, so that a caller who changes shape at every step pays for little that it does not use.
    """
    cursor, mixture, growths, epoch = position
    batch_size, length = shape
    seq_len = sequence.seq_len
    end = sequence.end(position)
    step_rows = world_size * batch_size
    my_rows = np.arange(rank * batch_size, (rank + 1) * batch_size)
    fewest_rows = step_rows if drop_last else 1
    planned_steps = 1
    while True:
        distances = np.arange(planned_steps)[:, None] * step_rows + my_rows
        positions, offsets = rows_ahead(cursor, distances, length, seq_len)
        real = np.ones(distances.shape, bool) if end is None else positions < end
        sources = np.full(distances.shape, -1)
        samples = np.full(distances.shape, -1)
        sources[real], samples[real] = sequence.at(positions[real], position)
        for step, last_row_is_real in enumerate(real[:, -1].tolist()):
            if end is not None and rows_before(end, cursor, length, seq_len) < fewest_rows:
                return
            after = advance(cursor, step_rows, length, seq_len)
            if end is not None and after.sample >= end:  # filling moves no position
                after = finish(cursor, end, length, seq_len)
            cursor = after
            picks = Picks(sources[step], samples[step], offsets[step], length, filled=not last_row_is_real)
            yield picks, Position(cursor, mixture, growths, epoch)
        planned_steps = min(2 * planned_steps, max(1, _LOOKAHEAD_ROWS // batch_size))
