"""Files that appear whole or not at all, even after a power cut."""

import ctypes
import io
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

_WRITE_BEHIND_BYTES = 2 << 20
_SYNC_FILE_RANGE_WRITE = 2
_sync_file_range = getattr(ctypes.CDLL(None), "sync_file_range", None)  # Linux only


class _WriteBehind(io.BufferedWriter):
    """Sends data on its way to the disk while more is being made, so that the last fsync has little to wait for."""

    _unsent = _sent = 0

    def write(self, data: Any, /) -> int:
        count = super().write(data)
        self._unsent += count
        if self._unsent >= _WRITE_BEHIND_BYTES and _sync_file_range:
            size = self._unsent - self._unsent % _WRITE_BEHIND_BYTES
            _sync_file_range(self.fileno(), ctypes.c_int64(self._sent), ctypes.c_int64(size), _SYNC_FILE_RANGE_WRITE)
            self._sent, self._unsent = self._sent + size, self._unsent - size
        return count


@contextmanager
def atomic_file(path: Path, scratch: Path | None = None, durable: bool = True) -> Iterator[BinaryIO]:
    """Write under a unique name in `scratch`, then rename: two writers of the same bytes cannot harm each other."""
    temporary = (scratch or path.parent) / f".{uuid.uuid4().hex}.tmp"
    try:
        with (_WriteBehind if durable else io.BufferedWriter)(io.FileIO(temporary, "xb")) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def write_file(path: Path, data: bytes, scratch: Path | None = None, durable: bool = True) -> None:
    with atomic_file(path, scratch, durable) as file:
        file.write(data)


def sync_path(path: Path) -> None:
    """Make a file, or the renames in a folder, durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot do it for folders
            raise
    finally:
        os.close(descriptor)
