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
    """Fetches exactly what is read."""

    def __init__(self, item: Input) -> None:
        self._item = item
        self._size = item.size or 0
        self._position = 0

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
        data = b"".join(remote.fetch(self._item, self._position, stop))
        self._position += len(data)
        return data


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
