"""An input's bytes as they are stored, wherever that is."""

import functools
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from lmshard.sources import remote
from lmshard.sources.batches import BrokenFile
from lmshard.sources.inputs import Input

CHUNK = 1 << 16
_SMALL_GAP = 1 << 16  # cheaper to fetch than to skip with another request
_MOST_AHEAD = 8 << 20
_PIPE_MEMORY = 8 << 20  # if a first look at a pipe reads more than this, it is kept on disk


def local_version(status: os.stat_result) -> str:
    return f"mtime {status.st_mtime_ns}"


class Raw:
    """One reading of an input. `position` is how far it has got."""

    def __init__(self, item: Input, peek: bool = False) -> None:
        self.item = item
        self.peek = peek
        self.position = 0

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        self.position = start
        if self.item.pipe:
            chunks = _pipe(self.item.name).chunks(keep=self.peek)
        elif self.item.is_remote:
            chunks = remote.fetch(self.item, start)
        else:
            chunks = self._local_chunks(start)
        try:
            for chunk in chunks:
                self.position += len(chunk)
                yield chunk
        except OSError as error:
            raise BrokenFile(f"cannot be read ({error.strerror}). Check the file and its permissions") from None

    def open(self) -> io.RawIOBase:
        """For random access."""
        if self.item.is_remote:
            return _RemoteFile(self.item)
        return io.FileIO(self.item.location or self.item.name)

    def require_unchanged(self) -> None:
        if not (self.item.pipe or self.item.location or self.item.stream):
            try:
                status = os.stat(self.item.name)
            except OSError as error:
                raise BrokenFile(f"cannot be read ({error.strerror}). Every worker must see this path") from None
            if (status.st_size, local_version(status)) != (self.item.size, self.item.version):
                raise BrokenFile("the file changed during the run. Let its writer finish, then run the command again")

    def _local_chunks(self, start: int) -> Iterator[bytes]:
        with self.open() as file:
            file.seek(start)
            while chunk := file.read(CHUNK):
                yield chunk


class _RemoteFile(io.RawIOBase):
    """Merges reads that follow each other closely, such as those of one column in many row groups.

    The longer they have done so, the further it fetches ahead. After a long jump it fetches only what is read.
    """

    def __init__(self, item: Input) -> None:
        self._item = item
        self._size = item.size or 0
        self._position = 0
        self._buffer = b""
        self._buffer_start = 0
        self._stretch = range(0)  # the bytes that the latest close reads span

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> Any:
        stop = self._size if size < 0 else min(self._size, self._position + size)
        start = self._position
        if start >= stop:
            return b""
        gap = start - self._stretch.stop
        is_close = 0 <= gap <= max(_SMALL_GAP, (stop - start) // 2)
        self._stretch = range(self._stretch.start if is_close else start, stop)
        if start < self._buffer_start or stop > self._buffer_start + len(self._buffer):
            ahead = min(_MOST_AHEAD, (start - self._stretch.start) // 2)
            self._fill(start, min(self._size, stop + ahead))
        self._position = stop
        return self._buffer[start - self._buffer_start : stop - self._buffer_start]

    def _fill(self, start: int, stop: int) -> None:
        kept = self._buffer[start - self._buffer_start :] if start >= self._buffer_start else b""
        self._buffer = b"".join([kept, *remote.fetch(self._item, start + len(kept), stop)])
        self._buffer_start = start


class _Pipe:
    """A pipe can be read only once, so what a first look reads is kept and replayed to the real reading."""

    def __init__(self, name: str) -> None:
        self._file = sys.stdin.buffer if name == "-" else open(name, "rb")  # noqa: SIM115 (read until the process ends)
        self._seen = tempfile.SpooledTemporaryFile(_PIPE_MEMORY)  # noqa: SIM115
        self._spent = False

    def chunks(self, keep: bool) -> Iterator[bytes]:
        if self._spent:
            raise BrokenFile("a pipe can be read only once, and this one has been. Name it once, or save it to a file")
        self._spent = not keep
        self._seen.seek(0)
        while chunk := self._seen.read(CHUNK):
            yield chunk
        while chunk := self._file.read(CHUNK):
            if keep:
                self._seen.write(chunk)
            yield chunk


_pipe = functools.cache(_Pipe)
