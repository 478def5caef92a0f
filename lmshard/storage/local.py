"""Files on this machine, or on a file system that it mounts."""

import errno
import os
import shutil
import stat
import uuid
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from lmshard.storage import atomic, lock, mapping
from lmshard.storage.info import FileInfo
from lmshard.storage.location import Location

_ABSENT = (FileNotFoundError, NotADirectoryError)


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
            return [name for name in os.listdir(self.address) if not atomic.is_temporary(name)]
        except _ABSENT:
            return []

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        with open(self.address, "rb") as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def map(self, scattered: bool = False) -> NDArray[np.uint8]:
        return mapping.map_file(self.address, scattered)

    def writing(self, *, durable: bool = True, private: bool = False) -> AbstractContextManager[BinaryIO]:
        return atomic.atomic_file(Path(self.address), durable, private)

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
            for name in filter(atomic.is_temporary, names):
                with suppress(FileNotFoundError):
                    os.unlink(os.path.join(folder, name))

    def locked(self, patience: float = 0) -> AbstractContextManager[None]:
        return lock.locked(Path(self.address), patience)

    def is_locked(self) -> bool:
        return lock.is_locked(Path(self.address))
