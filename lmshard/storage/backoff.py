"""How long to wait before an HTTP request is sent again, for inputs and for datasets on the hub alike."""

import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from lmshard.errors import tell

TOO_MANY_REQUESTS = 429
_FIRST_WAIT = 0.25
_LONGEST_BACKOFF = 60.0
_LONG_WAIT = 10.0
_RATE_LIMIT_SECONDS = 3600.0  # the hub's windows last 300, and other workers may use up several in a row
_LIMIT_FIELD = re.compile(r";\s*([rt])\s*=\s*(\d{1,9})")

_announced_until = 0.0  # the end of the last wait that was announced


class RateLimit:
    """Waits out the 429s that one request meets."""

    def __init__(self) -> None:
        self.seconds = 0.0  # waited so far
        self._refusals = 0

    @property
    def has_lasted_too_long(self) -> bool:
        return self.seconds >= _RATE_LIMIT_SECONDS

    def wait(self, cause: str, headers: Mapping[str, str]) -> None:
        self._refusals += 1
        seconds = min(_RATE_LIMIT_SECONDS, max(asked_wait(headers), backoff(self._refusals)))
        self.seconds += seconds
        pause(cause, seconds)


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds that a response's `Retry-After` or `RateLimit` asks for."""
    waits = [0.0]
    after = headers.get("Retry-After", "").strip()
    with suppress(ValueError, OverflowError):
        if after.isdecimal():
            waits.append(int(after))
        elif date := parsedate_tz(after):
            waits.append(mktime_tz(date) - time.time())
    for limit in headers.get("RateLimit", "").split(","):  # each reads like "resolvers";r=0;t=120
        fields = {name: int(value) for name, value in _LIMIT_FIELD.findall(limit)}
        if "t" in fields and not fields.get("r"):
            waits.append(fields["t"] + 1)  # it is rounded down
    return max(waits)


def backoff(failures: int) -> float:
    doubled = _FIRST_WAIT * 2.0 ** (failures - 1)
    return min(_LONGEST_BACKOFF, doubled) * random.uniform(1, 1.3)


def pause(cause: str, seconds: float) -> None:
    """A long wait is announced on stderr, because a worker has no observer. Threads that wait together say so once."""
    global _announced_until
    now = time.time()
    if seconds >= _LONG_WAIT and now >= _announced_until:
        _announced_until = now + seconds
        tell(f"warning: {cause}. Waiting {seconds:.0f} s before trying again.")
    time.sleep(seconds)
