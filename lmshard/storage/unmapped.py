"""Read small ranges of files that were once mapped. For one range, that is many times cheaper than a new map."""

import os
from collections.abc import Sequence

from lmshard.storage.mapping import Stored, stamp_of

_MOST_OPEN = 32  # descriptors at once
_CAN_ADVISE = hasattr(os, "posix_fadvise")


def read_ranges(ranges: Sequence[tuple[Stored, int]], size: int, is_cold: bool) -> list[bytes] | None:
    """`size` bytes from each offset within its array. None if a file is not as it was, or cannot be read."""
    found: list[bytes] = []
    for first in range(0, len(ranges), _MOST_OPEN):
        some = ranges[first : first + _MOST_OPEN]
        descriptors: list[int] = []
        try:
            for stored, start in some:
                descriptors.append(os.open(stored.path, os.O_RDONLY))
                if is_cold and _CAN_ADVISE:
                    os.posix_fadvise(descriptors[-1], stored.offset + start, size, os.POSIX_FADV_WILLNEED)
            for descriptor, (stored, start) in zip(descriptors, some):
                data = os.pread(descriptor, size, stored.offset + start)
                if len(data) != size or stamp_of(os.fstat(descriptor)) != stored.stamp:
                    return None
                found.append(data)
        except OSError:
            return None
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
    return found
