"""Dates and times, which one format stores as such and another as ISO text."""

import re
from datetime import date, datetime, timedelta, timezone
from typing import NamedTuple

_ISO = re.compile(
    r"(?P<day>\d{4}-\d\d-\d\d)"
    r"(?:[T ](?P<clock>\d\d:\d\d(?::\d\d)?)(?:\.(?P<fraction>\d{1,9}))?"
    r" ?(?:Z|UTC|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?",
    re.ASCII,
)
_ANY_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})($|[T ])", re.ASCII)
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)


class Moment(NamedTuple):
    """A time without a zone is in UTC, and a date is its midnight."""

    nanoseconds: int  # since 1970


def moment_of(value: date) -> Moment:
    time = value if isinstance(value, datetime) else datetime(value.year, value.month, value.day)
    if time.tzinfo is None:
        time = time.replace(tzinfo=timezone.utc)
    return Moment((time - _EPOCH) // timedelta(microseconds=1) * 1000)


def looks_like_a_date(text: str) -> bool:
    """In ISO form, or in another."""
    return _ANY_DATE.match(text) is not None


def parse_moment(text: str) -> Moment | None:
    match = _ISO.fullmatch(text)
    if match is None:
        return None
    try:
        time = datetime.fromisoformat(f"{match['day']}T{match['clock'] or '00:00'}")
    except ValueError:
        return None
    minutes_ahead = 60 * int(match["hours"] or 0) + int(match["minutes"] or 0)
    if match["sign"] == "-":
        minutes_ahead = -minutes_ahead
    fraction = int((match["fraction"] or "").ljust(9, "0"))
    return Moment(moment_of(time).nanoseconds + fraction - minutes_ahead * 60 * 10**9)
