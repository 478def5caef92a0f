"""Judge rows of parquet and Arrow where they lie. Python values are made only for tests that have no shortcut."""

import functools
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmshard.format.layout import Array
from lmshard.lookup import MISSING, match_name
from lmshard.options.condition.tree import Among, Compare, Constant, Contains, Field, IsNone, Length, Scalar, Test
from lmshard.sources.arrow_values import column_at, holds_json, with_json_parsed, without_nulls
from lmshard.sources.where.arrow_buffers import chosen_rows, number_array, text_array, truths
from lmshard.sources.where.moments import Moment, looks_like_a_date
from lmshard.sources.where.reach import open_value, reach
from lmshard.sources.where.values import Cell, plain

_KERNELS = {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


class FieldPath(NamedTuple):
    """Where a field lies in a schema."""

    path: tuple[str, ...]  # a column, and the members of structs below it
    rest: str = ""  # what lies within a map or JSON there, of which the schema says nothing


def locate_field(members: Any, field: str) -> FieldPath | None:
    """`members` is a schema or a struct."""
    types = {member.name: member.type for member in members}
    if (name := match_name(types, field)) is not None:
        return FieldPath((name,))
    head, dot, rest = field.partition(".")
    if not dot or (name := match_name(types, head)) is None:
        return None
    if pa.types.is_struct(types[name]):
        inner = locate_field(types[name], rest)
        return FieldPath((name, *inner.path), inner.rest) if inner else None
    is_open = pa.types.is_map(types[name]) or (holds_json(types[name]) and not pa.types.is_nested(types[name]))
    return FieldPath((name,), rest) if is_open else None


class ArrowColumns:
    def __init__(self, table: Any, located: dict[str, FieldPath]) -> None:
        self._table = table
        self._located = located

    def values(self, field: str, places: Array) -> list[Any]:
        return [None if value is MISSING else value for value in self._found(field, places)]

    def has(self, field: str) -> bool:
        if not self._located[field].rest:
            return True
        return any(value is not MISSING for value in self._found(field, np.arange(len(self._table))))

    def shortcut(self, test: Test, places: Array) -> Array | None:
        """A test that has a shortcut cannot be a misfit, so it does no harm to make it on every row."""
        outcomes = self._outcomes(test)
        return None if outcomes is None else outcomes[places]

    def _found(self, field: str, places: Array) -> list[Any]:
        chosen = np.zeros(len(self._table), bool)
        chosen[places] = True
        found = _to_python(chosen_rows(self._column(field), chosen))
        if rest := self._located[field].rest:
            return [reach(value, rest, open_value) for value in found]
        return found

    def _column(self, field: str) -> Any:
        column = column_at(self._table, self._located[field].path)
        if pa.types.is_dictionary(column.type):
            return column.cast(column.type.value_type)
        return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column

    def _array(self, operand: Field | Length) -> Any:
        """None if only Python can tell the operand's values."""
        field = operand.field if isinstance(operand, Length) else operand
        column = self._column(field.name)
        kind = column.type
        if self._located[field.name].rest or isinstance(kind, pa.BaseExtensionType) or pa.types.is_float16(kind):
            return None
        if isinstance(operand, Field):
            return column
        if _is_text(kind):
            return pc.utf8_length(column)
        return pc.list_value_length(column) if _is_list(kind) else None

    def _outcomes(self, test: Test) -> Array | None:
        if isinstance(test, Compare):
            return self._compared(test)
        operand = test.field if isinstance(test, Contains | IsNone) else test.operand
        if isinstance(operand, Constant) or (array := self._array(operand)) is None:
            return None
        if isinstance(test, IsNone):
            return _present(array) if test.negated else ~_present(array)
        if isinstance(test, Among):
            found = _among(array, test.choices)
        elif isinstance(test, Contains):
            found = _search(array, test.item.value)
        else:
            return truths(array) if pa.types.is_boolean(array.type) else None
        if found is None:
            return None
        return _present(array) & (~found if test.negated else found)

    def _compared(self, test: Compare) -> Array | None:
        left, sign, right = test.left, test.sign, test.right
        if isinstance(left, Constant):
            left, sign, right = right, _MIRRORED[sign], left
        if isinstance(left, Constant) or (array := self._array(left)) is None:
            return None
        other = None
        if isinstance(right, Constant):
            exact = _exactly((right.value,), array.type)
            other = None if exact is None else exact[0]
        elif isinstance(right, Length) and pa.types.is_signed_integer(array.type):
            other = self._array(right)
        if other is None:
            return None
        return _present(array) & truths(pc.call_function(_KERNELS[sign], [array, other]))


def _present(array: Any) -> Array:
    return ~truths(array.is_null(nan_is_null=True))


def _among(array: Any, choices: tuple[Scalar, ...]) -> Array | None:
    exact = _exactly(choices, array.type)
    if exact is None or pa.types.is_floating(array.type):  # is_in tells -0.0 from 0.0
        return None
    return truths(pc.is_in(array, exact))


def _search(array: Any, item: Scalar) -> Array | None:
    if _is_text(array.type) and isinstance(item, str) and item:
        return truths(pc.match_substring(array, item))
    return None


@functools.lru_cache(maxsize=256)
def _exactly(constants: tuple[Scalar, ...], kind: Any) -> Any:
    """The constants as an array of a column's type, or None if comparing them so might give another outcome."""
    texts = [each for each in constants if isinstance(each, str)]
    if _is_text(kind):
        are_plain_texts = len(texts) == len(constants) and not any(map(looks_like_a_date, texts))
        return text_array(texts).cast(kind) if are_plain_texts else None
    if texts or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return None
    try:
        numbers = np.array(constants, np.int64 if pa.types.is_integer(kind) else np.float64)
    except OverflowError:
        return None
    array = number_array(numbers).cast(kind, safe=False)
    return array if _to_python(array) == list(constants) else None


def _to_python(array: Any) -> list[Any]:
    kind = array.type
    if pa.types.is_date(kind):
        return _to_python(array.cast(pa.timestamp("ms")))
    if pa.types.is_timestamp(kind):
        counts = array.cast(pa.int64()).to_pylist()
        return [None if count is None else Moment(count * _NANOSECONDS[kind.unit]) for count in counts]
    if _is_text(kind):  # as bytes, since the text of a row that is rejected need not be valid
        array = array.cast(pa.large_binary())
    stored = array.to_pylist()
    if pa.types.is_nested(kind):
        stored = [without_nulls(value) for value in stored]
    if holds_json(kind):
        stored = [with_json_parsed(value, kind) for value in stored]
        # `datasets` stores the string "12" and the number 12 alike.
        return [Cell(value) if isinstance(value, str) else plain(value) for value in stored]
    if pa.types.is_floating(kind) or pa.types.is_nested(kind):
        stored = [as_written(value, kind) for value in stored]
    return list(map(plain, stored))


def as_written(value: Any, kind: Any) -> Any:
    """With each narrow float as the shortest decimal that gives it. A float32 of 0.7 is otherwise 0.699999988."""
    if isinstance(value, float) and pa.types.is_float32(kind):
        return float(str(np.float32(value)))
    if isinstance(value, float | np.floating) and pa.types.is_float16(kind):
        return float(str(np.float16(value)))
    if isinstance(value, list) and _is_list(kind):
        return [as_written(item, kind.value_type) for item in value]
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {name: as_written(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, dict) and pa.types.is_map(kind):
        return {name: as_written(item, kind.item_type) for name, item in value.items()}
    return value


def _is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))
