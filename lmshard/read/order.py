"""The order of samples, as pure functions.

Saved loader states stand for this order, so no result here may ever change: tests/read/test_order.py pins them.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from lmshard.format.layout import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
_SORT_UP_TO = 1024  # a Feistel network on fewer items than this is measurably biased
_BLOCK_TOKENS = 1 << 18
_MIN_BLOCKS = 64


def derive_key(*parts: int | str) -> int:
    """Hash the parts together. Adding them would let neighbouring seeds share orders."""
    return int.from_bytes(hashlib.blake2b(":".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def scramble(numbers: Array, key: int) -> Array:
    """Output `numbers[i]` of the splitmix64 generator seeded with `key`."""
    x: Array = numbers.astype(np.uint64) * _GOLDEN + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31)))


def permute(positions: Array, size: int, key: int, inverse: bool = False) -> Array:
    """Where a keyed permutation of range(size) sends `positions`, in time that does not grow with `size`."""
    if size <= _SORT_UP_TO:
        order = np.argsort(scramble(np.arange(size), key), kind="stable")
        return (np.argsort(order) if inverse else order)[positions]
    side = np.uint64(math.isqrt(size - 1) + 1)
    keys = scramble(np.arange(_ROUNDS), key).tolist()

    def feistel(values: Array) -> Array:
        left, right = np.divmod(values, side)
        if inverse:
            for round_key in reversed(keys):
                left, right = (right + side - (scramble(left, round_key) >> np.uint64(1)) % side) % side, left
        else:
            for round_key in keys:
                left, right = right, (left + (scramble(right, round_key) >> np.uint64(1))) % side
        return left * side + right

    values = feistel(positions.astype(np.uint64))
    while (outside := values >= size).any():  # the square is a little larger than `size`: walk back into range
        values[outside] = feistel(values[outside])
    return values.astype(np.int64)


def permute_blocks(positions: Array, size: int, key: int, seq_len: int) -> Array:
    """Permute runs of neighbouring samples. A keyed rotation moves the runs' edges, and the short last run."""
    block = max(1, min(_BLOCK_TOKENS // seq_len, size // _MIN_BLOCKS))
    blocks, within = np.divmod(positions, block)
    whole = blocks < size // block
    blocks[whole] = permute(blocks[whole], size // block, key)
    samples: Array = (blocks * block + within + derive_key(key, "rotation") % size) % size
    return samples


def shuffled(positions: Array, size: int, shuffle: bool | str, key: int, seq_len: int) -> Array:
    """Where one epoch's order sends `positions`."""
    if shuffle == "blocks":
        return permute_blocks(positions, size, key, seq_len)
    return permute(positions, size, key) if shuffle else positions


def samples_at(draws: Array, size: int, shuffle: bool | str, seed: int, source: int, seq_len: int) -> Array:
    """The sample that a source of `size` samples gives on each of its `draws`, counted across epochs."""
    epochs, samples = np.divmod(draws, size)
    if shuffle:
        for epoch in set(epochs[np.diff(epochs, prepend=-1) != 0].tolist()):  # faster than np.unique
            mine = epochs == epoch
            samples[mine] = shuffled(samples[mine], size, shuffle, derive_key(seed, epoch, source), seq_len)
    return np.asarray(samples)


def draws_of(samples: Array, size: int, seed: int, source: int, epoch: int) -> Array:
    """The inverse of `samples_at` with `shuffle=True`, within one epoch."""
    return permute(samples, size, derive_key(seed, epoch, source), inverse=True) + epoch * size


class Append(NamedTuple):
    size: int  # the source's samples before it
    at: int  # how many of them the epoch had served


class Growth(NamedTuple):
    """The epoch in which a source last grew. Earlier ones are forgotten, so that a loader's state stays small.

    When a source grows, the samples that its epoch has still to serve are listed in their order, the new samples are
    put after them, and that list is shuffled again. Later epochs are plain ones, of the new size.
    """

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
        indices = turns.copy()
        for number, append in reversed(list(enumerate(self.appends))):
            moved = (indices >= append.at) & (indices < size)
            its_key = derive_key(key, "append", number)
            indices[moved] = append.at + shuffled(
                indices[moved] - append.at, size - append.at, shuffle, its_key, seq_len
            )
            size = append.size
        is_old = indices < size
        indices[is_old] = shuffled(indices[is_old], size, shuffle, key, seq_len)
        return np.asarray(indices)
