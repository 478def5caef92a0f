"""A file that is being written to a store.

It is spooled, and sent in one request when it is complete. That leaves nothing behind if the writer is killed, and can
be repeated after any failure. Only a file too large for that is sent in parts, and a marker beside it then names it, so
that a later run can abandon the upload.
"""

import io
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, BinaryIO, cast

from lmshard.storage.remote.patience import StoreError, outage_seconds
from lmshard.storage.remote.reply import ask
from lmshard.storage.remote.wire import Errand, Verb

_IN_MEMORY_BYTES = 1 << 18
_SPOOL_BYTES = 768 << 20  # the most local disk that a file takes
_PART_BYTES = 256 << 20  # a store takes 10,000 parts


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
            ask(Errand(self._root, "put", self._marker, (name.encode(),))).wait()
        self._ask("extend", self._marker, self._sent, _PART_BYTES, outage_seconds(), file=self._spool)
        self._sent += self._spool.tell()
        self._spool.seek(0)
        self._spool.truncate()

    def finish(self) -> None:
        if self._marker:
            self._send_spool_as_parts()
            self._ask("finish", self._marker, self._sent)
            ask(Errand(self._root, "delete", "", ([self._marker],))).wait()
        elif isinstance(self._spool, io.BytesIO):
            self._ask("put", self._spool.getvalue())
        else:
            self._ask("put", file=self._spool)

    def abandon(self) -> None:
        if self._marker:
            with suppress(StoreError):  # the marker is left for the next run
                ask(Errand(self._root, "abandon", self._marker)).wait()

    def _ask(self, verb: Verb, *arguments: object, file: IO[bytes] | None = None) -> None:
        self._spool.flush()
        ask(Errand(self._root, verb, self._key, arguments), file).wait()

    def close(self) -> None:
        self._spool.close()


@contextmanager
def uploading(root: str, key: str) -> Iterator[BinaryIO]:
    with _Upload(root, key) as upload:
        try:
            yield cast(BinaryIO, upload)
            upload.finish()
        except BaseException:
            upload.abandon()
            raise


def upload_file(root: str, key: str, path: str) -> None:
    with open(path, "rb") as file:
        if 0 < os.fstat(file.fileno()).st_size <= _SPOOL_BYTES:
            ask(Errand(root, "put", key), file).wait()
        else:
            with uploading(root, key) as upload:
                shutil.copyfileobj(file, upload)
