"""When to try a request for a remote input again, and when to give up."""

from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import urlsplit

from lmshard.inputs.batches import Unreachable
from lmshard.storage.backoff import RateLimit, backoff, pause

T = TypeVar("T")

ATTEMPTS = 7


class Transient(Exception):
    """A failure that may pass."""


class RateLimited(Transient):
    """A 429. The server is healthy, so this uses up no attempt."""

    def __init__(self, response: Any) -> None:
        super().__init__(f"HTTP 429 Too Many Requests from {urlsplit(str(response.url)).hostname}")
        self.headers = response.headers


class Changed(Unreachable):
    """No further attempt can give the rest of the file that was begun."""

    def __init__(self) -> None:
        super().__init__("the file changed on the server during the run. Run the command again")


class NotFound(Unreachable):
    def __init__(self) -> None:
        super().__init__("not found (404). Check the address")


class Retries:
    """Counts the failures since the last progress."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._failures = 0
        self._rate_limit = RateLimit()

    def wait(self, error: Transient) -> None:
        """Sleep until the next attempt, or raise if there is to be none."""
        if not isinstance(error, RateLimited):
            self._failures += 1
            if self._failures >= ATTEMPTS:
                raise given_up(str(error))
            pause(str(error), backoff(self._failures))
        elif self._rate_limit.has_lasted_too_long:
            raise Unreachable(
                f"gave up after {self._rate_limit.seconds / 60:.0f} minutes of {error}. Run the same command later to "
                "resume; the hub allows more requests with HF_TOKEN"
            )
        else:
            self._rate_limit.wait(str(error), error.headers)


def given_up(cause: str) -> Unreachable:
    return Unreachable(f"gave up after {ATTEMPTS} attempts: {cause}. Run the same command again to resume")


def retrying(attempt: Callable[[], T]) -> T:
    retries = Retries()
    while True:
        try:
            return attempt()
        except Transient as error:
            retries.wait(error)
