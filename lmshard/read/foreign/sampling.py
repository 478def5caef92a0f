"""What stands in for a checksum."""

import hashlib

import numpy as np

from lmshard.storage import Location

_PLACES = 8
_BYTES_AT_EACH = 2048


def sampled_digest(file: Location, size: int) -> str:
    """Of a few stretches of a file, from its start to its end."""
    starts = np.linspace(0, max(0, size - _BYTES_AT_EACH), _PLACES, dtype=np.int64).tolist()
    stretches = file.at_once(lambda start: file.read(start, start + _BYTES_AT_EACH), starts)
    return hashlib.sha256(b"".join(stretches)).hexdigest()
