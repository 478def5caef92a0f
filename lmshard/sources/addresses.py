"""Where the hub's files can be fetched.

The hub limits `/resolve/` requests, but answers each with a signed address that serves until it expires. A process
keeps the addresses that it has seen. A run's workers also share them through files, so that only one of them asks.
"""

import fcntl
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lmshard.sources.inputs import Input

_FOLDER = "addresses"


class Address(Struct, frozen=True):
    url: str  # may hold a secret
    commit: str  # empty if the hub named none


_known: dict[str, Address] = {}


def shared_in(work_folder: str, inputs: Sequence[Input]) -> list[Input]:
    """The same inputs, whose readers will share addresses through this folder."""
    folder = os.path.join(work_folder, _FOLDER)
    return [replace(item, address_folder=folder) if item.on_hub else item for item in inputs]


def recall(url: str) -> Address | None:
    return _known.get(url)


def find(item: Input, expired: Address | None, resolve: Callable[[], Address]) -> tuple[Address, bool]:
    """An address other than the expired one, and whether the hub was asked for it just now."""
    url = item.location or ""
    address = _known.get(url)
    if address is not None and address != expired:
        return address, False
    with _shared_file(item) as descriptor:
        address = _read(descriptor)
        is_new = False
        if address is None or address == expired:
            address = resolve()
            is_new = True
            _write(descriptor, address)
    _known[url] = address
    return address, is_new


@contextmanager
def _shared_file(item: Input) -> Iterator[int | None]:
    """The input's file, locked. Sharing only saves requests, so the run goes on without the file or the lock."""
    descriptor = None
    if item.address_folder:
        name = hashlib.sha256((item.location or "").encode()).hexdigest()[:32]
        with suppress(OSError):
            os.mkdir(item.address_folder)
        with suppress(OSError):
            descriptor = os.open(os.path.join(item.address_folder, name), os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)


def _read(descriptor: int | None) -> Address | None:
    if descriptor is not None:
        with suppress(OSError, ValueError):  # it is empty at first
            return msgspec.json.decode(os.pread(descriptor, os.fstat(descriptor).st_size, 0), type=Address)
    return None


def _write(descriptor: int | None, address: Address) -> None:
    if descriptor is not None:
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, msgspec.json.encode(address), 0)
