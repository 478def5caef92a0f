"""One driver at a time on a folder. The lock is the kernel's, so it dies with its holder."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lmshard.errors import LmshardError

LOCK = ".lmshard.lock"
_HELD = (errno.EACCES, errno.EAGAIN)


@contextmanager
def locked(folder: Path, patience: float) -> Iterator[None]:
    deadline = time.monotonic() + patience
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
