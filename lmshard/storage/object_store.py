"""A `Location` in an object store, or on a web server. Its requests are made by the I/O worker.

A folder is no more than the start of some files' names. A file is moved by a copy, and a folder is locked by a lease.
"""

import contextvars
import io
import itertools
import os
import re
import shutil
import socket
import tempfile
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, Any, BinaryIO, TypeVar, cast
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from lmshard.errors import LmshardError
from lmshard.storage import WEB_SCHEMES
from lmshard.storage.arrays import REQUEST_BYTES, REQUESTS_AHEAD, Array, LazyArray, ahead
from lmshard.storage.connection import (
    LEASE_EXPIRY_SECONDS,
    LEASE_HEARTBEAT_SECONDS,
    TIMEOUT_VARIABLE,
    Future,
    ObjectInfo,
    Request,
    ask,
    current_connection,
    held_leases,
    outage_seconds,
    report,
)
from lmshard.storage.local import LOCK, is_temporary
from lmshard.storage.location import (
    Admit,
    Denied,
    FileInfo,
    Location,
    Section,
    StoreError,
    waiting_out_outages,
)

T = TypeVar("T")
R = TypeVar("R")

_BUCKET = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9._-]*")
_HOST = re.compile(r"([a-zA-Z0-9][a-zA-Z0-9._-]*|\[[0-9a-fA-F:.]+\])(:\d{1,5})?")
_CONTROL_OR_SURROGATE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")

_MOST_LISTED = 2000  # a larger folder would hold up a loader's first batch
_MOST_ASKED_FOR = 200  # one by one, where there is no listing
_LARGEST_COPY = 5 << 30  # that S3 makes in one request
_KEYS_A_REQUEST = 1000

_LOOK_SECONDS = 0.5
_SURELY_DEAD_SECONDS = 3600  # beyond any difference of clocks that a store accepts

_IN_MEMORY_BYTES = 1 << 18
_SPOOL_BYTES = 768 << 20  # the most local disk that a file takes
_PART_BYTES = 256 << 20  # a store takes 10,000 parts
_MOST_BYTES = 768 << 20  # of local copies, for all workers together


