"""Decide which records of a batch pass a condition, one test at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from lmshard.format.layout import Array
from lmshard.options.condition.tree import (
    Among,
    And,
    Chain,
    Compare,
    Condition,
    Constant,
    Contains,
    IsNone,
    Length,
    Not,
    Operand,
    Or,
    Test,
    operands_of,
)
from lmshard.sources.where import values
from lmshard.sources.where.moments import looks_like_a_date
from lmshard.sources.where.values import Misfit

_SHOWN_CHARACTERS = 80  # of a test


class FieldValues(Protocol):
    """A batch of records, field by field. `places` count from 0 within the batch, and ascend."""

    def values(self, field: str, places: Array) -> list[Any]:
        """As `values.plain` gives them, with None where the field is missing."""

    def shortcut(self, test: Test, places: Array) -> Array | None:
        """The outcome of a test, if it can be had without making Python values."""


class Verdict(NamedTuple):
    passed: Array  # for each record before the first misfit, or for all
    misfit: str | None  # why the record after those cannot be judged


def judge(condition: Condition, columns: FieldValues, count: int) -> Verdict:
    judging = _Judging(columns, count)
    passed = judging.outcomes(condition, np.arange(count))
    return Verdict(passed[: judging.misfit_place], judging.misfit)


class _Judging:
    def __init__(self, columns: FieldValues, count: int) -> None:
        self._columns = columns
        self.misfit_place = count
        self.misfit: str | None = None

    def outcomes(self, condition: Condition, places: Array) -> Array:
        if isinstance(condition, Not):
            return ~self.outcomes(condition.part, places)
        if isinstance(condition, And | Chain | Or):
            return self._joined(condition.parts, places, decisive=isinstance(condition, Or))
        outcomes = self._columns.shortcut(condition, places)
        return self._one_by_one(condition, places) if outcomes is None else outcomes

    def _joined(self, parts: tuple[Condition, ...], places: Array, decisive: bool) -> Array:
        """A record meets no further part once one gives `decisive`, so that one part can guard the next."""
        outcomes = np.full(len(places), not decisive)
        for part in parts:
            undecided = np.flatnonzero(outcomes != decisive)
            if not len(undecided):
                break
            outcomes[undecided] = self.outcomes(part, places[undecided])
        return outcomes

    def _one_by_one(self, test: Test, places: Array) -> Array:
        operands = operands_of(test)
        columns = [self._column(operand, places) for operand in operands]
        measured = [
            map(values.length, column) if isinstance(operand, Length) else column
            for operand, column in zip(operands, columns)
        ]
        found = []
        try:
            for outcome in map(_meaning(test), *measured):
                found.append(outcome)
        except Misfit as misfit:
            if (place := int(places[len(found)])) < self.misfit_place:
                self.misfit_place = place
                self.misfit = f"--where cannot test {str(test)[:_SHOWN_CHARACTERS]}: {misfit}"
        outcomes = np.zeros(len(places), bool)
        outcomes[: len(found)] = found
        return outcomes

    def _column(self, operand: Operand, places: Array) -> list[Any]:
        if isinstance(operand, Constant):
            return [operand.value] * len(places)
        field = operand.field if isinstance(operand, Length) else operand
        return self._columns.values(field.name, places)


_choices = functools.lru_cache(maxsize=64)(values.Choices)  # a long list is not gone through for every batch


def _is_date(operand: Operand) -> bool:
    return isinstance(operand, Constant) and isinstance(operand.value, str) and looks_like_a_date(operand.value)


def _meaning(test: Test) -> Callable[..., bool]:
    """A function of the values of the test's operands."""
    if isinstance(test, Compare):
        has_date = any(map(_is_date, operands_of(test)))
        compare = values.order_dates if has_date and test.sign not in ("==", "!=") else values.compare
        return lambda left, right: compare(left, test.sign, right)
    if isinstance(test, Among):
        return functools.partial(_choices(test.choices).test, negated=test.negated)
    if isinstance(test, Contains):
        return functools.partial(values.contains, negated=test.negated)
    if isinstance(test, IsNone):
        return lambda value: (value is None) != test.negated
    return values.is_true
