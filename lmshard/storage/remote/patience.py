"""How long to wait for a store that fails, and what to say meanwhile.

A store that does not answer at the start is most likely misnamed, and the user should hear that soon. Once work is
under way, an outage is waited out.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lmshard.errors import LmshardError, warn
from lmshard.storage.remote.wire import Failure

PATIENCE_VARIABLE = "LMSHARD_STORE_PATIENCE"
_OUTAGE_SECONDS = 900.0
_AT_THE_START_SECONDS = 12.0
_FIRST_REPORT_SECONDS, _LATER_REPORT_SECONDS = 2, 60

_is_under_way: ContextVar[bool] = ContextVar("is_under_way", default=False)
_report: Callable[[str], None] = warn


class StoreError(LmshardError):
    """The store failed or refused. It says nothing about the dataset."""


class Denied(StoreError):
    pass


@contextmanager
def waiting_out_outages(wanted: bool = True) -> Iterator[None]:
    token = _is_under_way.set(wanted)
    try:
        yield
    finally:
        _is_under_way.reset(token)


def report_outages_to(report: Callable[[str], None]) -> None:
    """In place of Python's warnings."""
    global _report
    _report = report


def report(message: str) -> None:
    _report(message)


def outage_seconds() -> float:
    text = os.environ.get(PATIENCE_VARIABLE) or str(_OUTAGE_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise LmshardError(f"{PATIENCE_VARIABLE} is {text!r:.40}. Set it to a number of seconds.")
    return seconds


class Contact:
    """How one store has been answering this process."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._has_answered = False
        self._has_listed = False
        self._is_given_up = False  # so that cleaning up does not wait all over again
        self._reported_outage: float | None = None  # when it began
        self._next_report = 0.0

    def answered(self, was_troubled: bool, is_listing: bool) -> None:
        self._has_answered = True
        self._has_listed |= is_listing
        self._is_given_up = False
        began = self._reported_outage
        if was_troubled and began is not None:
            self._reported_outage, self._next_report = None, 0
            report(f"{self._root} answers again, after {time.monotonic() - began:.0f} s. Nothing was lost.")

    def give_up(self) -> None:
        self._is_given_up = True

    def bear(self, failure: Failure, address: str, since: float, is_listing: bool) -> None:
        """Call now and then while a request keeps failing. Raises when it is time to give up."""
        now = time.monotonic()
        is_under_way = _is_under_way.get()
        was_allowed = self._has_listed if is_listing else self._has_answered  # to list is a right of its own
        if failure.kind == "denied" and not (is_under_way and was_allowed):
            raise _denied(address, failure)
        patience = outage_seconds() if is_under_way else min(outage_seconds(), _AT_THE_START_SECONDS)
        if self._is_given_up:
            patience = min(patience, _FIRST_REPORT_SECONDS)
        if now - since >= patience or not threading.main_thread().is_alive():
            self.give_up()
            raise _denied(address, failure) if failure.kind == "denied" else self._gone(failure, now - since)
        if is_under_way and now - since >= _FIRST_REPORT_SECONDS and now >= self._next_report:
            self._next_report = now + _LATER_REPORT_SECONDS
            self._reported_outage = self._reported_outage or since
            report(
                f"{self._root} is failing ({failure.cause}). Trying again for up to {patience - (now - since):.0f} s "
                f"more, since {time.strftime('%X', time.localtime(time.time() - (now - since)))}."
            )

    def _gone(self, failure: Failure, seconds: float) -> StoreError:
        remedy = "Check the address, the endpoint and the network"
        if _is_under_way.get():
            remedy = f"Go on when it is back: nothing is lost. {PATIENCE_VARIABLE} sets the seconds to wait"
        return StoreError(f"Cannot reach {self._root} ({failure.cause}), after trying for {seconds:.0f} s. {remedy}.")


def _denied(address: str, failure: Failure) -> Denied:
    return Denied(f"Access to {address} is denied ({failure.cause}). Check the credentials, and what they allow.")


_contacts: dict[str, Contact] = {}


def contact_with(root: str) -> Contact:
    return _contacts.get(root) or _contacts.setdefault(root, Contact(root))
