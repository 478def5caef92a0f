"""Keep a claim alive, and know when it has been lost. ../claim.py describes claims."""

import json
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import obstore
from obstore.exceptions import AlreadyExistsError, PreconditionError

from lmshard.storage.remote.courier.clients import Clients
from lmshard.storage.remote.courier.failures import Failed
from lmshard.storage.remote.courier.meta import info_of
from lmshard.storage.remote.wire import CLAIM_BEAT_SECONDS, CLAIM_LAPSE_SECONDS, Failure, Holder

_TIMEOUT_SECONDS = 4
_LOST = "another run has taken this folder over, since this one was silent for too long. Let that one finish"


class Claim:
    def __init__(self, clients: Clients, key: str, owner: str) -> None:
        self._clients = clients
        self._key = key
        self.owner = owner
        self._written: Any = None  # identifies the version that we wrote last
        self._renewed = 0.0  # by the wall clock, which goes on while a machine is suspended
        self._is_lost = False
        self._is_released = threading.Event()
        self._lock = threading.RLock()

    def take(self, lapsed: str | None) -> Holder | None:
        """None if it is ours now. Another's is taken over if it still has the version that has `lapsed`."""
        if self._write("create"):
            return None
        found = self._read()
        if found is None:
            raise Failed(Failure("passing", "its claim came and went"))
        holder, version = found
        is_free = holder.owner == self.owner or holder.info.version == lapsed  # our own, if an answer went astray
        return None if is_free and self._write(version) else holder

    def keep_alive(self, on_error: Callable[[BaseException], None]) -> None:
        def beat() -> None:
            while not self._is_released.wait(CLAIM_BEAT_SECONDS) and not self._is_lost:
                try:
                    self._renew()
                except Exception as error:
                    on_error(error)

        threading.Thread(target=beat, daemon=True).start()

    def require_held(self) -> None:
        """Call before each change to the store."""
        if not self._is_fresh:
            self._renew()
        if self._is_lost:
            raise Failed(Failure("refused", _LOST))

    def release(self) -> None:
        self._is_released.set()
        with self._lock:
            found = self._read()
            if found and found[0].owner == self.owner:
                obstore.delete(self._clients.answering_within(_TIMEOUT_SECONDS), self._key)

    @property
    def _is_fresh(self) -> bool:
        return 0 <= time.time() - self._renewed < CLAIM_LAPSE_SECONDS / 2

    def _renew(self) -> None:
        with self._lock:
            if self._is_lost or self._is_released.is_set():
                return
            # A stale claim is read first: MinIO lets a conditional write create an object that has been removed.
            if self._is_fresh and self._write(self._written):
                return
            found = self._read()
            if found is None or found[0].owner != self.owner:
                self._is_lost = True
            elif not self._write(found[1]):
                raise Failed(Failure("passing", "its claim is contested"))

    def _write(self, condition: Any) -> bool:
        began = time.time()
        content = json.dumps({"owner": self.owner, "beat": uuid.uuid4().hex}).encode()
        try:
            client = self._clients.answering_within(_TIMEOUT_SECONDS)
            self._written = _condition(obstore.put(client, self._key, content, mode=condition))
        except (AlreadyExistsError, PreconditionError):
            return False
        self._renewed = began
        return True

    def _read(self) -> tuple[Holder, Any] | None:
        """Who holds it, and the condition under which to write over that."""
        try:
            result = obstore.get(self._clients.answering_within(_TIMEOUT_SECONDS), self._key)
        except FileNotFoundError:
            return None
        meta = result.meta
        try:
            owner = str(json.loads(bytes(result.bytes()))["owner"])
        except (ValueError, KeyError, TypeError):  # such as the empty lock file of a local run that was uploaded
            owner = "unknown ()"
        return Holder(owner, info_of(meta)), _condition(meta)


def _condition(written: Any) -> dict[str, str]:
    """For a write that succeeds only while the object is still this one."""
    return {name: written[name] for name in ("e_tag", "version") if written[name]}
