"""The files of an open dataset: checked at the start, and served with the bytes that they had then, or not at all.

Each is first read when it is needed, which may be days later. So whenever bytes are read, the file's version is
compared with what is known of it. A store sends the version with each range.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.arrays import (
    RESTORE,
    array_in,
    damaged,
    missing,
    probe_ranges,
    read_header,
    require_contents,
    require_probe,
    require_probed_end,
    usual_header_bytes,
)
from lmshard.format.layout import Array
from lmshard.storage import Location
from lmshard.storage.arrays import Items, LazyArray, Pending
from lmshard.storage.location import FileInfo, Section, waiting_out_outages

_CHECK_SECONDS = 0.01  # less than a training step, and enough that a loop which only reads is not slowed
_STALE_SECONDS = 1  # a request that is unanswered after so long may be pausing between retries
_STORE_CLOCK_SECONDS = 1  # a store rounds its times down to this


class Listed(NamedTuple):
    """What a manifest adds. It is replaced whenever the dataset is made again, or appended to."""

    manifest: Location
    was_appended_to: Callable[[], bool]
    has_checksum: Callable[[Location, Array], bool]


class Files:
    def __init__(self, root: Location, listed: Listed | None = None) -> None:
        self._root = root
        self._listed = listed
        self._manifest_info = listed.manifest.info() if listed else None
        self._made = self._manifest_info.modified if self._manifest_info else 0.0
        self._opened = time.time()
        self._was_in_place = 0.0  # when the manifest last showed this dataset, by time.monotonic
        self._trusted: dict[str, FileInfo] = {}
        self._also_trusted: set[tuple[str, str]] = set()  # earlier versions of a file that have the same bytes
        self._unusual_offsets: dict[str, int] = {}
        self._mapped: deque[Location] = deque()  # in the order in which they will be looked at again
        self._ever_mapped: set[str] = set()
        self._last_check = 0.0

    # On opening

    def note(self, file: Location, info: FileInfo) -> None:
        """Call with each file that is looked at anyway."""
        self._trusted[str(file)] = info

    def check(self, folder: Location, wanted: dict[str, int], dtype: np.dtype[Any], sizes: bool) -> None:
        """Raises if an array, given by its name and length, is missing or, with `sizes`, cut short.

        In a very large folder, the rest are checked when they are first read.
        """
        if not folder.is_remote:  # where names cost much less than sizes
            if absent := wanted.keys() - folder.names():
                raise missing(folder / min(absent))
            if not sizes:
                return
        for (name, items), info in zip(wanted.items(), folder.infos(list(wanted), at_any_cost=not self._listed)):
            file = folder / name
            if info is None:
                raise missing(file)
            self.note(file, info)
            if info.size != usual_header_bytes(dtype) + items * dtype.itemsize:
                header = read_header(file)
                require_contents(file, header, dtype, items)
                self._unusual_offsets[str(file)] = header.data_offset

    def opened(self) -> None:
        if self._shows_other_data():
            raise LmshardError(f"{self._root} was replaced while it was being opened. Open it again.")

    # Reading

    def array(
        self,
        file: Location,
        dtype: np.dtype[Any],
        items: int,
        scattered: bool = False,
        probe: str | None = None,
        has_zeros: bool = False,
    ) -> Items:
        """An .npy file. In a store, its header would cost a request, and so is known by the file's size.

        `has_zeros` says that rows of a sound file often end in a zero.
        """
        if not file.is_remote:
            array = array_in(file, self.content(file, scattered), dtype, items)
            if probe:
                require_probe(file, array, probe)
            return array
        offset = self._unusual_offsets.get(str(file), usual_header_bytes(dtype))
        section, size = Section(dtype, offset, items), offset + items * dtype.itemsize
        unprobed = self.section(file, section, size)
        if not probe:
            return unprobed
        assert isinstance(unprobed, LazyArray)
        return _ProbedArray(unprobed, file, probe, has_zeros)

    def section(self, file: Location, section: Section, file_bytes: int, scattered: bool = False) -> Items:
        with _still_there(file):
            return file.array(section, scattered, partial(self._admit, file, file_bytes))

    def content(self, file: Location, scattered: bool = False) -> Array:
        with _still_there(file), waiting_out_outages():
            data, info = file.snapshot(scattered)
            self._admit(file, None, info, time.monotonic(), data)
        return data

    def check_next_map(self) -> None:
        """Check one mapped file, each in its turn.

        A map keeps the bytes of a file that is removed or replaced, but shows the new ones if it is written over, as
        `cp` does.
        """
        if time.monotonic() - self._last_check < _CHECK_SECONDS or not self._mapped:
            return
        file = self._mapped[0]
        before, now = self._trusted.get(str(file)), file.info()
        if before and now and now.identity == before.identity and now.version != before.version:
            self.content(file)  # if this raises, so will the next call
        self._mapped.rotate(-1)
        self._last_check = time.monotonic()

    def _admit(
        self, file: Location, size: int | None, info: FileInfo | None, arrived: float, data: Array | None = None
    ) -> None:
        """Raises unless bytes that were read from the file as `info` describes it are those that it had on opening."""
        if info is None:
            raise _gone(file)
        name = str(file)
        trusted = self._trusted.get(name)
        if trusted is None or (info.version != trusted.version and (name, info.version) not in self._also_trusted):
            is_old = trusted is None and self._dates_from_before(info, arrived)
            if not is_old and not self._has_checksum(file, info, data):
                raise LmshardError(
                    f"{self._root} has changed since it was opened ({file.name} is not what it was). Restore it, or "
                    "open the new data with a new loader."
                )
            if trusted:
                self._also_trusted.add((name, trusted.version))
            self._trusted[name] = info
        if size not in (None, info.size):
            raise damaged(file)
        if not file.is_remote and name not in self._ever_mapped:
            self._ever_mapped.add(name)
            self._mapped.append(file)

    def _has_checksum(self, file: Location, info: FileInfo, data: Array | None) -> bool:
        """Without checksums, nothing can vouch for a file that was touched."""
        if self._listed is None:
            return False
        if data is None:
            with _still_there(file):
                data, now = file.snapshot()
            if now is None or now.version != info.version:
                return False
        return self._listed.has_checksum(file, data)

    def _dates_from_before(self, info: FileInfo, arrived: float) -> bool:
        """For a file that was not looked at on opening. One that was copied after the manifest needs our own clock.

        Age alone proves nothing: a bucket that is rolled back, or a link that is moved, brings older files.
        """
        rounding = _STORE_CLOCK_SECONDS if self._root.is_remote else 0
        if info.modified > self._made and info.modified + rounding >= self._opened:
            return False
        if arrived > self._was_in_place:  # one look covers all that had come before it
            now = time.monotonic()
            if self._shows_other_data():
                return False
            self._was_in_place = now
        return True

    def _shows_other_data(self) -> bool:
        if self._listed is None:
            return False
        info = self._listed.manifest.info()
        if info is None:
            return True
        if self._manifest_info is None or info.version != self._manifest_info.version:
            if not self._listed.was_appended_to():
                return True
            self._manifest_info = info
        return False


class _ProbedArray(LazyArray):
    """A file in a store, whose probe costs a request.

    A range that reaches into the part that a broken copy lacks ends in a zero. So only such a range needs the probe.
    """

    def __init__(self, array: LazyArray, file: Location, probe: str, has_zeros: bool) -> None:
        self.dtype = array.dtype
        self._array, self._file, self._probe = array, file, probe
        self._end: Pending | None = None
        self._asked = 0.0
        if has_zeros:  # then it had better travel beside the first range than after it
            self._request_end()

    def __len__(self) -> int:
        return len(self._array)

    def request(self, start: int, stop: int) -> "_CheckedItems":
        return _CheckedItems(self._array.request(start, stop), self._check)

    def _request_end(self) -> Pending:
        self._end, self._asked = self._array.request(probe_ranges(len(self))[-1].start, len(self)), time.monotonic()
        return self._end

    def _check(self, items: Array) -> None:
        if not items[-1:].all():
            end = self._end
            if end is None or (not end.is_ready and time.monotonic() > self._asked + _STALE_SECONDS):
                end = self._request_end()
            require_probed_end(self._file, end.items(), self._probe)


class _CheckedItems(NamedTuple):
    pending: Pending
    check: Callable[[Array], None]

    @property
    def is_ready(self) -> bool:
        return self.pending.is_ready

    def items(self) -> Array:
        self.check(items := self.pending.items())
        return items


@contextmanager
def _still_there(file: Location) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise _gone(file) from None


def _gone(file: Location) -> LmshardError:
    return LmshardError(
        f"{file} is missing, so the dataset was moved, removed or replaced after it was opened. {RESTORE}"
    )
