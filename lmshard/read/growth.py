"""The order of a source that is appended to in mid-epoch. Like the order itself, this may never change.

When a source grows, the samples that its epoch has still to serve are listed in their order, the new samples are put
after them, and that list is shuffled again. Later epochs are plain ones, of the new size.
"""

from typing import NamedTuple

import numpy as np

from lmshard.format.layout import Array
from lmshard.read.order import derive_key, samples_at, shuffled


class Append(NamedTuple):
    size: int  # the source's samples before it
    at: int  # how many of them the epoch had served


class Growth(NamedTuple):
    """The epoch in which a source last grew. Earlier ones are forgotten, so that a loader's state stays small."""

    epoch: int = 0
    first_draw: int = 0  # of that epoch
    appends: tuple[Append, ...] = ()  # within it, oldest first

    def start_of(self, epoch: int, size: int) -> int:
        """The first draw of this epoch or a later one, for a source that now has `size` samples."""
        return self.first_draw + (epoch - self.epoch) * size

    def epochs_after(self, draws: int, size: int) -> float:
        return self.epoch + (draws - self.first_draw) / size

    def appended(self, draws: int, size: int, begun_epoch: int | None) -> "Growth":
        """After an append to a source of `size` samples that has made so many `draws`.

        An epoch that has just ended goes on with the new samples, unless `begun_epoch` names the next.
        """
        whole_epochs, at = divmod(draws - self.first_draw, size)
        epoch = self.epoch + whole_epochs
        if at == 0 and (whole_epochs == 0 or epoch == begun_epoch):
            return Growth(epoch, draws)
        if at == 0:
            epoch, at = epoch - 1, size
        earlier = self.appends if epoch == self.epoch else ()
        return Growth(epoch, draws - at, (*earlier, Append(size, at)))

    def samples_at(self, draws: Array, size: int, shuffle: bool | str, seed: int, source: int, seq_len: int) -> Array:
        """As `order.samples_at`, for draws from `first_draw` on."""
        since = draws - self.first_draw
        samples = samples_at(since + self.epoch * size, size, shuffle, seed, source, seq_len)
        if self.appends and (in_grown_epoch := since < size).any():
            key = derive_key(seed, self.epoch, source)
            samples[in_grown_epoch] = self._grown_order(since[in_grown_epoch], size, shuffle, key, seq_len)
        return samples

    def _grown_order(self, turns: Array, size: int, shuffle: bool | str, key: int, seq_len: int) -> Array:
        """Undo each append's shuffle, the latest first. What lands past the size before it is a new sample."""
        places = turns.copy()
        for number, append in reversed(list(enumerate(self.appends))):
            moved = (places >= append.at) & (places < size)
            its_key = derive_key(key, "append", number)
            places[moved] = append.at + shuffled(places[moved] - append.at, size - append.at, shuffle, its_key, seq_len)
            size = append.size
        is_old = places < size
        places[is_old] = shuffled(places[is_old], size, shuffle, key, seq_len)
        return np.asarray(places)
