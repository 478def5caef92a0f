"""A parsed condition. `str` of any node is its canonical form, which recipes store and which must never change."""

import re
from collections.abc import Iterator

from msgspec import Struct

Scalar = bool | int | float | str

NAME = re.compile(r"[^\W\d]\w*(?:\.\w+)*")
KEYWORDS = frozenset({"and", "or", "not", "in", "is", "True", "False", "None"})
# As fields, these would more often be slips than meant. So such a field is written as field('null').
MISSPELLED = {keyword.lower(): keyword for keyword in KEYWORDS} | {"null": "None"}
_ESCAPED = {code: f"\\x{code:02x}" for code in range(32)} | {
    ord(character): escape
    for character, escape in {"\n": "\\n", "\r": "\\r", "\t": "\\t", "\\": "\\\\", "'": "\\'"}.items()
}


def quoted(text: str) -> str:
    return f"'{text.translate(_ESCAPED)}'"


class Constant(Struct, frozen=True):
    value: Scalar

    def __str__(self) -> str:
        return quoted(self.value) if isinstance(self.value, str) else repr(self.value)


class Field(Struct, frozen=True):
    name: str  # dots reach nested fields

    def __str__(self) -> str:
        if NAME.fullmatch(self.name) and self.name.lower() not in MISSPELLED:
            return self.name
        return f"field({quoted(self.name)})"


class Length(Struct, frozen=True):
    field: Field

    def __str__(self) -> str:
        return f"len({self.field})"


Operand = Constant | Field | Length


class Compare(Struct, frozen=True):
    left: Operand
    sign: str
    right: Operand

    def __str__(self) -> str:
        return f"{self.left} {self.sign} {self.right}"


class Among(Struct, frozen=True):
    """lang in ('en', 'de'). The choices are all texts, or none is."""

    operand: Field | Length
    choices: tuple[Scalar, ...]
    negated: bool

    def __str__(self) -> str:
        listed = ", ".join(str(Constant(choice)) for choice in self.choices)
        comma = "," if len(self.choices) == 1 else ""
        return f"{self.operand} {'not in' if self.negated else 'in'} ({listed}{comma})"


class Contains(Struct, frozen=True):
    """'x' in tags"""

    item: Constant
    field: Field
    negated: bool

    def __str__(self) -> str:
        return f"{self.item} {'not in' if self.negated else 'in'} {self.field}"


class IsNone(Struct, frozen=True):
    field: Field
    negated: bool

    def __str__(self) -> str:
        return f"{self.field} {'is not' if self.negated else 'is'} None"


class IsTrue(Struct, frozen=True):
    """A boolean that stands alone."""

    operand: Field | Constant

    def __str__(self) -> str:
        return str(self.operand)


Test = Compare | Among | Contains | IsNone | IsTrue


class Chain(Struct, frozen=True):
    """1 < score <= 3"""

    parts: tuple[Compare, ...]

    def __str__(self) -> str:
        return " ".join([str(self.parts[0].left), *(f"{part.sign} {part.right}" for part in self.parts)])


class Not(Struct, frozen=True):
    part: "Condition"

    def __str__(self) -> str:
        return f"not ({self.part})" if isinstance(self.part, And | Or) else f"not {self.part}"


class And(Struct, frozen=True):
    parts: tuple["Condition", ...]

    def __str__(self) -> str:
        return " and ".join(f"({part})" if isinstance(part, Or) else str(part) for part in self.parts)


class Or(Struct, frozen=True):
    parts: tuple["Condition", ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.parts))


Condition = Test | Chain | Not | And | Or


def operands_of(test: Test) -> tuple[Operand, ...]:
    if isinstance(test, Compare):
        return test.left, test.right
    if isinstance(test, Contains):
        return test.item, test.field
    if isinstance(test, IsNone):
        return (test.field,)
    return (test.operand,)


def fields_of(condition: Condition) -> list[str]:
    """Each once, from left to right."""
    return list(dict.fromkeys(_fields(condition)))


def _fields(condition: Condition) -> Iterator[str]:
    if isinstance(condition, Chain | And | Or):
        for part in condition.parts:
            yield from _fields(part)
    elif isinstance(condition, Not):
        yield from _fields(condition.part)
    else:
        for operand in operands_of(condition):
            if isinstance(operand, Length):
                yield operand.field.name
            elif isinstance(operand, Field):
                yield operand.name
