"""One rank's share of each step."""

from collections.abc import Iterator

import numpy as np

from lmshard.read.fields import Picks
from lmshard.read.sequence import Cursor, SampleSequence, advance, locate
from lmshard.read.state import Position

_LOOKAHEAD_ROWS = 8192


def steps_from(
    sequence: SampleSequence, position: Position, rank: int, world_size: int, batch_size: int, length: int
) -> Iterator[tuple[Picks, Position]]:
    """Each step's picks, and the position after it.

    Computing the order costs more than copying a batch, so steps are planned many at a time. The plan starts at one
    step and doubles, so that a caller who changes shape at every step pays for little that it does not use.
    """
    cursor, mixture, epoch = position
    end, seq_len, stride = sequence.end(epoch), sequence.seq_len, world_size * batch_size
    steps = 1
    while True:
        pieces = np.arange(steps)[:, None] * stride + np.arange(rank * batch_size, (rank + 1) * batch_size)
        positions, offsets = locate(cursor, pieces, length, seq_len)
        real = np.ones(pieces.shape, bool) if end is None else positions < end
        sources, samples = np.full(pieces.shape, -1), np.full(pieces.shape, -1)
        sources[real], samples[real] = sequence.at(positions[real], mixture)
        for step, whole in enumerate(real[:, -1].tolist()):
            if end is not None and cursor.sample + (seq_len - cursor.offset < length) >= end:
                return
            after = advance(cursor, stride, length, seq_len)
            if end is not None and after.sample >= end:  # filling moves no position
                rest = (seq_len - cursor.offset) % length + (end - cursor.sample - 1) * (seq_len % length)
                after = Cursor(end, 0, cursor.skipped + rest)
            cursor = after
            yield (
                Picks(sources[step], samples[step], offsets[step], length, not whole),
                Position(cursor, mixture, epoch),
            )
        steps = min(2 * steps, max(1, _LOOKAHEAD_ROWS // batch_size))
