"""The epochs of a run on a single source, as `set_epoch` moves through them."""

import dataclasses

from lmshard.read.cursor import Cursor, Position
from lmshard.read.growth import Growth
from lmshard.read.mixture import Mixture
from lmshard.read.sequence import SampleSequence


def lies_in_epoch(sequence: SampleSequence, position: Position, epoch: int) -> bool:
    """The end of an epoch lies in it too, if `set_epoch` has not named the next."""
    if epoch < position.growths[sequence.place_of(0)].epoch:
        return False
    start, stop = sequence.epoch_start(epoch, position), sequence.epoch_start(epoch + 1, position)
    sample = position.cursor.sample
    return start <= sample < stop or (sample == stop and position.epoch == epoch)


def left_of_grown_epoch(sequence: SampleSequence, position: Position, epoch: int) -> int:
    """The samples of an epoch that an append made longer, which going on to `epoch` would pass over."""
    growth = position.growths[sequence.place_of(0)]
    if not growth.appends or epoch <= growth.epoch:
        return 0
    return max(0, sequence.epoch_start(growth.epoch + 1, position) - position.cursor.sample)


def at_epoch(sequence: SampleSequence, position: Position, epoch: int) -> Position:
    """The start of an epoch. Sources that have left stay where they stood."""
    place = sequence.place_of(0)
    if epoch < position.growths[place].epoch:  # whose order is forgotten
        position = position.with_growth(place, Growth())
    start = sequence.epoch_start(epoch, position)
    mixture = Mixture.fresh(sequence.weights)
    if len(sequence.places) > 1:
        counts = list(position.mixture.counts)
        counts[place] = position.growths[place].start_of(epoch, sequence.size)
        mixture = dataclasses.replace(mixture, start=start, counts=tuple(counts))
    return Position(Cursor(start), mixture, position.growths, epoch)
