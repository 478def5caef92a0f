"""A list or mapping that was printed into a table's cell: as JSON, by Python, or by numpy."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

_TOKEN = re.compile(
    r"""
    (?P<filler> [\s,:)]+ | array\( | np\.\w+\( | dtype=[^)]* )
    | '(?:[^'\\]|\\.)*' | "(?:[^"\\]|\\.)*"
    | -?\d+\.?\d*(?:e[-+]?\d+)?(?=[\s,:)\]}])
    | None | nan | True | False | [][{}]
    """,
    re.VERBOSE,
)


def parse_cell(cell: str) -> Any:
    """None if the cell holds no such thing."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    # Not ast.literal_eval: numpy prints no commas, and Python reads ['a' 'b'] as ['ab'].
    with suppress(ValueError, SyntaxError, TypeError, RecursionError):
        tokens = _tokens(cell)
        (value,) = _items(tokens, end=None)
        return value
    return None


def _tokens(cell: str) -> Iterator[str]:
    position = 0
    while position < len(cell):
        match = _TOKEN.match(cell, position)
        if match is None:
            raise ValueError("not a literal")
        position = match.end()
        if not match["filler"]:
            yield match[0]


def _items(tokens: Iterator[str], end: str | None) -> list[Any]:
    items: list[Any] = []
    for token in tokens:
        if token == end:
            return items
        if token == "[":
            items.append(_items(tokens, "]"))
        elif token == "{":
            flat = _items(tokens, "}")
            items.append(dict(zip(flat[::2], flat[1::2], strict=True)))
        else:
            items.append(_scalar(token))
    if end:
        raise ValueError("a bracket is not closed")
    return items


def _scalar(token: str) -> str | None:
    """A number stays as it is spelled."""
    if token in ("None", "nan"):
        return None
    if token in ("]", "}"):
        raise ValueError("a bracket was not opened")
    if token[0] not in "'\"":
        return token
    if "\\" not in token:
        return token[1:-1]
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # an unknown escape: Python did not print this, so no escape can be trusted
        text: str = ast.literal_eval(token)
    text.encode()  # raises for a lone surrogate
    return text
