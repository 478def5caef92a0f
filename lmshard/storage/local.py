"""Files on this machine, or on a file system that it mounts.

A file appears whole or not at all, even after a power cut. A folder's lock is the kernel's, so it dies with its holder.
"""

import ctypes
import errno
import functools
import io
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from lmshard.errors import LmshardError
from lmshard.storage.location import FileInfo, Location
from lmshard.storage.maps import map_file

LOCK = ".lmshard.lock"
_HELD = (errno.EACCES, errno.EAGAIN)
_ABSENT = (FileNotFoundError, NotADirectoryError)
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
    return name.startswith(".") and _TEMPORARY.fullmatch(name) is not None


@contextmanager
def locked(folder: Path, timeout: float) -> Iterator[None]:
    deadline = time.monotonic() + timeout
    while (descriptor := _try_lock(folder)) is None:
        if time.monotonic() >= deadline:
            raise LmshardError(
                f"Another run is already writing to {folder}, and holds its lock. Wait for it, or choose another -o."
            )
        time.sleep(0.2)
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / LOCK).unlink()
        os.close(descriptor)


def _try_lock(folder: Path) -> int | None:
    """The descriptor that holds the lock, or None if another process has it."""
    while True:
        descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # A POSIX lock, because forked workers do not inherit it and network file systems honour it.
            os.lockf(descriptor, os.F_TLOCK, 0)
        except OSError as error:
            os.close(descriptor)
            if error.errno in _HELD:
                return None
            raise LmshardError(
                f"Cannot lock {folder} ({error.strerror}). Use a file system with locks; Lustre needs `-o flock`."
            ) from None
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(folder / LOCK)):
                return descriptor
        os.close(descriptor)  # its last holder has just removed the file that we locked


def is_locked(folder: Path) -> bool:
    try:
        with open(folder / LOCK, "rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in _HELD and error.filename is None
    return False


class LocalLocation(Location):
    __slots__ = ()

    def resolved(self) -> Location:
        return LocalLocation(os.path.realpath(self.address))

    def info(self) -> FileInfo | None:
        try:
            status = os.stat(self.address)
        except _ABSENT:
            return None
        if stat.S_ISDIR(status.st_mode):
            return None
        return FileInfo(status.st_size, status.st_ctime, f"{status.st_size} {status.st_mtime_ns}", status.st_ino)

    def is_folder(self) -> bool:
        return os.path.isdir(self.address)

    def can_move(self) -> bool:
        if os.path.samefile(self.address, ".") or not os.access(self.parent.address, os.W_OK):
            return False
        # Unlike os.path.ismount, this finds bind mounts too: a rename looks at the mounts before it looks for the file.
        absent = uuid.uuid4().hex
        try:
            os.rename(f"{self.address}/{absent}", f"{self.parent.address}/{absent}")
        except OSError as error:
            return error.errno == errno.ENOENT
        return True

    def names(self) -> list[str]:
        try:
            return [name for name in os.listdir(self.address) if not is_temporary(name)]
        except _ABSENT:
            return []

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        with open(self.address, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def map(self, scattered: bool = False) -> NDArray[np.uint8]:
        return map_file(self.address, scattered)

    def writing(self, *, durable: bool = True, private: bool = False) -> AbstractContextManager[BinaryIO]:
        return atomic_file(Path(self.address), durable, private)

    def make_folder(self) -> None:
        os.makedirs(self.address, exist_ok=True)

    def move_to(self, target: Location) -> None:
        os.replace(self.address, target.address)

    def take_permissions_of(self, other: Location) -> None:
        with suppress(PermissionError):  # one may not be in the other's group
            os.chown(self.address, -1, os.stat(other.address).st_gid)
        shutil.copymode(other.address, self.address)

    def flush(self) -> None:
        descriptor = os.open(self.address, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError:
            if not self.is_folder():  # some file systems cannot do it for folders
                raise
        finally:
            os.close(descriptor)

    def remove(self) -> None:
        with suppress(*_ABSENT):
            os.unlink(self.address)

    def remove_if_empty(self) -> None:
        with suppress(OSError):
            os.rmdir(self.address)

    def remove_tree(self) -> None:
        if self.is_folder() and not os.path.islink(self.address):
            shutil.rmtree(self.address, ignore_errors=True)
        else:
            self.remove()

    def remove_unfinished(self) -> None:
        for folder, _, names in os.walk(self.address):
            for name in filter(is_temporary, names):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, name))

    def locked(self, timeout: float = 0) -> AbstractContextManager[None]:
        return locked(Path(self.address), timeout)

    def is_locked(self) -> bool:
        return is_locked(Path(self.address))
