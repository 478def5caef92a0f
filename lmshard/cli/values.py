"""The kinds of value that flags take."""

import codecs
import re
from decimal import Decimal
from typing import Any

import click

_SCALES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}


class _Value(click.ParamType):  # type: ignore[type-arg]  # generic only in recent versions of click
    pass


class Count(_Value):
    name = "count"

    def __init__(self, least: int = 1) -> None:
        self._least = least

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(
            r"(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*([kmbgt]?)", str(value).replace("_", "").strip().lower()
        )
        number = Decimal(match[1]) * _SCALES[match[2]] if match else Decimal(-1)
        if number != int(number) or not self._least <= number < 1 << 62:
            self.fail(
                f"{value!r} is no count of {self._least} or more. Write it like 5000, 20k, 100M, 1.5B or 2T.",
                param,
                ctx,
            )
        return int(number)


class Share(_Value):
    name = "share"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        match = re.fullmatch(r"(\d+\.?\d*(?:e-\d+)?|\.\d+)\s*(%?)", str(value).strip())
        number = float(match[1]) / (100 if match[2] else 1) if match else -1.0
        if number < 0 or (number > 1 and (not number.is_integer() or "%" in str(value))):
            self.fail(
                f"{value!r} is no share. Write it like 5% or 0.05, or give a number of records above 1.", param, ctx
            )
        return number


class TextEncoding(_Value):
    name = "name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            "".encode(str(value))
            return codecs.lookup(str(value)).name
        except LookupError:
            self.fail(f"{value!r} is no text encoding. Name one such as latin-1, cp1252 or utf-16-le.", param, ctx)


class Separator(_Value):
    name = "text"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value == "":
            self.fail("it is empty. Give the text between documents, such as '\\n\\n'.", param, ctx)
        return re.sub(r"\\([nrtf0\\])", lambda match: _ESCAPES[match[1]], str(value))
