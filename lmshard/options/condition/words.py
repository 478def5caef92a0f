"""Cut a condition into words, and read its numbers and quoted texts."""

import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from lmshard.options.condition.tree import NAME

_WORD = re.compile(
    rf"""
    (?P<text> '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*" )
    | (?P<number> \.?\d (?:[eE][-+]\d|[\w.])* )
    | (?P<name> {NAME.pattern} )
    | (?P<sign> [=!<>]+ | &+ | \|+ | \S )
    """,
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}|U0010[0-9a-fA-F]{4}|.)", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_SURROGATE = re.compile("[\ud800-\udfff]")
_LONGEST_NUMBER = 100  # characters


class Refusal(Exception):
    """The cause and the remedy, and the offset in the condition at which they apply."""

    def __init__(self, at: int, detail: str) -> None:
        super().__init__(detail)
        self.at = at


class Word(NamedTuple):
    sort: Literal["text", "number", "name", "sign", "end"]
    spelling: str
    at: int

    @property
    def stop(self) -> int:
        return self.at + len(self.spelling)


def words_of(source: str) -> Iterator[Word]:
    for match in _WORD.finditer(source):
        if match[0] in ("'", '"'):
            raise Refusal(match.start(), "this quote is never closed. Close it")
        yield Word(match.lastgroup, match[0], match.start())  # type: ignore[arg-type]
    yield Word("end", "", len(source))


def number_of(word: Word) -> int | float:
    spelling = word.spelling
    if len(spelling) > _LONGEST_NUMBER:
        raise Refusal(word.at, f"this number has over {_LONGEST_NUMBER} digits. If it is text, put it in quotes")
    try:
        number = int(spelling, 0) if spelling.replace("_", "").isdigit() else float(spelling)
    except ValueError:
        remedy = "Write it like 5000, 0.7 or 1e-3, or put text in quotes"
        raise Refusal(word.at, f"{spelling} is no number. {remedy}") from None
    if math.isinf(number):
        raise Refusal(word.at, "this number is too large. Give one below 1e308")
    return number


def text_of(word: Word) -> str:
    def unescaped(match: re.Match[str]) -> str:
        if len(match[1]) > 1:
            return chr(int(match[1][1:], 16))
        if match[1] not in _ESCAPES:
            raise Refusal(word.at + 1 + match.start(), "this is no known escape. For a backslash, write two")
        return _ESCAPES[match[1]]

    text = _ESCAPE.sub(unescaped, word.spelling[1:-1])
    if _SURROGATE.search(text):
        raise Refusal(word.at, "this text is not valid UTF-8. Write the characters themselves")
    return text