class RemoteLocation(Location):
    __slots__ = ()
    is_remote = True

    @classmethod
    def at(cls, url: str) -> "RemoteLocation":
        return cls(_normalized(url))

    @classmethod
    def of_key(cls, root: str, key: str) -> "RemoteLocation":
        """Any key, as it is written. An input's may hold what a dataset's URL may not."""
        root = _normalized(root)
        if "//" in f"/{key}".rstrip("/"):  # it is another key than that with one slash, and obstore cannot name it
            raise LmshardError(f"{root}/{key} holds a doubled slash. Write one, or rename an object that has two.")
        return cls(f"{root}/{key}".rstrip("/"))

    def __truediv__(self, name: str) -> "RemoteLocation":
        return RemoteLocation(f"{self.address}/{name}")

    @property
    def parent(self) -> Location:
        return super().parent if _root_and_key(self.address)[1] else self

    @property
    def _is_web(self) -> bool:
        return self.address.partition(":")[0] in WEB_SCHEMES

    def _request(self, verb: str, *arguments: object) -> Request:
        root, key = _root_and_key(self.address)
        return Request(root, verb, key, arguments)

    def _ask(self, verb: str, *arguments: object) -> Any:
        return ask(self._request(verb, *arguments))

    def map_concurrently(self, work: Callable[[T], R], items: Iterable[T], most: int = 32) -> list[R]:
        context = contextvars.copy_context()
        waiting = iter(items)
        results = []
        pool = ThreadPoolExecutor(most, "lmshard-requests")
        try:
            started = deque(pool.submit(context.copy().run, work, item) for item in itertools.islice(waiting, 2 * most))
            while started:
                results.append(started.popleft().result())
                started.extend(pool.submit(context.copy().run, work, item) for item in itertools.islice(waiting, 1))
        except KeyboardInterrupt:
            pool.shutdown(wait=False, cancel_futures=True)  # they may be waiting out an outage
            raise
        except BaseException:
            pool.shutdown(cancel_futures=True)
            raise
        pool.shutdown()
        return results

    # Reading

    def head(self) -> ObjectInfo | None:
        with suppress(FileNotFoundError):
            return self._ask("head") if _root_and_key(self.address)[1] else None
        return None

    def info(self) -> FileInfo | None:
        found = self.head()
        return found.file_info if found else None

    def listing(self) -> tuple[dict[str, ObjectInfo], list[str]]:
        """The files and the folders in this folder."""
        return ({}, []) if self._is_web else self._ask("folder")

    def tree(self) -> dict[str, ObjectInfo]:
        """All objects below this folder, by their paths from it."""
        return dict(self._ask("tree"))

    def infos(self, names: Sequence[str], at_any_cost: bool = False) -> list[FileInfo | None]:
        if len(names) > _MOST_LISTED and not at_any_cost:
            return []
        if not self._is_web:
            with suppress(Denied):  # a reader need not be allowed to list
                files, _ = self.listing()
                return [files[name].file_info if name in files else None for name in names]
        return self.map_concurrently(lambda name: (self / name).info(), names) if len(names) <= _MOST_ASKED_FOR else []

    def is_folder(self) -> bool:
        return any(self.listing())

    def names(self) -> list[str]:
        files, folders = self.listing()
        return [name for name in {*files, *folders} if not is_temporary(name)]

    def fetch(self, start: int, stop: int) -> Future:
        """Begin to read. The answer is the bytes, none if they lie past the end, and the file's ObjectInfo."""
        return Future(self._request("get", start, stop))

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return b"" if stop is not None and stop <= start else bytes(self._ask("get", start, stop)[0])

    def pieces(self, start: int, stop: int) -> Iterator[tuple[bytes, ObjectInfo]]:
        """A long range, fetched a few pieces at a time. Each comes with what the file was when it was read."""
        futures = (self.fetch(at, min(stop, at + REQUEST_BYTES)) for at in range(start, stop, REQUEST_BYTES))
        return (future.result().value for future in ahead(futures, REQUESTS_AHEAD))

    def _whole(self) -> Iterator[tuple[bytes, ObjectInfo]]:
        """In at least one piece, all of one version."""
        data, first = self._ask("get", 0, REQUEST_BYTES)
        yield data, first
        for data, info in self.pieces(REQUEST_BYTES, first.size):
            if info.file_info.version != first.file_info.version:
                raise StoreError(f"{self} was replaced while it was being read. Run the command again.")
            yield data, info

    def chunks(self) -> Iterator[bytes | memoryview]:
        return (data for data, _ in self._whole())

    def array(self, section: Section, scattered: bool = False, admit: Admit | None = None) -> LazyArray:
        return _RemoteArray(self, section, admit)

    def snapshot(self, scattered: bool = False) -> tuple[NDArray[np.uint8], FileInfo]:
        pieces = self._whole()
        first, info = next(pieces)
        data = np.empty(info.size, np.uint8)
        for number, (piece, _) in enumerate(itertools.chain([(first, info)], pieces)):
            data.data[number * REQUEST_BYTES : (number + 1) * REQUEST_BYTES] = piece
        data.flags.writeable = False
        return data, info.file_info

    def map(self, scattered: bool = False) -> NDArray[np.uint8]:
        return self.snapshot()[0]

    # Writing

    def require_writable(self) -> None:
        if self._is_web:
            raise LmshardError(f"{self} can only be read. Write to a folder, or to an s3://, gs:// or az:// URL.")

    def writing(self, *, durable: bool = True, private: bool = False) -> AbstractContextManager[BinaryIO]:
        assert not private, "whoever can read a bucket can read all of it"
        self.require_writable()
        return _uploading(*_root_and_key(self.address))

    def make_folder(self) -> None:
        self.require_writable()

    def move_to(self, target: Location) -> None:
        """Files only. A kill may leave both names."""
        info = self.head()
        if info and info.size <= _LARGEST_COPY:
            self._ask("copy", _root_and_key(target.address)[1], info)
            if self.address.startswith("az://"):
                _await_copy(target, info.size)
        else:
            with target.writing() as file:
                file.writelines(self.chunks())
        self.remove()

    def flush(self) -> None:
        """What a store has taken is durable."""

    def remove(self) -> None:
        self.parent.remove_files([self.name])

    def remove_files(self, names: Iterable[str]) -> None:
        keys = [_root_and_key(f"{self}/{name}")[1] for name in names]
        for first in range(0, len(keys), _KEYS_A_REQUEST):
            self._ask("delete", keys[first : first + _KEYS_A_REQUEST])

    def remove_if_empty(self) -> None:
        """An empty folder does not exist."""

    def remove_tree(self) -> None:
        names = self.tree()
        self._abandon_uploads(names)
        self.remove_files(names)

    def remove_unfinished(self) -> None:
        self._abandon_uploads(self.tree())

    def _abandon_uploads(self, names: Iterable[str]) -> None:
        for name in names:
            if is_temporary(name.rpartition("/")[2]):
                (self / name)._ask("abandon")

    # Locking

    def locked(self, timeout: float = 0) -> AbstractContextManager[None]:
        self.require_writable()
        try:
            self.listing()
        except Denied as error:
            raise Denied(f"{error} This command must list and write there.") from None
        return _leased(self.address, timeout)

    def is_locked(self) -> bool:
        info = (self / LOCK).info()
        return info is not None and time.time() - info.modified < LEASE_EXPIRY_SECONDS


