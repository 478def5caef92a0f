"""Many files read as one long array, from maps where there are any, and else by ranges."""

import itertools
import os
import threading
import time
import weakref
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmshard.format.layout import Array
from lmshard.storage.arrays import Items, LazyArray, Pending
from lmshard.storage.maps import Stored, read_ranges, where_stored, will_need

Span = tuple[int, int, int]  # a file's number, and a range within it

# Rows that took longer than this came from a disk or a network. The next batch's are then asked for all at once, which
# costs a system call each, and saves waiting for one after another.
_WARM_ROW_SECONDS = 25e-6
_WARM_BYTES_A_SECOND = 1e9
_LEAST_REQUEST_BYTES = 16 << 10  # cost no more than fewer

# Linux allows 65,530 maps, and page tables grow to 0.2% of the bytes mapped.
_MAX_MAPS = 16_384
_MAX_MAPPED_BYTES = 256 << 30
_MOST_COUNTED_BYTES = 4 << 30  # of one file, or a huge one would never stay mapped


class Requested:
    """A span within a request that has been sent. It is forgotten when nobody holds this any more."""

    __slots__ = ("__weakref__", "_pending", "_within")

    def __init__(self, pending: Pending, within: slice) -> None:
        self._pending = pending
        self._within = within

    def items(self) -> Array:
        return self._pending.items()[self._within]


class Stream:
    """A sequence of items, sliceable across files. Each file is opened, and checked, when it is first read."""

    def __init__(
        self,
        open_file: Callable[[int], Items],
        counts: Sequence[int],
        dtype: np.dtype[Any],
        scattered: bool = False,
        before_slice: Callable[[], None] = lambda: None,
    ) -> None:
        self.dtype = dtype
        self.edges = list(itertools.accumulate(counts, initial=0))
        self._open_file = open_file
        self._scattered = scattered
        self._before_slice = before_slice
        self._files: dict[int, Items] = {}
        self._buffers: dict[int, memoryview] = {}  # of those that are maps: these slice and join twice as fast
        self._stored: dict[int, Stored] = {}  # of scattered files, whose rows are read from there once the map is gone
        self._is_cold = scattered
        self._requested: weakref.WeakValueDictionary[Span, Requested] = weakref.WeakValueDictionary()
        self._read_ahead = (-1, 0, np.empty(0, dtype))  # a file's number, a start in it, and the items from there

    def __len__(self) -> int:
        return self.edges[-1]

    def __repr__(self) -> str:
        return f"<lmshard stream of {len(self):,} x {self.dtype}; slice it for an array>"

    def __getitem__(self, key: slice) -> Array:
        if not isinstance(key, slice):  # item by item, as `list` would read it, a corpus takes hours
            raise TypeError("A stream may be larger than memory, so it is read in slices, as in stream[:1000].")
        start, stop, step = key.indices(len(self))
        if step != 1:
            raise IndexError("a stream is read in contiguous slices")
        self._before_slice()
        views = list(self.views(start, stop))
        return views[0] if len(views) == 1 else np.concatenate([np.empty(0, self.dtype), *views])

    def unread(self, number: int) -> Items:
        """A file of which only some ranges may be wanted."""
        file = self._files.get(number)
        return self._open(number) if file is None else file

    def file(self, number: int) -> Array:
        return self.part(number, 0, self.edges[number + 1] - self.edges[number])

    def part(self, number: int, low: int, high: int) -> Array:
        """From a store, a caller who reads straight on is fetched more each time."""
        file = self.unread(number)
        if isinstance(file, np.ndarray) or not file.reads_ahead:
            return file[low:high]
        last_number, start, items = self._read_ahead
        goes_on = last_number == number and start <= low <= start + len(items)
        if not goes_on or high > start + len(items):
            count = min(2 * len(items), 4 * file.request_items) if goes_on else _LEAST_REQUEST_BYTES // items.itemsize
            _, start, items = self._read_ahead = number, low, file[low : max(high, low + count)]
        return items[low - start : high - start]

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
        """A row of `width` items from each start, with zeros past the end of the stream."""
        began = time.perf_counter()
        edges, buffers = self.edges, self._buffers
        pieces: list[Any] = []
        others: dict[int, Span] = {}  # that are not in a map, by their index among the pieces
        for start in starts:
            number = bisect_right(edges, start) - 1
            low = start - edges[number]
            piece = buffers.get(number, b"")[low : low + width]
            if len(piece) == width:
                pieces.append(piece)
            elif start + width <= edges[number + 1]:
                others[len(pieces)] = number, low, low + width
                pieces.append(b"")
            else:
                for span in self.spans(start, start + width):
                    others[len(pieces)] = span
                    pieces.append(b"")
                pieces.append(bytes(max(0, start + width - len(self)) * self.dtype.itemsize))
        if self._is_cold:
            for piece in pieces:
                if isinstance(piece, memoryview):
                    will_need(np.asarray(piece))
        if others:
            found = self._read(others.values())
            for index, span in others.items():
                pieces[index] = found[span]
        data = bytearray().join(pieces)  # argmax would copy an array that is read-only
        if self._scattered:
            warm_seconds = len(starts) * _WARM_ROW_SECONDS + len(data) / _WARM_BYTES_A_SECOND
            self._is_cold = time.perf_counter() - began > warm_seconds
        return np.ndarray((len(starts), width), self.dtype, data)

    def _read(self, spans: Iterable[Span]) -> dict[Span, Any]:
        """The bytes of each span. All are asked for before any is waited for."""
        found: dict[Span, Any] = {}
        unmapped, lazy = [], []
        for span in spans:
            number, low, high = span
            file = self._files.get(number)
            if file is None and number in self._stored:
                unmapped.append(span)
            elif isinstance(file := self._open(number, for_rows=True) if file is None else file, LazyArray):
                lazy.append(span)
            else:
                found[span] = file[low:high]
                if self._is_cold:
                    will_need(found[span])
        if unmapped:
            size = self.dtype.itemsize
            ranges = [(self._stored[number], low * size, (high - low) * size) for number, low, high in unmapped]
            # If that fails, opening the files again says what is wrong, or finds that their bytes are the same.
            again = (self._open(number, for_rows=True)[low:high] for number, low, high in unmapped)
            found.update(zip(unmapped, read_ranges(ranges, self._is_cold) or again))
        found.update((span, requested.items()) for span, requested in self.request(lazy).items())
        return found

    def request(self, spans: Iterable[Span]) -> dict[Span, Requested]:
        """Begin to fetch spans of lazy files, which `gather` will find. Neighbours come in one request."""
        wanted = set(spans)
        found = {span: requested for span in wanted if (requested := self._requested.get(span))}
        for file, run in self._runs(sorted(wanted - found.keys())):
            start = run[0][1]
            pending = file.request(start, max(high for _, _, high in run))
            for span in run:
                found[span] = self._requested[span] = Requested(pending, slice(span[1] - start, span[2] - start))
        return found

    def _runs(self, spans: list[Span]) -> Iterator[tuple[LazyArray, list[Span]]]:
        for number, of_file in itertools.groupby(spans, key=lambda span: span[0]):
            file = self.unread(number)
            assert isinstance(file, LazyArray)
            run = [next(of_file)]
            for span in of_file:  # noqa: B031
                if span[1] > run[-1][2] or span[2] - run[0][1] > file.request_items:
                    yield file, run
                    run = []
                run.append(span)
            yield file, run

    def _open(self, number: int, for_rows: bool = False) -> Items:
        file = self._files[number] = self._open_file(number)
        if isinstance(file, np.ndarray):
            stored = where_stored(file) if for_rows and self._scattered else None
            if stored:
                self._stored[number] = stored
            self._buffers[number] = file.data
            _budget.add(self, number, file.nbytes, is_optional=stored is not None)
        return file

    def release(self, number: int) -> None:
        """The file stays mapped only for as long as a caller holds a view of it."""
        self._files.pop(number, None)
        self._buffers.pop(number, None)


