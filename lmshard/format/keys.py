"""A document's origin as one integer, and sorted arrays of such keys."""

import numpy as np

from lmshard.format.layout import Array

ROW_BITS = 40  # an origin has the row in these, and the file's number above them


def origins_of(entries: Array) -> Array:
    """Of entries of the index."""
    return np.asarray((entries["file"] << ROW_BITS) + entries["row"])


def file_and_row(origin: int) -> tuple[int, int]:
    return divmod(origin, 1 << ROW_BITS)


def differs_from_previous(values: Array) -> Array:
    """True for the first too."""
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


def sorted_distinct(values: Array) -> Array:
    """np.unique hashes in recent versions, which takes a second for a million keys."""
    values = np.sort(values)
    return np.asarray(values[differs_from_previous(values)])


def is_among(values: Array, ascending: Array) -> Array:
    """`ascending` is not empty."""
    return np.asarray(ascending.take(ascending.searchsorted(values), mode="clip") == values)
