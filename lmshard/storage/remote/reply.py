"""A request to a store that is under way."""

import errno
import time
from typing import IO, Any

from lmshard.storage.lock import LOCK
from lmshard.storage.remote.line import Slot, current_line
from lmshard.storage.remote.patience import StoreError, contact_with
from lmshard.storage.remote.wire import Answer, Errand

_TICK_SECONDS = 0.25
_MOST_COURIERS = 3  # that may die over one request


class Reply:
    """The request is sent at once, and cancelled if this is dropped. After a fork or a failure, it is sent again."""

    __slots__ = ("_file", "_request", "_slot")

    def __init__(self, request: Errand, file: IO[bytes] | None = None) -> None:
        self._request = request
        self._file = file
        self._slot: Slot | None = current_line().ask(request, file)

    @property
    def has_come(self) -> bool:
        return self._slot is not None and self._slot.answer is not None

    def wait(self) -> Slot:
        """The slot with its answer. Raises FileNotFoundError or StoreError."""
        try:
            slot = self._slot if self._slot and self._slot.answer else self._filled_slot()
            assert slot.answer
            self._raise_failure(slot.answer)
            contact_with(self._request.root).answered(was_troubled=False, is_listing=self._is_listing)
            return slot
        except BaseException as error:
            self.forget()
            if isinstance(error, KeyboardInterrupt):
                contact_with(self._request.root).give_up()
            raise

    def value(self) -> Any:
        answer = self.wait().answer
        assert answer
        return answer.value

    def forget(self) -> None:
        slot, self._slot = self._slot, None
        if slot and slot.answer is None and slot.line.is_open:
            slot.line.unwanted.append(slot.number)
            slot.line.cancel_unwanted()

    def _filled_slot(self) -> Slot:
        for _ in range(_MOST_COURIERS + 1):
            line = current_line()
            slot = self._slot
            if slot is None or (slot.line is not line and slot.answer is None):
                slot = self._slot = line.ask(self._request, self._file)
            self._wait_on(slot)
            if slot.answer:
                return slot
        raise StoreError(
            f"The process that makes the requests to {self._request.root} keeps dying. Check that `import obstore` "
            "works, and that memory has not run out."
        )

    def _wait_on(self, slot: Slot) -> None:
        """Until the answer comes, or the line breaks."""
        line, root = slot.line, self._request.root
        contact = contact_with(root)
        began = time.monotonic()
        was_troubled = False
        while line.is_open:
            line.receive(_TICK_SECONDS, lambda: slot.answer is not None)
            if slot.answer:
                contact.answered(was_troubled, self._is_listing)
                return
            trouble = slot.trouble
            when, latest = line.troubles.get(root, (0, None))
            if trouble is None and when > began + _TICK_SECONDS:  # it may be queued behind others that are failing
                trouble = latest
            if trouble:
                was_troubled = True
                line.pass_on_settings()
                contact.bear(trouble, self._address, began, self._is_listing)

    @property
    def _is_listing(self) -> bool:
        return self._request.verb in ("folder", "tree")

    @property
    def _address(self) -> str:
        """For messages. A claim goes by its folder."""
        return f"{self._request.root}/{self._request.key}".removesuffix(LOCK).rstrip("/")

    def _raise_failure(self, answer: Answer) -> None:
        if answer.failure is None:
            return
        if answer.failure.kind == "missing":
            raise FileNotFoundError(errno.ENOENT, "No such file", self._address)
        raise StoreError(f"{self._address}: {answer.failure.cause}.")


def ask(request: Errand, file: IO[bytes] | None = None) -> Reply:
    """With the credentials that the environment holds now."""
    current_line().pass_on_settings()
    return Reply(request, file)


def collect_answers() -> None:
    """Those that have come, without waiting for any."""
    current_line().receive(0, lambda: False)
