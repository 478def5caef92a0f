"""The types of value that options take. Each accepts a Python value, or the text that a flag would have.

The reader parses counts and lengths with these too, so this file imports little.
"""

import codecs
import io
import math
import operator
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sized
from contextlib import suppress
from decimal import Decimal
from typing import Any, get_args

from lmshard.format.columns import refuse_reserved
from lmshard.storage import PathLike

# What a Python caller may pass.
Amount = int | float | str  # 100_000_000, 1e8 or "100M"
Inputs = PathLike | Iterable[Any] | Sized  # names; or texts, records or a table, which api.py turns into a name
Exclude = PathLike | Iterable[Mapping[str, Any]]  # a file, or its items

_COUNT = re.compile(r"(?P<number>\d+\.?\d*(?:e\+?\d{1,3})?|\.\d+)\s*(?P<scale>[kmbgt]?)")
_SHARE = re.compile(r"(?P<number>\d+\.?\d*(?:e[-+]\d+)?|\.\d+)\s*(?P<percent>%?)")
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}
_YES = ("1", "true", "t", "yes", "y", "on")
_NO = ("0", "false", "f", "no", "n", "off", "")


class Value(ABC):
    placeholder = ""  # stands for the value in --help

    @abstractmethod
    def check(self, given: Any) -> Any:
        """The value in its canonical form, which passes unchanged. Raises ValueError, with the cause and the remedy."""

    def from_text(self, text: str) -> Any:
        """The value of a flag, or of a line in a config file."""
        return self.check(text)

    def ambiguity(self, given: Any) -> str | None:
        """For a valid value that has two readings: the one that is taken, and how to say each."""
        return None


class Text(Value):
    """Text, or a path as text."""

    def __init__(self, placeholder: str = "NAME") -> None:
        self.placeholder = placeholder

    def check(self, given: Any) -> str:
        text = os.fspath(given) if isinstance(given, os.PathLike) else given
        if not isinstance(text, str):
            remedy = " Call its save_pretrained, and give that folder." if hasattr(given, "save_pretrained") else ""
            raise ValueError(f"it takes text, and not a value of type {type(given).__name__}.{remedy}")
        if "\0" in text:
            raise ValueError("it holds a NUL character. Remove it.")
        return text


class Expression(Value):
    placeholder = "EXPR"

    def check(self, given: Any) -> str:
        """In its canonical form, so that other spacing is not another option to a resume or an append."""
        from lmshard.where.parse import canonical  # which loads msgspec

        if not isinstance(given, str):
            raise ValueError(f"it takes text such as 'score >= 3', and not a value of type {type(given).__name__}.")
        return canonical(given)


class Texts(Value):
    """One or several, in order."""

    def __init__(self, placeholder: str) -> None:
        self.placeholder = placeholder

    def check(self, given: Any) -> tuple[str, ...]:
        if isinstance(given, set | frozenset):
            raise ValueError("a set has no order, and the order decides the bytes. Give a sorted list.")
        if isinstance(given, Mapping | io.IOBase):  # which could be iterated, but do not mean that
            raise ValueError(f"it takes names or paths, and not a value of type {type(given).__name__}. Name the file.")
        is_several = isinstance(given, Iterable) and not isinstance(given, str | bytes)
        return tuple(map(Text().check, given if is_several else [given]))


class Names(Texts):
    """Of fields. Commas part them too."""

    def __init__(self, may_be_built_in: bool = False) -> None:
        super().__init__("FIELD,...")
        self._may_be_built_in = may_be_built_in

    def check(self, given: Any) -> tuple[str, ...]:
        names = [name.strip() for text in super().check(given) for name in text.split(",")]
        if not all(names):
            raise ValueError("a name is empty. Write it like id,url,meta.lang.")
        if not self._may_be_built_in:
            refuse_reserved(names)
        return tuple(dict.fromkeys(names))


class Parts(Texts):
    """Datasets, each as a path or as a mapping with options of its own. The options' class checks those."""

    def check(self, given: Any) -> Any:
        items = [given] if isinstance(given, Mapping | str | os.PathLike) else given
        if isinstance(items, set | frozenset) or not isinstance(items, Iterable):
            raise ValueError(f"it takes a list of paths or mappings, and not a value of type {type(given).__name__}.")
        return tuple(dict(item) if isinstance(item, Mapping) else {"dataset": item} for item in items)


class TextOrItems(Value):
    """A file's path or, from Python, the items themselves. read/exclude.py checks those."""

    placeholder = "FILE"

    def check(self, given: Any) -> str | tuple[Any, ...]:
        if isinstance(given, str | os.PathLike):
            return Text().check(given)
        if not isinstance(given, Iterable) or isinstance(given, Mapping | bytes):
            raise ValueError(f"it takes a file's path or a list, and not a value of type {type(given).__name__}.")
        return tuple(given)


class Switch(Value):
    def __init__(self, negatable: bool = False) -> None:
        self.negatable = negatable  # whether it has a --no- flag too

    def check(self, given: Any) -> bool:
        word = str(given).strip().lower()
        if word not in _YES + _NO:
            raise ValueError(f"{given!r} is neither true nor false.")
        return word in _YES