def _await_copy(target: Location, size: int) -> None:
    """Azure may answer before it has copied. obstore hides the copy's status, but the target is empty until it ends."""
    began = time.monotonic()
    while (info := target.info()) is None or info.size != size:
        waited = time.monotonic() - began
        if waited >= outage_seconds():
            raise StoreError(
                f"The store has not finished copying to {target} after {waited:.0f} s. Nothing is lost: run the same "
                f"command again. {TIMEOUT_VARIABLE} sets the seconds to wait."
            )
        time.sleep(min(0.05 + waited / 4, 5))


class _RemoteArray(LazyArray):
    def __init__(self, file: RemoteLocation, section: Section, admit: Admit | None) -> None:
        self.dtype, self._offset, self._count = section
        self._file, self._admit = file, admit

    def __len__(self) -> int:
        return self._count

    def request(self, start: int, stop: int) -> "_PendingItems":
        size = self.dtype.itemsize
        future = self._file.fetch(self._offset + start * size, self._offset + min(stop, len(self)) * size)
        return _PendingItems(future, self.dtype, self._admit)


class _PendingItems:
    __slots__ = ("_admit", "_dtype", "_future", "_items")

    def __init__(self, future: Future, dtype: np.dtype[Any], admit: Admit | None) -> None:
        self._future, self._dtype = future, dtype
        self._admit: Admit = admit or (lambda info, when: None)
        self._items: Array | None = None

    @property
    def is_ready(self) -> bool:
        return self._future.answer is not None

    def items(self) -> Array:
        if self._items is None:
            with waiting_out_outages():
                self._items = np.frombuffer(self._admitted_bytes(), self._dtype)
        return self._items

    def _admitted_bytes(self) -> Any:
        try:
            (data, info), arrived = self._future.result()
        except FileNotFoundError:
            self._admit(None, time.monotonic())
            raise
        try:
            self._admit(info.file_info, arrived)
        except BaseException:
            self._future.cancel()  # so that the next call fetches them again
            raise
        return data


# The URLs at which a dataset may lie.


def _normalized(url: str) -> str:
    """With a lower-case scheme, and no doubled or final slash. No refusal quotes the URL, which may hold a secret."""
    scheme, _, rest = url.partition("://")
    scheme = scheme.lower()
    is_web = scheme in WEB_SCHEMES
    authority, *names = rest.split("/")
    has_query = "?" in rest and (is_web or "=" in rest.partition("?")[2])
    if has_query or "@" in authority or (":" in authority and "@" in rest and not is_web):
        raise LmshardError(
            f"This {scheme}:// URL holds credentials or a query, which would reach logs and saved states. Name the "
            "dataset without them, by s3://, gs:// or az://, and give the credentials in the environment."
        )
    if not (_HOST if is_web else _BUCKET).fullmatch(authority):
        form = "HOST" if is_web else "BUCKET"
        raise LmshardError(f"This {scheme}:// URL names no valid {form.lower()}. Write {scheme}://{form}/FOLDER.")
    names = [name for name in names if name]
    if "." in names or ".." in names or _CONTROL_OR_SURROGATE.search(rest):
        raise LmshardError(f"This {scheme}:// URL holds '.', '..' or a control character. Spell its path out.")
    return "/".join([f"{scheme}://{authority}", *names])


def _root_and_key(address: str) -> tuple[str, str]:
    scheme, _, rest = address.partition("://")
    authority, _, key = rest.partition("/")
    return f"{scheme}://{authority}", unquote(key) if scheme in WEB_SCHEMES else key


# One driver at a time on a folder in a store.
#
# A lease is an object that is created only if there is none. Its holder's I/O worker rewrites it every few seconds, and
# removes it when the holder ends, however that happens. If the whole machine dies, the object stops changing. A second
# run watches it, so no two clocks are compared.


@contextmanager
def _leased(folder: str, timeout: float) -> Iterator[None]:
    root, key = _root_and_key(f"{folder}/{LOCK}")
    owner = f"{socket.gethostname()}, process {os.getpid()} ({uuid.uuid4().hex})"
    try:
        _take_lease(folder, key, owner, timeout)
    except Denied as error:
        raise Denied(f"{error} This command must write there.") from None
    held_leases.add((root, key, owner))
    try:
        with waiting_out_outages():
            yield
    finally:
        held_leases.discard((root, key, owner))
        with suppress(StoreError):  # it expires then
            ask(Request(root, "release", key, (owner,)))


