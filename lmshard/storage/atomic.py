"""Local files that appear whole or not at all, even after a power cut."""

import ctypes
import functools
import io
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

_TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.tmp")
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
            self._sent += size
            self._unsent -= size
        return count


@contextmanager
def atomic_file(path: Path, durable: bool, private: bool) -> Iterator[BinaryIO]:
    """Write under a unique name, then rename. Both lie in one folder: on Lustre, other renames take a global lock."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    buffered = _WriteBehind if durable else io.BufferedWriter
    opener = functools.partial(os.open, mode=0o600 if private else 0o666)
    try:
        with buffered(io.FileIO(temporary, "xb", opener=opener)) as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def is_temporary(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None
