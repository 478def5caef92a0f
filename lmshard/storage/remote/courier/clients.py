"""obstore's clients for one bucket, with the credentials that its provider's own tools would use."""

import threading
import time
from datetime import timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

from lmshard.storage.remote.courier.aws import Aws

Client = S3Store | GCSStore | AzureStore | HTTPStore

_YOUNG_SECONDS = 1.0  # credentials that were found so lately are not looked for again
_NEVER = timedelta(days=30)


class Clients:
    def __init__(self, root: str) -> None:
        self._root = root
        self._scheme, _, self._name = root.partition("://")
        self._lock = threading.RLock()
        self._by_timeout: dict[int, Client] = {}
        self._aws: Aws | None = None
        self._made = 0.0

    def answering_within(self, seconds: float) -> Client:
        """One that takes a longer silence for a stall, and tries nothing twice."""
        timeout = 1 << int(seconds - 1).bit_length()  # so that a few clients, and their connections, serve all
        with self._lock:
            if timeout not in self._by_timeout:
                self._by_timeout[timeout] = self._new(timeout, {"max_retries": 0})
                self._made = time.monotonic()
            return self._by_timeout[timeout]

    def retrying(self, timeout: int, patience: float) -> Client:
        """For an upload in parts, of which only the client can send one again."""
        return self._new(timeout, {"max_retries": 10_000, "retry_timeout": timedelta(seconds=min(patience, 86_400))})

    @property
    def aws(self) -> Aws | None:
        with self._lock:
            if self._scheme == "s3" and self._aws is None:
                self._aws = Aws()
            return self._aws

    def forget(self) -> None:
        with self._lock:
            self._by_timeout.clear()
            self._aws = None

    def forget_if_old(self) -> None:
        if time.monotonic() - self._made > _YOUNG_SECONDS:
            self.forget()

    def _new(self, timeout: int, retries: Any) -> Client:
        options: Any = {
            "timeout": _NEVER,
            "read_timeout": timedelta(seconds=timeout),
            "connect_timeout": timedelta(seconds=min(timeout, 30)),
            "allow_http": True,  # which is used only where a URL or an endpoint says http://
        }
        if aws := self.aws:
            return S3Store(self._name, client_options=options, retry_config=retries, **aws.settings())
        if self._scheme == "gs":
            return GCSStore(self._name, client_options=options, retry_config=retries)
        if self._scheme == "az":
            return AzureStore(self._name, client_options=options, retry_config=retries)
        return HTTPStore(self._root, client_options=options, retry_config=retries)
