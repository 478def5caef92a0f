"""Cut inputs into units of work. The documents and their rows do not depend on where the cuts fall."""

import math
from collections.abc import Iterator, Sequence

from lmshard.sources.inputs import Input, Unit
from lmshard.sources.names import is_compressed, suggested_format

_SMALLEST = 1 << 18
_LARGEST = 128 << 20
_SMALLEST_REMOTE = 16 << 20  # each unit fetches its file's head or footer again
_UNITS_A_WORKER = 16
_SHORT = 16 << 20  # a larger unit must also be a small share of the run, which may end with it alone
_UNITS_IN_A_LONG_RUN = 512
_MOST_UNITS = 200_000
_MOST_FILES = 256
_MOST_CUTS = 8  # each share of a row group decodes the shares before it too


def unit_size(inputs: Sequence[Input], workers: int) -> int:
    """Small enough to keep every worker busy, and large enough that the driver's list stays short."""
    total = sum(item.size or 0 for item in inputs)
    short_enough = max(total // _UNITS_IN_A_LONG_RUN, _SHORT)
    preferred = min(total // (_UNITS_A_WORKER * workers), short_enough, _LARGEST)
    return max(preferred, _SMALLEST, total // _MOST_UNITS)


def parquet_cuts(inputs: Sequence[Input], workers: int) -> int:
    workers_a_file = math.ceil(workers / max(1, len(inputs)))
    return min(_MOST_CUTS, workers_a_file)


def plan_units(inputs: Sequence[Input], size: int, cuts: int = 1) -> Iterator[tuple[int, Unit]]:
    """Each unit, in source order, with the number of its first input."""
    group: list[Input] = []
    group_size = 0
    for number, item in enumerate(inputs):
        alone = item.size is None or item.size > size or item.pipe
        if group and (alone or group_size + (item.size or 0) > size or len(group) == _MOST_FILES):
            yield number - len(group), Unit(group)
            group, group_size = [], 0
        if not alone:
            group.append(item)
            group_size += item.size or 0
        elif item.size and item.seekable and _may_divide(item):
            share_size = max(size, _SMALLEST_REMOTE) if item.is_remote else size
            count = math.ceil(item.size / share_size)
            for share in range(count):
                start = item.size * share // count
                stop = item.size * (share + 1) // count
                yield number, Unit([item], start, stop, cuts=1 if item.is_remote else cuts)
        else:
            yield number, Unit([item])
    if group:
        yield len(inputs) - len(group), Unit(group)


def _may_divide(item: Input) -> bool:
    return not is_compressed(item.name) and suggested_format(item.name) in ("jsonl", "json", "parquet", None)
