"""A set of runs of tokens of one length, and where they occur in other tokens. Hashes only propose; tokens decide."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lmshard.format.layout import Array
from lmshard.jobs.find.documents import differs_from_previous
from lmshard.options.finding import LONGEST_NGRAM

BLOCK = 1 << 15  # places that are hashed at once, so that their arrays stay in the CPU's cache
_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64
_FILTER_SLOTS_A_GRAM = 16
_FEWEST_FILTER_BITS = 16


def _powers(base: int) -> Array:
    """From the first on, modulo 2**64."""
    return np.cumprod(np.full(BLOCK + LONGEST_NGRAM, base, np.uint64))


_POWERS = _powers(_BASE)
_INVERSE_POWERS = _powers(pow(_BASE, -1, 1 << 64)) * np.uint64(_BASE)  # from the zeroth on


class BlockHashes:
    """Polynomial hashes of any run in one block of tokens, each from the difference of two running sums."""

    def __init__(self, tokens: Array) -> None:
        self.tokens = tokens
        self._sums = np.zeros(len(tokens) + 1, np.uint64)
        np.multiply(tokens, _POWERS[: len(tokens)], out=self._sums[1:])
        np.cumsum(self._sums, out=self._sums)

    def of_all(self, length: int) -> Array:
        """Of the run at each place where one fits, up to BLOCK places."""
        count = max(0, min(BLOCK, len(self.tokens) - length + 1))
        hashes: Array = self._sums[length : length + count] - self._sums[:count]
        hashes *= _INVERSE_POWERS[:count]
        return hashes

    def at(self, places: Array, length: int) -> Array:
        differences = self._sums.take(places + length) - self._sums.take(places)
        return np.asarray(differences * _INVERSE_POWERS.take(places))


def hashes_at(tokens: Array, places: Array, length: int) -> Array:
    """Of the runs at these places of an array of any size."""
    blocks = (tokens[start : start + BLOCK + length] for start in range(0, len(tokens), BLOCK))
    return np.concatenate([np.zeros(0, np.uint64), *(BlockHashes(block).of_all(length) for block in blocks)])[places]


def _top_bits(hashes: Array, bits: int) -> Array:
    return (hashes >> np.uint64(64 - bits)).view(np.int64)


class HashFilter:
    """Lets every given hash through, and at most one in 16 of the others."""

    def __init__(self, hashes: Array) -> None:
        self._bits = max(_FEWEST_FILTER_BITS, (len(hashes) * _FILTER_SLOTS_A_GRAM).bit_length())
        self._is_taken = np.zeros(1 << self._bits, bool)
        self._is_taken[_top_bits(hashes, self._bits)] = True

    def passes(self, hashes: Array) -> Array:
        return self._is_taken.take(_top_bits(hashes, self._bits), mode="clip")  # which is faster than the check


class Grams(NamedTuple):
    """Distinct runs, sorted by hash. A run's number is its place here."""

    hashes: Array
    places: Array  # where each begins in the tokens that it was taken from


def distinct_grams(tokens: Array, places: Array, length: int) -> tuple[Grams, Array]:
    """Of the runs at these places; and the number of the one at each place."""
    hashes = hashes_at(tokens, places, length)
    order = np.argsort(hashes)
    is_new = differs_from_previous(hashes[order])
    repeats = np.flatnonzero(~is_new)
    if not _are_equal(tokens, places[order[repeats]], tokens, places[order[repeats - 1]], length).all():
        # Different runs have one hash, so sort by the tokens too.
        order = np.lexsort((*sliding_window_view(tokens, length)[places].T, hashes))
        is_new[1:] = ~_are_equal(tokens, places[order[1:]], tokens, places[order[:-1]], length)
    numbers = np.empty(len(places), np.int64)
    numbers[order] = np.cumsum(is_new) - 1
    return Grams(hashes[order[is_new]], places[order[is_new]]), numbers


class GramTable:
    def __init__(self, tokens: Array, grams: Grams, length: int) -> None:
        self.length = length
        self._tokens = tokens
        self._places = grams.places
        self._hashes = np.append(grams.hashes, np.uint64(2**64 - 1))  # an end for the last bucket
        self._bits = len(grams.hashes).bit_length() + 1
        sizes = np.bincount(_top_bits(grams.hashes, self._bits), minlength=1 << self._bits)
        self._bucket_starts = (np.cumsum(sizes) - sizes).astype(np.min_scalar_type(len(grams.hashes)))

    def look_up(self, tokens: Array, places: Array, hashes: Array) -> tuple[Array, Array]:
        """Those of the places at which one of the runs begins, in no order, and the numbers of those runs."""
        numbers = self._bucket_starts.take(_top_bits(hashes, self._bits)).astype(np.int64)
        found_places, found_numbers = [places[:0]], [numbers[:0]]
        while len(places):
            stored = self._hashes.take(numbers)
            is_within = numbers < len(self._places)
            alike = np.flatnonzero((stored == hashes) & is_within)
            theirs = self._places.take(numbers[alike])
            equal = alike[_are_equal(tokens, places[alike], self._tokens, theirs, self.length)]
            found_places.append(places[equal])
            found_numbers.append(numbers[equal])
            goes_on = (stored <= hashes) & is_within
            goes_on[equal] = False
            left = np.flatnonzero(goes_on)
            places, hashes, numbers = places[left], hashes[left], numbers[left] + 1
        return np.concatenate(found_places), np.concatenate(found_numbers)


def _are_equal(ours: Array, our_places: Array, theirs: Array, their_places: Array, length: int) -> Array:
    if not len(our_places):
        return np.zeros(0, bool)
    return np.asarray(_runs(ours, length)[our_places] == _runs(theirs, length)[their_places])


def _runs(tokens: Array, length: int) -> Array:
    """A view whose item at each place is the whole run that begins there, so that runs are compared in one step."""
    run = np.dtype((np.bytes_, length * tokens.itemsize))
    return np.ndarray(len(tokens) - length + 1, run, tokens, strides=tokens.itemsize)
