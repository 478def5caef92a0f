"""From the text of --where to its tree.

The syntax is a small part of Python's. It has a parser of its own so that a field may be named `class` or `from`, so
that each slip gets its own advice, and so that a stored condition means the same under every version of Python.
"""

import functools
from collections.abc import Callable

from lmshard.options.condition import slips
from lmshard.options.condition.tree import (
    KEYWORDS,
    Among,
    And,
    Chain,
    Compare,
    Condition,
    Constant,
    Contains,
    Field,
    IsNone,
    IsTrue,
    Length,
    Not,
    Operand,
    Or,
    Scalar,
    quoted,
)
from lmshard.options.condition.words import Refusal, Word, number_of, text_of, words_of

MOST_CHARACTERS = 100_000
MOST_DEPTH = 40  # of brackets and `not`
_SIGNS = ("==", "!=", "<", "<=", ">", ">=")
_SHOWN_CHARACTERS = 30  # from the place of a fault


def canonical(source: str) -> str:
    """The same for conditions that differ only in spacing, quotes or needless brackets. Raises ValueError."""
    form = str(parse(source))
    _require_short(form)  # which may be longer than what was given, and is parsed again by every worker
    return form


@functools.lru_cache(maxsize=4)
def parse(source: str) -> Condition:
    """Raises ValueError, with the position, the cause and the remedy."""
    _require_short(source)
    if not source.strip():
        raise ValueError("it is empty. Write a condition such as 'score >= 3', or leave it out.")
    try:
        return _Parser(source).whole()
    except Refusal as refusal:
        rest = source[refusal.at : refusal.at + _SHOWN_CHARACTERS]
        place = f"at character {refusal.at + 1} ({repr(rest) if rest else 'the end'})"
        raise ValueError(f"{place}, {refusal}.") from None


def _require_short(source: str) -> None:
    if len(source) > MOST_CHARACTERS:
        raise ValueError(
            f"it is too long: {len(source):,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it, or add a "
            "field to the records that says which to keep."
        )