class OneOf(Value):
    def __init__(self, literal: Any) -> None:
        self.choices: tuple[str, ...] = get_args(literal)
        self.placeholder = f"[{'|'.join(self.choices)}]"

    def check(self, given: Any) -> str:
        if not isinstance(given, str) or given not in self.choices:
            raise ValueError(f"{given!r} is not one of {', '.join(map(repr, self.choices))}.")
        return given


class Order(Value):
    """A loader's `shuffle`."""

    placeholder = "[true|false|blocks]"

    def check(self, given: Any) -> bool | str:
        word = str(given).lower()
        if word not in ("true", "false", "blocks"):
            raise ValueError(f"{given!r} is not one of 'true', 'false', 'blocks'.")
        return word if word == "blocks" else word == "true"


class Numbers(Value):
    placeholder = "W,W..."

    def check(self, given: Any) -> tuple[float, ...]:
        try:
            return tuple(map(float, given.split(",") if given and isinstance(given, str) else given))
        except (TypeError, ValueError):
            raise ValueError(f"{given!r} is no list of numbers. Write it like 0.7,0.3.") from None


class Whole(Value):
    placeholder = "N"

    def __init__(self, least: int | None = None, most: int | None = None) -> None:
        self._least, self._most = least, most

    def check(self, given: Any) -> int:
        try:
            number = int(given) if isinstance(given, str) else operator.index(given)
        except (TypeError, ValueError):
            raise ValueError(f"{given!r} is no whole number.") from None
        if self._least is not None and number < self._least:
            raise ValueError(f"{number} is too small. Give {self._least} or more.")
        if self._most is not None and number > self._most:
            raise ValueError(f"{number} is too large. Give {self._most} or less.")
        return number


class Count(Value):
    placeholder = "COUNT"

    def __init__(self, least: int = 1) -> None:
        self._least = least

    def check(self, given: Any) -> int:
        if match := _as_count(given):
            number = Decimal(match["number"]) * _SCALES[match["scale"]]
            if number == int(number) and self._least <= number < 1 << 62:
                return int(number)
            if number >= 1 << 62:
                raise ValueError(f"{given!r} is too large to count. Give under 4e18.")
        raise ValueError(f"{given!r} is no count of {self._least} or more. Write it like 5000, 20k, 100M, 1.5B or 2T.")


class CountOrShare(Count):
    """An int is a count, and a float a share of under 1."""

    placeholder = "COUNT|SHARE"

    def check(self, given: Any) -> Any:
        match = _SHARE.fullmatch(str(given).strip())
        share = float(Decimal(match["number"]) / (100 if match["percent"] else 1)) if match else 1
        if share < 1:
            return share or 0
        try:
            return super().check(given)
        except ValueError:
            raise ValueError(
                f"{given!r} is no count, and no share under 100%. Write it like 5000, 20k, 100M or 10%."
            ) from None


class Length(Count):
    """A sequence length. It takes no suffix, since a model's "32k" is 32,768 and a count's is 32,000."""

    placeholder = "N"

    def check(self, given: Any) -> int:
        match = _as_count(given)
        if match and match["scale"]:
            number, scale = Decimal(match["number"]), _SCALES[match["scale"]]
            binary = 1024 ** round(math.log(scale, 1000))
            raise ValueError(
                f"{given!r} could mean {int(number * scale)} or {int(number * binary)}. Write the length in full."
            )
        try:
            return super().check(given)
        except ValueError:
            raise ValueError(f"{given!r} is no length. Write a whole number of tokens, such as 2048.") from None


def _as_count(given: Any) -> re.Match[str] | None:
    return _COUNT.fullmatch(str(given).replace("_", "").strip().lower())


class Share(Value):
    """A share up to 1, or a count above it."""

    placeholder = "SHARE"

    def check(self, given: Any) -> float:
        if match := _SHARE.fullmatch(str(given).strip()):
            number = float(match["number"]) / (100 if match["percent"] else 1)
            is_count = number.is_integer() and not match["percent"]
            if number <= 1 or is_count:
                return number
        raise ValueError(f"{given!r} is no share. Write it like 5% or 0.05, or give a number of records above 1.")

    def ambiguity(self, given: Any) -> str | None:
        if str(given).strip() != "1":
            return None
        return "means 100%, and not one record. Write 100% if that is meant, or 1%, or a count of 2 or more."


class Fraction(Share):
    def check(self, given: Any) -> float:
        with suppress(ValueError):
            if 0 < (share := super().check(given)) <= 1:
                return share
        raise ValueError(f"{given!r} is no share above 0 and up to 100%. Write it like 10% or 0.1.")

    def ambiguity(self, given: Any) -> None:
        return None


class TextEncoding(Value):
    placeholder = "NAME"

    def check(self, given: Any) -> str:
        try:
            "".encode(str(given))  # unlike lookup, this refuses codecs such as zip
            return codecs.lookup(str(given)).name
        except LookupError:
            raise ValueError(f"{given!r} is no text encoding. Name one such as latin-1, cp1252 or utf-16-le.") from None


class Separator(Value):
    placeholder = "TEXT"

    def check(self, given: Any) -> str:
        if not isinstance(given, str) or not given:
            raise ValueError("it is empty, or no text. Give the text between documents, such as '\\n\\n'.")
        return given

    def from_text(self, text: str) -> str:
        """A newline is hard to type in a shell, so escapes are read here. Python has its own."""
        return self.check(re.sub(r"\\([nrtf0\\])", lambda match: _ESCAPES[match[1]], text))
