"""One attempt at each kind of request. All but those of an upload in parts can be repeated."""

import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import obstore

from lmshard.storage.info import FileInfo
from lmshard.storage.remote.courier.beat import Claim
from lmshard.storage.remote.courier.clients import Client, Clients
from lmshard.storage.remote.courier.failures import Failed, failure_of, status_of
from lmshard.storage.remote.courier.meta import info_of
from lmshard.storage.remote.wire import Errand, Failure, Holder, Listing

_STALL_SECONDS = 4  # of silence, on a first attempt
_SLOW_STALL_SECONDS = 32  # for what takes a store some work
_MOST_DOUBLINGS = 2
_SLOWEST_BYTES_A_SECOND = 1 << 20  # a store is silent until it has taken or copied a whole file
_CHANGES = ("put", "copy", "delete", "extend", "finish", "abandon")
_PARTS_AT_ONCE = 2
_SLICE_BYTES = 8 << 20


class Body(NamedTuple):
    data: memoryview
    info: FileInfo


class _PartedUpload:
    def __init__(self, writer: Any) -> None:
        self.writer = writer
        self.size = 0


class Bucket:
    """Each method that a `Verb` names takes the attempt's number, the key, and the request's arguments."""

    def __init__(self, root: str, report: Callable[[Failure], None]) -> None:
        self._root = root
        self._report = report
        self.clients = Clients(root)
        self._claims: dict[str, Claim] = {}
        self._uploads: dict[str, _PartedUpload] = {}  # by marker

    def perform(self, request: Errand, attempt: int) -> object:
        if request.verb in _CHANGES:
            for claim in list(self._claims.values()):
                claim.require_held()
        return getattr(self, request.verb)(attempt, request.key, *request.arguments)

    def _client(self, attempt: int, seconds: float = _STALL_SECONDS, size: int = 0) -> Client:
        seconds += size // _SLOWEST_BYTES_A_SECOND
        return self.clients.answering_within(seconds * 2 ** min(attempt, _MOST_DOUBLINGS))

    # Reading

    def head(self, attempt: int, key: str) -> FileInfo:
        return info_of(obstore.head(self._client(attempt), key))

    def get(self, attempt: int, key: str, start: int, stop: int | None) -> Body:
        options: Any = {"range": {"offset": start} if stop is None else (start, stop)}
        try:
            result = obstore.get(self._client(attempt), key, options=options if start or stop else None)
        except Exception as error:
            if status_of(error) != 416:
                raise
            info = self.head(attempt, key)
            if info.size > start:
                raise Failed(Failure("passing", "it changed between two requests")) from None
            return Body(memoryview(b""), info)
        info = info_of(result.meta)
        data = memoryview(result.bytes())
        if len(data) != min(info.size, stop or info.size) - start:
            raise Failed(Failure("passing", "its answer was cut short"))
        return Body(data, info)

    def folder(self, attempt: int, key: str) -> Listing:
        found = obstore.list_with_delimiter(self._client(attempt, _SLOW_STALL_SECONDS if attempt else 8), key or None)
        files = {_below(key, meta["path"]): info_of(meta) for meta in found["objects"]}
        files.pop("", None)  # consoles mark a folder with an empty object
        return Listing(files, [_below(key, path) for path in found["common_prefixes"]])

    def tree(self, attempt: int, key: str) -> list[str]:
        pages = obstore.list(self._client(attempt, _SLOW_STALL_SECONDS), key or None, chunk_size=1000)
        return list(filter(None, (_below(key, meta["path"]) for page in pages for meta in page)))

    # Writing

    def put(self, attempt: int, key: str, content: bytes | int) -> None:
        """`content` may be a file's descriptor."""
        data = memoryview(content) if isinstance(content, bytes) else _mapped(content)
        obstore.put(self._client(attempt, size=len(data)), key, iter([data]), use_multipart=False)

    def copy(self, attempt: int, key: str, target: str, size: int) -> None:
        obstore.copy(self._client(attempt, _SLOW_STALL_SECONDS, size), key, target)

    def delete(self, attempt: int, folder: str, keys: list[str]) -> None:
        client = self._client(attempt, _STALL_SECONDS if len(keys) == 1 else _SLOW_STALL_SECONDS)
        try:
            obstore.delete(client, keys)
        except FileNotFoundError:  # of which S3 says nothing, and other stores stop at the first
            for key in keys:
                with suppress(FileNotFoundError):
                    obstore.delete(client, key)

    def extend(self, attempt: int, key: str, marker: str, sent: int, part: int, patience: float, file: int) -> None:
        if not sent:
            client = self.clients.retrying(part // _SLOWEST_BYTES_A_SECOND + _SLOW_STALL_SECONDS, patience)
            writer = obstore.open_writer(client, key, buffer_size=part, max_concurrency=_PARTS_AT_ONCE)
            self._uploads[marker] = _PartedUpload(writer)

        def send(upload: _PartedUpload) -> None:
            while data := os.pread(file, _SLICE_BYTES, upload.size - sent):
                upload.size += upload.writer.write(data)

        self._go_on_with(marker, sent, send)

    def finish(self, attempt: int, key: str, marker: str, sent: int) -> None:
        self._go_on_with(marker, sent, lambda upload: upload.writer.close())
        del self._uploads[marker]

    def _go_on_with(self, marker: str, sent: int, step: Callable[[_PartedUpload], None]) -> None:
        upload = self._uploads.get(marker)
        try:
            if upload is None or upload.size != sent:
                raise Failed(Failure("refused", "the process that was sending it died"))
            step(upload)
        except Exception as error:
            cause = failure_of(error, self._root).cause
            raise Failed(Failure("refused", f"its upload broke off ({cause}). Run the same command again")) from None

    def abandon(self, attempt: int, marker: str) -> None:
        """Only S3 keeps the parts of an unfinished upload where a client can remove them."""
        self._uploads.pop(marker, None)
        with suppress(FileNotFoundError):
            name = bytes(self.get(attempt, marker, 0, None).data).decode(errors="replace")
            if aws := self.clients.aws:
                folder, slash, _ = marker.rpartition("/")
                aws.abort_uploads(self._root.partition("://")[2], f"{folder}{slash}{name}")
            self.delete(attempt, "", [marker])

    # Claims

    def claim(self, attempt: int, key: str, owner: str, lapsed: str | None) -> Holder | None:
        claim = Claim(self.clients, key, owner)
        holder = claim.take(lapsed)
        if holder is None:
            self._keep(claim)
        return holder

    def keep_claim(self, key: str, owner: str) -> None:
        self._keep(Claim(self.clients, key, owner))

    def _keep(self, claim: Claim) -> None:
        self._claims[claim.owner] = claim
        claim.keep_alive(self._note_failed_beat)

    def _note_failed_beat(self, error: BaseException) -> None:
        failure = failure_of(error, self._root)
        if failure.kind == "denied":
            self.clients.forget_if_old()
        if failure.is_retried:
            self._report(failure)

    def release(self, attempt: int, key: str, owner: str) -> None:
        claim = self._claims.pop(owner, None) or Claim(self.clients, key, owner)
        claim.release()

    def release_claims(self) -> None:
        for claim in list(self._claims.values()):
            claim.release()


def _below(folder: str, path: str) -> str:
    return path.removeprefix(folder).lstrip("/")


def _mapped(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ))