class _Parser:
    """Each method reads one level of the grammar. What stands in brackets may prove to be just an operand."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._words = list(words_of(source))
        self._place = 0
        self._depth = 0

    def whole(self) -> Condition:
        first = self._next
        found = self._or()
        if self._next.sort != "end":
            raise self._unexpected()
        return _as_condition(found, first)

    @property
    def _next(self) -> Word:
        return self._words[self._place]

    def _advance(self) -> Word:
        word = self._next
        if word.sort != "end":
            self._place += 1
        return word

    def _take(self, *spellings: str) -> bool:
        coming = self._words[self._place : self._place + len(spellings)]
        found = tuple(word.spelling for word in coming) == spellings
        if found:
            self._place += len(spellings)
        return found

    def _close(self, opening: Word, closing: str) -> None:
        if self._next.sort == "end":
            raise Refusal(opening.at, f"this bracket is never closed. Add a {closing}")
        if not self._take(closing):
            raise self._unexpected()

    def _unexpected(self) -> Refusal:
        word = self._next
        remedy = slips.remedy_after(self._words[self._place - 1], word, self._source)
        return Refusal(word.at, f"{word.spelling[:_SHOWN_CHARACTERS]!r} is not allowed here. {remedy}")

    def _nested(self, read: Callable[[], Condition | Operand]) -> Condition | Operand:
        self._depth += 1
        if self._depth > MOST_DEPTH:
            raise Refusal(self._next.at, f"it is nested more than {MOST_DEPTH} levels deep. Flatten it")
        found = read()
        self._depth -= 1
        return found

    def _or(self) -> Condition | Operand:
        return self._joined("or", Or, self._and)

    def _and(self) -> Condition | Operand:
        return self._joined("and", And, self._not)

    def _joined(
        self, keyword: str, node: type[And | Or], read: Callable[[], Condition | Operand]
    ) -> Condition | Operand:
        found = [(self._next, read())]
        while self._take(keyword):
            found.append((self._next, read()))
        if len(found) == 1:
            return found[0][1]
        parts: list[Condition] = []
        for first, each in found:
            part = _as_condition(each, first)
            parts += part.parts if isinstance(part, node) else [part]
        return node(tuple(parts))

    def _not(self) -> Condition | Operand:
        if not self._take("not"):
            return self._test()
        first = self._next
        return Not(_as_condition(self._nested(self._not), first))

    def _test(self) -> Condition | Operand:
        first = self._next
        left = self._primary()
        if self._next.spelling in _SIGNS:
            return self._comparisons(_as_operand(left, first))
        if self._take("is"):
            return self._is_none(_as_operand(left, first), first)
        if self._take("in"):
            return self._membership(_as_operand(left, first), first, negated=False)
        if self._take("not", "in"):
            return self._membership(_as_operand(left, first), first, negated=True)
        return left

    def _comparisons(self, left: Operand) -> Compare | Chain:
        parts = []
        while self._next.spelling in _SIGNS:
            sign = self._advance()
            right = self._operand()
            if self._next.spelling == "-":  # as in 2020-01-01, whose first number must not be blamed
                raise self._unexpected()
            _require_comparable(left, right, sign)
            parts.append(Compare(left, sign.spelling, right))
            left = right
        return parts[0] if len(parts) == 1 else Chain(tuple(parts))

    def _is_none(self, left: Operand, first: Word) -> IsNone:
        negated = self._take("not")
        if not self._take("None"):
            remedy = slips.respelled(self._next) or "Compare other values with == or !="
            raise Refusal(self._next.at, f"only None can follow is. {remedy}")
        if not isinstance(left, Field):
            raise Refusal(first.at, "only a field can be None. Write it like score is None")
        return IsNone(left, negated)

    def _membership(self, left: Operand, first: Word, negated: bool) -> Among | Contains:
        start = self._next
        if isinstance(left, Constant):
            if start.spelling != "[" and isinstance(right := self._operand(), Field):
                return Contains(left, right, negated)
            raise Refusal(start.at, "a value can only be looked for in a field. Write it like 'word' in text")
        if start.spelling not in ("(", "["):
            remedy = "Write it like lang in ('en', 'de'), or to look for text in a field, like 'word' in text"
            raise Refusal(start.at, f"a list of values must come here. {remedy}")
        choices = self._choices()
        if choices:
            _require_comparable(left, Constant(choices[0]), first)
        return Among(left, choices, negated)

    def _choices(self) -> tuple[Scalar, ...]:
        opening = self._advance()
        closing = ")" if opening.spelling == "(" else "]"
        choices: list[Scalar] = []
        while self._next.spelling not in (closing, ""):
            word = self._next
            choice = self._operand()
            if not isinstance(choice, Constant):
                remedy = f"Put text in quotes, as in {quoted(word.spelling[:_SHOWN_CHARACTERS])}"
                raise Refusal(word.at, f"a list holds only values. {remedy}")
            if choices and isinstance(choice.value, str) != isinstance(choices[0], str):
                raise Refusal(word.at, "this list mixes text and numbers, which cannot be compared. Use one sort")
            choices.append(choice.value)
            if not self._take(","):
                break
        self._close(opening, closing)
        return tuple(choices)

    def _operand(self) -> Operand:
        first = self._next
        return _as_operand(self._primary(), first)

    def _primary(self) -> Condition | Operand:
        word = self._advance()
        if word.spelling == "(":
            found = self._nested(self._or)
            self._close(word, ")")
            return found
        if word.sort == "text":
            return Constant(text_of(word))
        if word.sort == "number":
            return Constant(number_of(word))
        if word.spelling in ("-", "+") and self._next.sort == "number":
            number = number_of(self._advance())
            return Constant(-number if word.spelling == "-" else number)
        if word.spelling in ("True", "False"):
            return Constant(word.spelling == "True")
        if word.spelling == "None":
            raise Refusal(word.at, "a comparison with None is never true. Write is None, or is not None")
        if word.sort != "name" or word.spelling in KEYWORDS:
            raise Refusal(word.at, f"a field or a value must come here. {slips.remedy_for_value(word)}")
        if remedy := slips.respelled(word):
            raise Refusal(word.at, f"{word.spelling} is no word of this language. {remedy}")
        return self._call(word) if self._next.spelling == "(" else Field(word.spelling)

    def _call(self, function: Word) -> Field | Length:
        if function.spelling not in ("len", "field"):
            remedy = "To look for text in a field, write 'word' in text"
            raise Refusal(function.at, f"the only functions are len() and field(). {remedy}")
        opening = self._advance()
        first = self._next
        argument = self._nested(self._primary)
        self._close(opening, ")")
        if function.spelling == "len":
            if not isinstance(argument, Field):
                raise Refusal(first.at, "len() takes a field. Write it like len(text)")
            return Length(argument)
        if not (isinstance(argument, Constant) and isinstance(argument.value, str) and argument.value):
            raise Refusal(first.at, "field() takes a name in quotes. Write it like field('my field')")
        return Field(argument.value)


def _as_condition(found: Condition | Operand, first: Word) -> Condition:
    if isinstance(found, Field) or (isinstance(found, Constant) and isinstance(found.value, bool)):
        return IsTrue(found)
    if isinstance(found, Constant | Length):
        remedy = "Compare it with something, as in len(text) > 0, or lang in ('en', 'de')"
        raise Refusal(first.at, f"this is a value, and not a condition. {remedy}")
    return found


def _as_operand(found: Condition | Operand, first: Word) -> Operand:
    if not isinstance(found, Operand):
        raise Refusal(first.at, "a condition cannot be compared. Join conditions with and, or with or")
    return found


def _require_comparable(left: Operand, right: Operand, word: Word) -> None:
    if isinstance(left, Constant) and isinstance(right, Constant):
        remedy = "Write a field without quotes, or if its name is unusual, like field('my field')"
        raise Refusal(word.at, f"this compares two values, and no field. {remedy}")
    has_text = any(isinstance(side, Constant) and isinstance(side.value, str) for side in (left, right))
    if has_text and (isinstance(left, Length) or isinstance(right, Length)):
        raise Refusal(word.at, "this compares a length with text. Write the number without quotes")
