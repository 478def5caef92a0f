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
def locked(out: Path, patience: float = 0) -> Iterator[None]:
    # A POSIX lock, because forked workers do not inherit it and network file systems honour it.
    path, deadline = out / LOCK, time.monotonic() + patience
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.lockf(descriptor, os.F_TLOCK, 0)
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # else its last holder has just removed it
                break
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno not in _HELD:
                os.close(descriptor)
                raise LmshardError(
                    f"Cannot lock {out} ({error.strerror}). Use a file system with locks; Lustre needs `-o flock`."
                ) from None
            if time.monotonic() >= deadline:
                os.close(descriptor)
                raise LmshardError(
                    f"Another run is already writing to {out}, and holds its lock. Wait for it, or choose another -o."
                ) from None
            time.sleep(0.2)
        os.close(descriptor)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        os.close(descriptor)


def is_locked(out: Path) -> bool:
    try:
        with open(out / LOCK, "rb") as file:
            os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return error.errno in _HELD and error.filename is None
    return False
