"""Arrays that are read by ranges. A file on a disk is a map, which numpy slices. Any other is a `LazyArray`."""

import errno
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lmshard.storage.location import Location, Section

T = TypeVar("T")
Array = NDArray[Any]

REQUEST_BYTES = 4 << 20  # a longer range is fetched in pieces,
REQUESTS_AHEAD = 8  # so many at once
_GAP_BYTES = 128 << 10  # cost about as much to read past as another request does
_MOST_AHEAD = 64
_PROBES = 8  # in each round of a search


class Pending(Protocol):
    """Some items that are on their way."""

    @property
    def is_ready(self) -> bool: ...

    def items(self) -> Array: ...


class LazyArray(ABC):
    """A slice of it is a numpy array, so `array[:]` serves wherever a map would."""

    dtype: np.dtype[Any]
    reads_ahead = True  # whether a few more items cost no more than a few

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def request(self, start: int, stop: int) -> Pending:
        """Begin to read a range, which must not be empty."""

    @property
    def request_items(self) -> int:
        """The most that one request should ask for."""
        return REQUEST_BYTES // self.dtype.itemsize

    def __getitem__(self, key: slice) -> Array:
        start, stop, _ = key.indices(len(self))
        step = self.request_items
        if 0 < stop - start <= step:
            return self.request(start, stop).items()
        items = np.empty(max(0, stop - start), self.dtype)
        requests = (self.request(at, min(at + step, stop)) for at in range(start, stop, step))
        for number, pending in enumerate(ahead(requests, REQUESTS_AHEAD)):
            items[number * step : (number + 1) * step] = pending.items()
        items.flags.writeable = False
        return items


Items = Array | LazyArray


def ahead(started: Iterable[T], count: int) -> Iterator[T]:
    """Each item, once up to `count` more have been drawn. Drawing one is what starts its request."""
    waiting: deque[T] = deque()
    for item in started:
        waiting.append(item)
        if len(waiting) > count:
            yield waiting.popleft()
    while waiting:
        yield waiting.popleft()


def sections(file: Location, dtypes: Sequence[np.dtype[Any]]) -> list[Items]:
    """The arrays of a file that holds them end to end, and then the bytes of each as an int64."""
    info = file.info()
    if info is None:
        raise FileNotFoundError(errno.ENOENT, "No such file", str(file))
    sizes = np.frombuffer(file.read(info.size - 8 * len(dtypes), info.size), "<i8").tolist()
    offsets = itertools.accumulate(sizes, initial=0)
    if file.is_remote:
        return [
            file.array(Section(dtype, at, size // dtype.itemsize)) for dtype, at, size in zip(dtypes, offsets, sizes)
        ]
    data = file.map()  # one map for all
    return [data[at : at + size].view(dtype) for dtype, at, size in zip(dtypes, offsets, sizes)]


def sorted_between(array: Items, column: str, low: int, high: int) -> tuple[int, Array]:
    """The items whose `column`, which rises, is in [low, high), and the position of the first."""
    start, stop = (0, len(array)) if isinstance(array, np.ndarray) else _bracket(array, column, low, high)
    some = array[start:stop]
    first, last = some[column].searchsorted([low, high]).tolist()
    return start + first, some[first:last]


def _bracket(array: LazyArray, column: str, low: int, high: int) -> tuple[int, int]:
    """A range that holds them, and not much more. Each round looks at a few items at once."""
    near_enough = array.request_items // 64

    def narrowed(value: int) -> tuple[int, int]:
        start, stop = 0, len(array)
        while stop - start > near_enough:
            positions = np.linspace(start, stop, _PROBES + 1, dtype=int).tolist()
            looks = [array.request(position, position + 1) for position in positions[1:-1]]
            below = sum(int(look.items()[column][0]) < value for look in looks)
            start, stop = positions[below], positions[below + 1]
        return start, stop

    return narrowed(low)[0], narrowed(high)[1]


class Ranges(NamedTuple):
    """Range i is `arrays[which[i]][starts[i] : ends[i]]`."""

    which: Array
    starts: Array
    ends: Array

    def take(self, chosen: Array | slice) -> "Ranges":
        return Ranges(self.which[chosen], self.starts[chosen], self.ends[chosen])

    def cut_to(self, longest: int) -> "Ranges":
        """The same items, in ranges of at most so many. Empty ranges go."""
        counts = -((self.starts - self.ends) // longest)
        which, starts, ends = self.take(np.repeat(np.arange(len(counts)), counts))
        within = np.arange(len(which)) - np.repeat(np.cumsum(counts) - counts, counts)
        starts = starts + within * longest
        return Ranges(which, starts, np.minimum(ends, starts + longest))


def are_remote(arrays: Sequence[Items], ranges: Ranges) -> Array:
    return np.asarray(np.array([isinstance(array, LazyArray) for array in arrays])[ranges.which])


def in_memory(arrays: Sequence[Items], ranges: Ranges) -> tuple[list[Array], Ranges]:
    """The same items as ranges of local arrays. No range may be empty, or longer than a request."""
    dtype = arrays[0].dtype
    local = [array if isinstance(array, np.ndarray) else np.empty(0, dtype) for array in arrays]
    remote = np.flatnonzero(are_remote(arrays, ranges))
    if not len(remote):
        return local, ranges
    order = remote[np.lexsort((ranges.starts[remote], ranges.which[remote]))]
    wanted = ranges.take(order)
    edges = _request_edges(wanted, dtype.itemsize)
    requests = [wanted.take(slice(first, last)) for first, last in itertools.pairwise(edges.tolist())]

    def begin(request: Ranges) -> Pending:
        array = arrays[request.which[0]]
        assert isinstance(array, LazyArray)
        return array.request(int(request.starts[0]), int(request.ends.max()))

    largest = max(int(request.ends[-1] - request.starts[0]) for request in requests) * dtype.itemsize
    concurrency = min(_MOST_AHEAD, max(REQUESTS_AHEAD, REQUESTS_AHEAD * REQUEST_BYTES // largest))
    for request, pending in zip(requests, ahead(map(begin, requests), concurrency)):
        local.append(_without_gaps(pending.items(), request))

    lengths = wanted.ends - wanted.starts
    before = np.cumsum(lengths) - lengths
    counts = np.diff(edges)
    which, starts = ranges.which.copy(), ranges.starts.copy()
    which[order] = len(arrays) + np.repeat(np.arange(len(requests)), counts)
    starts[order] = before - np.repeat(before[edges[:-1]], counts)
    return local, Ranges(which, starts, starts + ranges.ends - ranges.starts)


def _request_edges(ranges: Ranges, item_bytes: int) -> Array:
    """Where to cut a sorted list of ranges."""
    which, starts, ends = ranges
    is_apart = (np.diff(which) != 0) | (starts[1:] - ends[:-1] > _GAP_BYTES // item_bytes)
    is_far_along = np.diff(starts // (REQUEST_BYTES // item_bytes)) != 0
    return np.concatenate([[0], np.flatnonzero(is_apart | is_far_along) + 1, [len(which)]])


def _without_gaps(items: Array, request: Ranges) -> Array:
    starts, ends = request.starts - request.starts[0], request.ends - request.starts[0]
    if (starts[1:] == ends[:-1]).all():
        return items
    view = items.data
    return np.frombuffer(b"".join(view[start:end] for start, end in zip(starts.tolist(), ends.tolist())), items.dtype)
