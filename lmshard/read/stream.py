"""Many .npy files read as one long array."""

import itertools
import mmap
import threading
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lmshard.format.layout import Array
from lmshard.format.mapping import advise, map_array

# For the whole process. Linux allows 65,530 maps, and page tables grow to 0.2% of the bytes mapped.
_MAX_MAPS = 16_384
_MAX_MAPPED_BYTES = 256 << 30
_FAULT_BYTES = 48 << 10  # a longer row is worth a system call, to be fetched in one read and not page by page


class Stream:
    """A sequence of items, sliceable across files. Files are mapped, and checked, when first read."""

    _oldest_first: ClassVar[deque[tuple["weakref.ref[Stream]", int, int]]] = deque()
    _mapped_bytes: ClassVar[int] = 0
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, path_of: Callable[[int], Path], counts: Sequence[int], dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self.scattered = False  # set before reading: read-ahead would fetch megabytes for each window
        self.edges = list(itertools.accumulate(counts, initial=0))
        self._path_of = path_of
        self._arrays: dict[int, Array] = {}
        self._buffers: dict[int, memoryview] = {}  # of the same files: these slice and join twice as fast

    def __len__(self) -> int:
        return self.edges[-1]

    def __getitem__(self, key: slice) -> Array:
        start, stop, step = key.indices(len(self))
        if step != 1:
            raise IndexError("a stream is read in contiguous slices")
        views = list(self.views(start, stop))
        return views[0] if len(views) == 1 else np.concatenate([np.empty(0, self.dtype), *views])

    def file(self, number: int) -> Array:
        array = self._arrays.get(number)
        return self._map(number) if array is None else array

    def spans(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The file number, and the range within it, of each file that [start, stop) touches."""
        edges, stop = self.edges, min(stop, len(self))
        while start < stop:
            number = bisect_right(edges, start) - 1
            end = min(stop, edges[number + 1])
            yield number, start - edges[number], end - edges[number]
            start = end

    def views(self, start: int, stop: int) -> Iterator[Array]:
        return (self.file(number)[low:high] for number, low, high in self.spans(start, stop))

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
        if self.scattered and width * self.dtype.itemsize > _FAULT_BYTES:
            for piece in pieces:
                advise(np.asarray(piece), mmap.MADV_WILLNEED)
        return np.frombuffer(b"".join(pieces), self.dtype).reshape(len(starts), width)

    def _map(self, number: int) -> Array:
        array = map_array(self._path_of(number), self.dtype, self.edges[number + 1] - self.edges[number])
        if self.scattered:
            advise(array, mmap.MADV_RANDOM)
        with Stream._lock:
            self._arrays[number], self._buffers[number] = array, array.data
            Stream._oldest_first.append((weakref.ref(self), number, array.nbytes))
            Stream._mapped_bytes += array.nbytes
            while len(Stream._oldest_first) > _MAX_MAPS or Stream._mapped_bytes > _MAX_MAPPED_BYTES:
                reference, evicted, size = Stream._oldest_first.popleft()
                Stream._mapped_bytes -= size
                if (owner := reference()) is not None:
                    owner._arrays.pop(evicted, None)
                    owner._buffers.pop(evicted, None)
        return array