class _Mapped(NamedTuple):
    owner: "weakref.ref[Stream]"
    number: int
    size: int


class _MapBudget:
    """Releases maps when the process has too many.

    The first to go are the maps that their owners can do without. Among equals, the oldest goes.
    """

    def __init__(self) -> None:
        self._optional: deque[_Mapped] = deque()
        self._needed: deque[_Mapped] = deque()
        self._bytes = 0
        self._has_orphans = False
        self._lock = threading.Lock()
        release = self._lock.release
        os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def add(self, owner: Stream, number: int, size: int, is_optional: bool) -> None:
        mapped = _Mapped(weakref.ref(owner, self._note_orphans), number, min(size, _MOST_COUNTED_BYTES))
        with self._lock:
            if self._has_orphans:
                self._forget_orphans()
            (self._optional if is_optional else self._needed).append(mapped)
            self._bytes += mapped.size
            while len(self._optional) + len(self._needed) > _MAX_MAPS or self._bytes > _MAX_MAPPED_BYTES:
                oldest = (self._optional or self._needed).popleft()
                self._bytes -= oldest.size
                if (its_owner := oldest.owner()) is not None:
                    its_owner.release(oldest.number)

    def _note_orphans(self, _: object) -> None:
        """The collector may call this while the lock is held."""
        self._has_orphans = True

    def _forget_orphans(self) -> None:
        self._has_orphans = False
        self._optional = deque(mapped for mapped in self._optional if mapped.owner() is not None)
        self._needed = deque(mapped for mapped in self._needed if mapped.owner() is not None)
        self._bytes = sum(mapped.size for mapped in (*self._optional, *self._needed))


_budget = _MapBudget()