def _take_lease(folder: str, key: str, owner: str, timeout: float) -> None:
    root, folder_key = _root_and_key(folder)
    deadline = time.monotonic() + timeout
    watched = expired = None  # versions of the other's lease
    looks = 0  # that found it unchanged. They count in place of seconds, which would pass in an outage too.
    while taken := ask(Request(root, "lease", folder_key, (key, owner, expired))):
        holder, info = taken
        who = holder.rpartition(" (")[0]
        if watched not in (None, info) and time.monotonic() >= deadline:
            raise LmshardError(
                f"Another run is already writing to {folder} ({who}). Wait for it, or choose another -o."
            )
        looks = looks + 1 if info == watched else 0
        watched = info
        if looks * _LOOK_SECONDS == 2 * LEASE_HEARTBEAT_SECONDS:
            report(
                f"The run that leased {folder} ({who}) shows no sign of life. Its lease expires in "
                f"{LEASE_EXPIRY_SECONDS - looks * _LOOK_SECONDS:.0f} s, and this run then goes on."
            )
        is_old = time.time() - info.modified > _SURELY_DEAD_SECONDS + outage_seconds()
        expired = watched if is_old or looks * _LOOK_SECONDS >= LEASE_EXPIRY_SECONDS else None
        time.sleep(_LOOK_SECONDS)


# A file that is being written to a store.
#
# It is spooled, and sent in one request when it is complete. That leaves nothing behind if the writer is killed, and
# can be repeated after any failure. Only a file too large for that is sent in parts, and a marker beside it then names
# it, so that a later run can abandon the upload.


class _Upload(io.RawIOBase):
    def __init__(self, root: str, key: str) -> None:
        self._root, self._key = root, key
        self._spool: IO[bytes] = io.BytesIO()
        self._sent = 0
        self._marker: str | None = None  # its key, once parts are being sent

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._sent + self._spool.tell()

    def write(self, data: Any, /) -> int:
        view = memoryview(data)
        size = view.nbytes
        rest = view.cast("B") if size else memoryview(b"")
        if isinstance(self._spool, io.BytesIO) and self._spool.tell() + size > _IN_MEMORY_BYTES:
            held = self._spool.getvalue()
            self._spool = tempfile.TemporaryFile()  # noqa: SIM115
            self._spool.write(held)
        while len(rest) > (room := _SPOOL_BYTES - self._spool.tell()):
            self._spool.write(rest[:room])
            rest = rest[room:]
            self._send_spool_as_parts()
        self._spool.write(rest)
        return size

    def _send_spool_as_parts(self) -> None:
        if self._marker is None:
            folder, slash, name = self._key.rpartition("/")
            self._marker = f"{folder}{slash}.{uuid.uuid4().hex}.tmp"
            ask(Request(self._root, "put", self._marker, (name.encode(),)))
        self._ask("extend", self._marker, self._sent, _PART_BYTES, outage_seconds(), file=self._spool)
        self._sent += self._spool.tell()
        self._spool.seek(0)
        self._spool.truncate()

    def finish(self) -> None:
        if self._marker:
            self._send_spool_as_parts()
            self._ask("finish", self._marker, self._sent)
            ask(Request(self._root, "delete", "", ([self._marker],)))
        elif isinstance(self._spool, io.BytesIO):
            self._ask("put", self._spool.getvalue())
        else:
            self._ask("put", file=self._spool)

    def abandon(self) -> None:
        if self._marker:
            with suppress(StoreError):  # the marker is left for the next run
                ask(Request(self._root, "abandon", self._marker))

    def _ask(self, verb: str, *arguments: object, file: IO[bytes] | None = None) -> None:
        self._spool.flush()
        ask(Request(self._root, verb, self._key, arguments), file)

    def close(self) -> None:
        self._spool.close()


@contextmanager
def _uploading(root: str, key: str) -> Iterator[BinaryIO]:
    with _Upload(root, key) as upload:
        try:
            yield cast(BinaryIO, upload)
            upload.finish()
        except BaseException:
            upload.abandon()
            raise


def _upload_file(root: str, key: str, path: str) -> None:
    with open(path, "rb") as file:
        if 0 < os.fstat(file.fileno()).st_size <= _SPOOL_BYTES:
            ask(Request(root, "put", key), file)
        else:
            with _uploading(root, key) as upload:
                shutil.copyfileobj(file, upload)


# Local copies of some files that a run has sent to a store, so that it need not fetch them back.


@contextmanager
def folder_for_copies() -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="lmshard-", ignore_cleanup_errors=True) as folder:
        current_connection().send("remove_at_the_end", folder)  # even if we are killed
        yield folder


@contextmanager
def writing_with_copy(file: Location, copy: Location) -> Iterator[BinaryIO]:
    """The copy is made only while its folder has room."""
    copy.remove()
    infos = ((copy.parent / name).info() for name in copy.parent.names())
    if sum(info.size for info in infos if info) >= _MOST_BYTES:
        with file.writing() as stream:
            yield stream
        return
    with copy.writing(durable=False) as stream:
        yield stream
    _upload_file(*_root_and_key(file.address), copy.address)
