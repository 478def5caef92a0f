"""Many files read as one long array."""

import itertools
import os
import threading
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmshard.format.layout import Array
from lmshard.storage.mapping import will_need
from lmshard.storage.remote.array import Items

Span = tuple[int, int, int]  # a file's number, and a range within it

# For the whole process. Linux allows 65,530 maps, and page tables grow to 0.2% of the bytes mapped.
_MAX_MAPS = 16_384
_MAX_MAPPED_BYTES = 256 << 30
_MOST_COUNTED_BYTES = 4 << 30  # of one file, or a huge one would be mapped again for each row
_FAULT_BYTES = 48 << 10  # a longer row is worth a system call, to be fetched in one read and not page by page


class Stream:
    """A sequence of items, sliceable across files. Files are mapped, and checked, when first read."""

    def __init__(
        self,
        open_file: Callable[[int], Items],
        counts: Sequence[int],
        dtype: np.dtype[Any],
        scattered: bool = False,
        before_slice: Callable[[], None] = lambda: None,
    ) -> None:
        self._before_slice = before_slice
        self.dtype = dtype
        self.edges = list(itertools.accumulate(counts, initial=0))
        self._open_file = open_file
        self._scattered = scattered
        self._arrays: dict[int, Array] = {}
        self._buffers: dict[int, memoryview] = {}  # of the same files: these slice and join twice as fast

    def __len__(self) -> int:
        return self.edges[-1]

    def __getitem__(self, key: slice) -> Array:
        start, stop, step = key.indices(len(self))
        if step != 1:
            raise IndexError("a stream is read in contiguous slices")
        self._before_slice()
        views = list(self.views(start, stop))
        return views[0] if len(views) == 1 else np.concatenate([np.empty(0, self.dtype), *views])

    def file(self, number: int) -> Array:
        array = self._arrays.get(number)
        return self._map(number) if array is None else array

    def unread(self, number: int) -> Items:
        """A file of which only some ranges may be wanted."""
        return self.file(number)

    def part(self, number: int, low: int, high: int) -> Array:
        return self.file(number)[low:high]

    def spans(self, start: int, stop: int) -> Iterator[Span]:
        """One for each file that [start, stop) touches."""
        edges, stop = self.edges, min(stop, len(self))
        while start < stop:
            number = bisect_right(edges, start) - 1
            end = min(stop, edges[number + 1])
            yield number, start - edges[number], end - edges[number]
            start = end

    def views(self, start: int, stop: int) -> Iterator[Array]:
        return (self.part(*span) for span in self.spans(start, stop))

    def gather(self, starts: Sequence[int], width: int) -> Array:
        """A read-only row of `width` items from each start, with zeros past the end of the stream."""
        edges, buffers = self.edges, self._buffers
        pieces: list[Any] = []
        for start in starts:
            number = bisect_right(edges, start) - 1
            if start + width <= edges[number + 1]:
                low = start - edges[number]
                pieces.append((buffers.get(number) or self.file(number).data)[low : low + width])
            else:
                pieces += self.views(start, start + width)
                pieces.append(np.zeros(max(0, start + width - len(self)), self.dtype))
        if self._scattered and width * self.dtype.itemsize > _FAULT_BYTES:
            for piece in pieces:
                will_need(np.asarray(piece))
        return np.frombuffer(b"".join(pieces), self.dtype).reshape(len(starts), width)

    def _map(self, number: int) -> Array:
        array = self._open_file(number)[:]
        self._arrays[number] = array
        self._buffers[number] = array.data
        _budget.add(_Mapped(weakref.ref(self), number, min(array.nbytes, _MOST_COUNTED_BYTES)))
        return array

    def let_go(self, number: int) -> None:
        """The file stays mapped only for as long as a caller holds a view of it."""
        self._arrays.pop(number, None)
        self._buffers.pop(number, None)


class _Mapped(NamedTuple):
    stream: "weakref.ref[Stream]"
    number: int
    size: int


class _MapBudget:
    """Lets go of the oldest maps when the process has too many."""

    def __init__(self) -> None:
        self._oldest_first: deque[_Mapped] = deque()
        self._bytes = 0
        self._lock = threading.Lock()
        release = self._lock.release
        os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def add(self, mapped: _Mapped) -> None:
        with self._lock:
            self._oldest_first.append(mapped)
            self._bytes += mapped.size
            while len(self._oldest_first) > _MAX_MAPS or self._bytes > _MAX_MAPPED_BYTES:
                oldest = self._oldest_first.popleft()
                self._bytes -= oldest.size
                if (stream := oldest.stream()) is not None:
                    stream.let_go(oldest.number)


_budget = _MapBudget()
