"""Operations whose result can be far larger than their arguments, so that it must be refused before it is made.

Each function takes the operation's own arguments, and says about how many characters it would add.
"""

import re
import string
from collections.abc import Callable
from typing import Any

from lmshard.encode.chat.budget import size_of

Growth = Callable[..., int]

_USUAL_INDENT = 8
_PERCENT_FIELD = re.compile(r"[%)][-#0 +]*([\d.*]*)")
_NUMBER = re.compile(r"\d{1,18}")


def _width(value: Any) -> int:
    """Of an argument that is either a number of spaces or a text."""
    return max(value, 0) if isinstance(value, int) else size_of(value)


def _widest(value: Any, /, *args: Any, **kwargs: Any) -> int:
    return max(map(_width, (*args, *kwargs.values())), default=0)


def _for_each_character(value: Any, /, *args: Any, **kwargs: Any) -> int:
    texts = [each for each in (*args, *kwargs.values()) if isinstance(each, str)]
    return size_of(value) * _widest(value, *texts)


def _indented(value: Any, /, *args: Any, **kwargs: Any) -> int:
    return (len(str(value).splitlines()) + 1) * _widest(value, *args, **kwargs)


def _tabs_expanded(text: Any, tabsize: int = 8) -> int:
    return int(text.count("\t" if isinstance(text, str) else b"\t")) * tabsize


def _as_json(value: Any, /, *args: Any, **kwargs: Any) -> int:
    if not args and not kwargs:
        return 0
    separators = kwargs.get("separators") or (args[2] if len(args) > 2 else None) or ()
    indent = kwargs.get("indent") or (args[1] if len(args) > 1 else None)
    widest = _widest(value, indent, *separators)
    return widest * size_of(value) if widest > _USUAL_INDENT else 0


def _replaced(value: Any, old: Any, new: Any, count: int | None = None) -> int:
    if not isinstance(value, bytes):
        value, old, new = str(value), str(old), str(new)
    if len(new) <= len(old):
        return 0
    found = value.count(old)
    if count is not None and count >= 0:
        found = min(found, count)
    return int(found) * (len(new) - len(old))


def _translated(text: Any, table: Any, /, *_: Any, **__: Any) -> int:
    replacements = table.values() if isinstance(table, dict) else table or ()
    return len(text) * max(map(size_of, replacements), default=0)


def _joined(items: Any, d: Any = "", attribute: Any = None) -> int:
    return len(items) * size_of(d)


def _filled(value: Any, /, *args: Any, **kwargs: Any) -> int:
    """`batch` and `slice` take a count, and a value to fill with."""
    arguments = [*args, *kwargs.values()]
    count = max((each for each in arguments if isinstance(each, int)), default=0)
    return count * size_of(arguments)


def _formatted(fields: int, specs: list[str], values: Any) -> int:
    """Each field may be as wide as its format says, and may hold the largest value."""
    largest = max(map(size_of, values), default=0)
    widths = sum(int(number) for spec in specs for number in _NUMBER.findall(spec))
    taking_a_width = sum("*" in spec or "{" in spec for spec in specs)
    if taking_a_width:
        widths += taking_a_width * max(map(int, _NUMBER.findall(str(values))), default=0)
    return fields * largest + widths


def _percent_formatted(pattern: Any, /, *args: Any, **kwargs: Any) -> int:
    text = str(pattern)
    return _formatted(text.count("%"), _PERCENT_FIELD.findall(text), [*args, *kwargs.values()])


def _brace_formatted(pattern: str, /, *args: Any, **kwargs: Any) -> int:
    specs = [spec for _, _, spec, _ in string.Formatter().parse(pattern) if spec is not None]
    return _formatted(len(specs), specs, [*args, *kwargs.values()])


def of_operator(operator: str, left: Any, right: Any) -> int:
    """For `*`, `**` and `%`."""
    if operator == "%":
        if not isinstance(left, str | bytes):
            return 0
        return _percent_formatted(left, *right) if isinstance(right, tuple) else _percent_formatted(left, right)
    if isinstance(left, int) and isinstance(right, int):
        if operator == "*":
            digits = size_of(left) + size_of(right)
        else:
            digits = max(abs(left).bit_length() - 1, 0) * max(right, 0) // 3
        return digits * digits  # long arithmetic takes time by the square
    if isinstance(right, int):
        return size_of(left) * right if operator == "*" else 0
    return size_of(right) * left if isinstance(left, int) and operator == "*" else 0


OF_FILTERS: dict[str, Growth] = {
    "batch": _filled,
    "center": _widest,
    "format": _percent_formatted,
    "indent": _indented,
    "join": _joined,
    "replace": _replaced,
    "round": lambda *args, **kwargs: _widest(*args, **kwargs) ** 2,  # it computes 10 ** precision
    "slice": _filled,
    "tojson": _as_json,
    "urlize": _for_each_character,
    "wordwrap": _for_each_character,
}
# Of texts and numbers. The first argument is the method's owner.
OF_METHODS: dict[str, Growth] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes"), _widest),
    **dict.fromkeys(("format", "format_map"), _brace_formatted),
    "expandtabs": _tabs_expanded,
    "join": lambda separator, items: _joined(items, separator),
    "replace": _replaced,
    "translate": _translated,
}
OF_FUNCTIONS: dict[str, Growth] = {
    "generate_lorem_ipsum": lambda n=5, html=True, min=20, max=100: 8 * n * max,
    "strftime_now": lambda format: 256 * len(format),  # Python gives up on a longer result
}
