"""What the tests of a condition mean for single values. This is the definition, which every shortcut must follow."""

import math
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

from lmshard.cells import parse_cell
from lmshard.options.condition.tree import Scalar
from lmshard.sources.where.moments import Moment, moment_of, parse_moment

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_NUMBERS = (int, float)  # True and False are 1 and 0
_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.ASCII)
_SORTS_AS_A_DATE = re.compile(r"\d{4}($|-\d\d($|-\d\d))", re.ASCII)
_SORTS_WITH_SLASHES = re.compile(r"\d{4}/\d\d/\d\d", re.ASCII)
_WORDS = {"true": 1, "false": 0, "": math.nan}
_SHOWN_CHARACTERS = 40


class Misfit(Exception):
    """A test cannot be made on a value of this sort. The message has the cause and the remedy."""


class Cell(str):
    """Text from a format that has no types. It is a number, a boolean or a list where one is called for."""

    def number(self) -> int | float | None:
        word = self.strip().lower()
        if not _NUMBER.fullmatch(word):
            return _WORDS.get(word)
        with suppress(ValueError):
            return int(word)  # a float would round a large id
        return float(word)

    def unpacked(self) -> Any:
        """The list or object that was printed into the cell, or else the cell itself."""
        parsed = parse_cell(self) if self.startswith(("[", "{")) else None
        return self if parsed is None else parsed


class TextCell(Cell):
    """One that holds a document, which is text even if it looks like a list."""

    def unpacked(self) -> Any:
        return self


def plain(value: Any) -> Any:
    """A value as the tests take it. NaN is null, since that is what pandas and numpy use it for."""
    if isinstance(value, float):
        return None if math.isnan(value) else value
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, date):
        return moment_of(value)
    return str(value) if isinstance(value, UUID) else value


def as_cell(value: Any) -> Any:
    """Like `plain`, for what a table without types holds. An empty cell is null."""
    if isinstance(value, str):
        return Cell(value) if value else None
    return plain(value)


def compare(left: Any, sign: str, right: Any) -> bool:
    pair = _comparable(left, right)
    return pair is not None and bool(OPERATORS[sign](*pair))


def order_dates(left: Any, sign: str, right: Any) -> bool:
    """`compare`, where one side is a date in the condition. As text, 31/01/2024 would sort wrongly in silence."""
    texts = [side for side in (left, right) if isinstance(side, str) and side]
    is_slashed = all(_SORTS_WITH_SLASHES.match(text) for text in texts)
    for text in texts:
        if not is_slashed and not _SORTS_AS_A_DATE.match(text):
            raise Misfit(f"it compares a date with {_described(text)}. Write the dates on both sides like 2024-01-31")
    return compare(left, sign, right)


class Choices:
    """The list after `in`. The outcome is that of comparing with each of them."""

    def __init__(self, choices: tuple[Scalar, ...]) -> None:
        texts = [choice for choice in choices if isinstance(choice, str)]
        not_moments = [text for text in texts if parse_moment(text) is None]
        self._strictest = next(iter(not_moments or choices), None)  # what fits this one fits all
        self._moments = set(filter(None, map(parse_moment, texts)))
        self._all = {*choices, *self._moments}

    def test(self, value: Any, negated: bool) -> bool:
        if self._strictest is None:
            return negated and value is not None
        pair = _comparable(value, self._strictest)
        if pair is None:
            return False
        found = pair[0] in self._all
        if self._moments and isinstance(value, str):
            found = found or parse_moment(value) in self._moments
        return found != negated


def contains(item: Scalar, whole: Any, negated: bool) -> bool:
    if whole is None:
        return False
    opened = plain
    if isinstance(whole, Cell) and isinstance(unpacked := whole.unpacked(), list):
        whole, opened = unpacked, as_cell
    if isinstance(whole, list):
        return any(compare(opened(each), "==", item) for each in whole) != negated
    if not isinstance(whole, str):
        raise Misfit(f"it looks into {_described(whole)}. Only text and lists can follow in")
    if not isinstance(item, str):
        raise Misfit(f"it looks for {_described(item)} in text. Put it in quotes")
    return (item in whole) != negated


def length(value: Any) -> int | None:
    if isinstance(value, Cell) and isinstance(unpacked := value.unpacked(), list):
        return len(unpacked)
    if isinstance(value, (str, list)):
        return len(value)
    if value is not None:
        raise Misfit(f"it takes the length of {_described(value)}. Only text and lists have one")
    return None


def is_true(value: Any) -> bool:
    number = value.number() if isinstance(value, Cell) else value
    if value is None or (isinstance(number, float) and math.isnan(number)):
        return False
    if number not in (0, 1):
        raise Misfit(f"{_described(value)} is neither true nor false. Compare the field, or write is not None")
    return bool(number)


def _comparable(left: Any, right: Any) -> tuple[Any, Any] | None:
    """The two as values of one sort, or None if either is null."""
    if left is None or right is None:
        return None
    if isinstance(left, _NUMBERS) and isinstance(right, _NUMBERS):
        return left, right
    are_texts = isinstance(left, str) and isinstance(right, str)
    if not are_texts or (isinstance(left, Cell) and isinstance(right, Cell)):
        first, second = _as_number(left), _as_number(right)
        if first is not None and second is not None:
            return None if plain(first) is None or plain(second) is None else (first, second)
    if (later := _as_moment(right)) and (earlier := _as_moment(left)):
        return earlier, later
    if are_texts:
        return left, right
    raise Misfit(f"it compares {_described(left)} with {_described(right)}. {_remedy(left, right)}")


def _as_number(value: Any) -> int | float | None:
    if isinstance(value, Cell):
        return value.number()
    return value if isinstance(value, _NUMBERS) else None


def _as_moment(value: Any) -> Moment | None:
    if isinstance(value, str):
        return parse_moment(value)
    return value if isinstance(value, Moment) else None


def _remedy(*sides: Any) -> str:
    if any(isinstance(side, Moment) for side in sides):
        return "Write a date like '2024-01-31' or '2024-01-31T12:00:00Z'"
    if any(isinstance(side, list) for side in sides):
        return "Test a list with len(), or like 'word' in tags"
    if any(isinstance(side, dict) for side in sides):
        return "Reach an object's fields with a dot"
    if any(isinstance(side, Cell) for side in sides):
        return "Write the cell like 1234.5, or rule it out first, as in score != 'n/a' and score > 3"
    return "Write text in quotes and numbers without, or fix the record"


def _described(value: Any) -> str:
    if isinstance(value, str):
        return f"the text {value[:_SHOWN_CHARACTERS]!r}"
    if isinstance(value, bool):
        return f"the boolean {value}"
    if isinstance(value, _NUMBERS):
        return f"the number {str(value)[:_SHOWN_CHARACTERS]}"
    sorts: dict[type, str] = {Moment: "a date", list: "a list", dict: "an object"}
    return sorts.get(type(value), f"a value of type {type(value).__name__}")
