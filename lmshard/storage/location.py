"""What lmshard asks of a place that keeps files."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple, TypeVar

from lmshard.errors import LmshardError

if TYPE_CHECKING:  # the I/O worker imports this file, and starts three times as fast without numpy
    import numpy as np
    from numpy.typing import NDArray

    from lmshard.storage.arrays import Items

T = TypeVar("T")
R = TypeVar("R")
_CHUNK_BYTES = 1 << 20
_MOST_LOOKED_AT = 20_000  # past this, every rank asking for every size would swamp a shared file system

outages_are_waited_out: ContextVar[bool] = ContextVar("outages_are_waited_out", default=False)
denials_are_expected: ContextVar[bool] = ContextVar("denials_are_expected", default=False)
_datasets_opened: ContextVar[int] = ContextVar("datasets_opened", default=1)


class StoreError(LmshardError):
    """The store failed or refused. It says nothing about the dataset."""


class Denied(StoreError):
    pass


@contextmanager
def _setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def waiting_out_outages() -> Iterator[None]:
    """For work that is under way. At the start, a store that does not answer is most likely misnamed."""
    with _setting(outages_are_waited_out, True):
        yield


def opening_together(datasets: int) -> AbstractContextManager[None]:
    """They share the limit on how many files of a disk are looked at."""
    return _setting(_datasets_opened, datasets)


def unless_denied(look: Callable[[], T]) -> T | None:
    """For a look at what may not exist. Without the right to list, S3 denies a missing file, and any folder."""
    with _setting(denials_are_expected, True), suppress(Denied):
        return look()
    return None


class FileInfo(NamedTuple):
    size: int
    modified: float  # seconds since 1970, of the last change of any kind
    version: str  # changes when the content does
    identity: int = 0  # stays when the file is written over, and not when another takes its name


class Section(NamedTuple):
    """Where a flat array lies in a file."""

    dtype: "np.dtype[Any]"
    offset: int
    items: int


# Is told what a file was when some of it was read, and when that was by time.monotonic. Raises to refuse the bytes.
Admit = Callable[[FileInfo | None, float], None]


class Location(ABC):
    """The address of a file or a folder, which need not exist. Failures are `OSError`s, as for local files."""

    __slots__ = ("address",)
    is_remote = False  # if so, each call is a round trip, `map` downloads, and only files can be moved

    def __init__(self, address: str) -> None:
        self.address = address

    def __str__(self) -> str:
        return self.address

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    def __truediv__(self, name: str) -> "Location":
        return type(self)(f"{self.address.rstrip('/')}/{name}")

    @property
    def name(self) -> str:
        return self.address.rpartition("/")[2]

    @property
    def parent(self) -> "Location":
        return type(self)(self.address.rpartition("/")[0] or "/")

    @property
    def pinned(self) -> str:
        """The address for another process. On the hub it holds the commit, since a branch may move."""
        return self.address

    def resolved(self) -> "Location":
        """The one address that all names of this place share."""
        return self

    def map_concurrently(self, work: Callable[[T], R], items: Iterable[T], most: int = 32) -> list[R]:
        """The result for each item, of work that mostly waits for this store. Up to `most` wait together."""
        return [work(item) for item in items]

    # Reading

    def download(self, names: Iterable[str]) -> None:  # noqa: B027
        """Where files are read through a cache, bring in these of this folder together. Elsewhere `names` is unused."""

    @abstractmethod
    def info(self) -> FileInfo | None:
        """None unless this is a file."""

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """What this folder holds, in no order, but for files that are still being written. Nothing if it is none."""

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> bytes: ...

    @abstractmethod
    def map(self, scattered: bool = False) -> "NDArray[np.uint8]":
        """The whole file as a read-only array. `scattered` says that small pieces will be read, in no order."""

    def array(self, section: Section, scattered: bool = False, admit: Admit | None = None) -> "Items":
        """A read-only array, of which only the ranges that are used are read."""
        data = self.map(scattered)
        if admit:
            admit(self.info(), time.monotonic())  # after mapping, so that a change in between is seen
        return data[section.offset :][: section.items * section.dtype.itemsize].view(section.dtype)

    def snapshot(self, scattered: bool = False) -> "tuple[NDArray[np.uint8], FileInfo | None]":
        """The whole file, and what it was then."""
        return self.map(scattered), self.info()  # in this order, so that a change in between is seen

    def infos(self, names: Sequence[str], at_any_cost: bool = False) -> list[FileInfo | None]:
        """Of these files of this folder, or of as many of the first as can be looked at quickly."""
        return [(self / name).info() for name in names[: _MOST_LOOKED_AT // _datasets_opened.get()]]

    def can_move(self) -> bool:
        """Whether this folder can be given another name in one step."""
        return False

    def is_file(self) -> bool:
        return self.info() is not None

    def exists(self) -> bool:
        return self.is_file() or self.is_folder()

    def chunks(self) -> Iterator[bytes | memoryview]:
        start = 0
        while chunk := self.read(start, start + _CHUNK_BYTES):
            yield chunk
            start += len(chunk)

    # Writing

    def require_writable(self) -> None:  # noqa: B027
        """As far as the address shows."""

    @abstractmethod
    def writing(self, *, durable: bool = True, private: bool = False) -> AbstractContextManager[BinaryIO]:
        """A file that appears whole or not at all, in a folder that exists. Two writers cannot harm each other.

        A `durable` file outlasts a power cut. A `private` one may hold credentials, and is for its owner alone.
        """

    @abstractmethod
    def make_folder(self) -> None:
        """With its parents, unless it exists."""

    @abstractmethod
    def move_to(self, target: "Location") -> None:
        """Give a file or a folder another name in the same store, in place of a file or an empty folder."""

    def take_permissions_of(self, other: "Location") -> None:  # noqa: B027
        """Where the store has any."""

    @abstractmethod
    def flush(self) -> None:
        """Make a file, or the names in a folder, durable."""

    @abstractmethod
    def remove(self) -> None:
        """Remove a file, if there is one."""

    def remove_files(self, names: Iterable[str]) -> None:
        """Those of this folder's that exist."""
        for name in names:
            (self / name).remove()

    @abstractmethod
    def remove_if_empty(self) -> None:
        """Remove a folder, if there is one and it holds nothing."""

    @abstractmethod
    def remove_tree(self) -> None:
        """Remove all that can be removed of a file or a folder. A link goes, and what it leads to stays."""

    @abstractmethod
    def remove_unfinished(self) -> None:
        """Remove what writers that were killed have left below this folder."""

    def write(self, data: bytes, *, durable: bool = True, private: bool = False) -> None:
        with self.writing(durable=durable, private=private) as file:
            file.write(data)

    # Locking

    @abstractmethod
    def locked(self, timeout: float = 0) -> AbstractContextManager[None]:
        """Hold this folder against other processes, waiting `timeout` seconds for it. The lock dies with us."""

    @abstractmethod
    def is_locked(self) -> bool: ...
