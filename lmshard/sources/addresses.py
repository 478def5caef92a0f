"""Where the hub's files can be fetched.

The hub limits `/resolve/` requests, but answers each with a signed address that serves until it expires. A process
keeps the addresses that it has seen. A run's workers also share them through files, so that only one of them asks.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lmshard.errors import LmshardError
from lmshard.sources.inputs import Input
from lmshard.storage import Location, locate

_FOLDER = "addresses"
_PATIENCE_SECONDS = 3600  # the worker that is asking may have to wait out a rate limit


class Address(Struct, frozen=True):
    url: str  # may hold a secret
    commit: str  # empty if the hub named none


_known: dict[str, Address] = {}


def shared_in(work_folder: Location, inputs: Sequence[Input]) -> list[Input]:
    """The same inputs, whose readers will share addresses through this folder, if it can keep a secret."""
    if work_folder.is_remote:
        return list(inputs)
    folder = str(work_folder / _FOLDER)
    return [replace(item, address_folder=folder) if item.on_hub else item for item in inputs]


def recall(url: str) -> Address | None:
    return _known.get(url)


def find(item: Input, expired: Address | None, resolve: Callable[[], Address]) -> tuple[Address, bool]:
    """An address other than the expired one, and whether the hub was asked for it just now."""
    url = item.location or ""
    address = _known.get(url)
    if address is not None and address != expired:
        return address, False
    with _shared_file(item) as file:
        address = _read(file)
        is_new = False
        if address is None or address == expired:
            address = resolve()
            is_new = True
            _write(file, address)
    _known[url] = address
    return address, is_new


@contextmanager
def _shared_file(item: Input) -> Iterator[Location | None]:
    """The input's file, locked. Sharing only saves requests, so the run goes on without the file or the lock."""
    if not item.address_folder:
        yield None
        return
    folder = locate(item.address_folder) / hashlib.sha256((item.location or "").encode()).hexdigest()[:32]
    with ExitStack() as held:
        with suppress(OSError, LmshardError):
            folder.make_folder()
            held.enter_context(folder.locked(_PATIENCE_SECONDS))
        yield folder / "address.json"


def _read(file: Location | None) -> Address | None:
    if file is not None:
        with suppress(OSError, ValueError):
            return msgspec.json.decode(file.read(), type=Address)
    return None


def _write(file: Location | None, address: Address) -> None:
    if file is not None:
        with suppress(OSError):
            file.write(msgspec.json.encode(address), durable=False, private=True)
