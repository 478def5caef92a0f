"""Give the evaluator the fields of an Arrow table, and make the usual tests with Arrow's own kernels.

A test has a shortcut only where the kernel is sure to agree with the evaluator. For any other, the rows that are still
undecided become Python values: those that the JSON had from which the table was made.

`pa.array`, `pa.scalar` and `to_numpy` import pandas if it is installed, which costs every worker a third of a second.
So arrays go to and from Arrow by their buffers.
"""

import functools
import json
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmshard.fields import match_name
from lmshard.format.layout import Array
from lmshard.format.tables import strings
from lmshard.where.evaluate import Cell, Timestamp, field_value, from_json, looks_like_a_date, normalized
from lmshard.where.parse import Constant, Field, Length, Scalar, Test

_KERNELS = {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_AFFIX_KERNELS = {"startswith": pc.starts_with, "endswith": pc.ends_with}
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
    return FieldPath((name,), rest) if pa.types.is_map(types[name]) or is_json(types[name]) else None


class TableColumns:
    """The `Columns` of a table. `paths` has the result of `locate_field` for each field of the condition."""

    def __init__(self, table: Any, paths: dict[str, FieldPath]) -> None:
        self._table = table
        self._paths = paths

    def __len__(self) -> int:
        return len(self._table)

    def values(self, field: str, indices: Array) -> list[Any]:
        chosen = np.zeros(len(self), bool)
        chosen[indices] = True
        values = _to_python(chosen_rows(self._column(field), chosen))
        rest = self._paths[field].rest
        return [field_value(value, rest, from_json) for value in values] if rest else values

    def shortcut(self, test: Test) -> Array | None:
        fields = [operand for operand in test.operands if not isinstance(operand, Constant)]
        if len(fields) != 1 or (array := self._array(fields[0])) is None:
            return None
        present = ~_to_numpy(array.is_null(nan_is_null=True))
        if test.operator in ("is", "is not"):
            return ~present if test.operator == "is" else present
        if (found := _run_kernel(test, array)) is None:
            return None
        return present & (~found if "not" in test.operator else found)

    def _column(self, field: str) -> Any:
        column = column_at(self._table, self._paths[field].path)
        if pa.types.is_dictionary(column.type):
            return column.cast(column.type.value_type)
        return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column

    def _array(self, operand: Field | Length) -> Any:
        """None if only Python can tell the operand's values."""
        column = self._column(operand.name)
        kind = column.type
        if self._paths[operand.name].rest or isinstance(kind, pa.BaseExtensionType) or pa.types.is_float16(kind):
            return None
        if isinstance(operand, Field):
            return column
        if _is_text(kind):
            return pc.utf8_length(column)
        return pc.list_value_length(column) if _is_list(kind) else None


def _run_kernel(test: Test, array: Any) -> Array | None:
    """The outcome where `array`, the test's one field, is not null, and without any `not`. None if no kernel fits."""
    kind = array.type
    match test.operator, test.operands:
        case "bool", _ if pa.types.is_boolean(kind):
            return _to_numpy(array)
        case "in" | "not in", (Constant(str(item)), _) if item and _is_text(kind):
            return _to_numpy(pc.match_substring(array, item))
        case "in" | "not in", (_, Constant(tuple(choices))) if not pa.types.is_floating(kind):  # is_in has -0.0 != 0.0
            exact = _exactly(choices, kind)
            return None if exact is None else _to_numpy(pc.is_in(array, exact))
        case method, (_, Constant(tuple(affixes))) if method in _AFFIX_KERNELS and _is_text(kind):
            found = (_to_numpy(_AFFIX_KERNELS[method](array, affix)) for affix in affixes)
            return functools.reduce(np.logical_or, found, np.zeros(len(array), bool))
        case sign, (Constant(value), _) | (_, Constant(value)) if sign in _KERNELS:
            if (exact := _exactly((value,), kind)) is not None:
                sides = [exact[0] if isinstance(operand, Constant) else array for operand in test.operands]
                return _to_numpy(pc.call_function(_KERNELS[sign], sides))
    return None


@functools.lru_cache(maxsize=256)
def _exactly(constants: tuple[Scalar, ...], kind: Any) -> Any:
    """The constants as an array of a column's type, or None if comparing them so might give another outcome."""
    texts = [each for each in constants if isinstance(each, str)]
    if _is_text(kind) and len(texts) == len(constants) and not any(map(looks_like_a_date, constants)):
        return strings(texts).cast(kind)
    if texts or not (pa.types.is_integer(kind) or pa.types.is_floating(kind)):
        return None
    try:
        numbers = np.array(constants, np.int64 if pa.types.is_integer(kind) else np.float64)
    except OverflowError:
        return None
    array = _from_buffer(pa.from_numpy_dtype(numbers.dtype), len(numbers), numbers).cast(kind, safe=False)
    return array if _to_python(array) == list(constants) else None


def _to_python(array: Any) -> list[Any]:
    kind = array.type
    if pa.types.is_date(kind):
        return _to_python(array.cast(pa.timestamp("ms")))
    if pa.types.is_timestamp(kind):
        counts = array.cast(pa.int64()).to_pylist()
        return [None if count is None else Timestamp(count * _NANOSECONDS[kind.unit]) for count in counts]
    if _is_text(kind):  # as bytes, since the text of a row that is rejected need not be valid
        data = array.cast(pa.large_binary()).to_pylist()
        return [None if value is None else value.decode(errors="surrogateescape") for value in data]
    stored: list[Any] = array.to_pylist(maps_as_pydicts="lossy" if pa.types.is_nested(kind) else None)
    if pa.types.is_integer(kind) or pa.types.is_float64(kind):
        return [value if value == value else None for value in stored]  # NaN is null
    if pa.types.is_nested(kind):
        stored = [without_nulls(value) for value in stored]
    if holds_json(kind):
        stored = [with_json_parsed(value, kind) for value in stored]
        # `datasets` stores the string "12" and the number 12 alike.
        return [Cell(value) if isinstance(value, str) else normalized(value) for value in stored]
    if pa.types.is_floating(kind) or pa.types.is_nested(kind):
        stored = [as_written(value, kind) for value in stored]
    return list(map(normalized, stored))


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


def with_json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores values as JSON text where their keys or types differ from row to row."""
    if isinstance(value, str) and is_json(kind):
        # It stores the string "12" and the number 12 alike, so only what cannot be plain text is parsed.
        if value.lstrip().startswith(("{", "[", '"')):
            with suppress(ValueError, RecursionError):
                return json.loads(value)
        return None if value == "null" else value
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {name: with_json_parsed(item, kind.field(name).type) for name, item in value.items()}
    if isinstance(value, list):
        return [with_json_parsed(item, kind.value_type) for item in value]
    return value


def without_nulls(value: Any) -> Any:
    """A struct has every key that any row has. Dropping the null ones gives back the JSON that it was made from."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        if value and isinstance(value[0], tuple):  # pyarrow gives a map as a list of pairs
            return without_nulls(dict(value))
        if value and isinstance(value[0], int):  # such as token ids, of which there are many
            return value
        return [without_nulls(item) for item in value]
    return value


def column_at(table: Any, path: tuple[str, ...]) -> Any:
    """A column, or a member of a struct in it."""
    top_name, *nested_names = path
    column = table.column(top_name)
    for name in nested_names:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def chosen_rows(data: Any, chosen: Array) -> Any:
    """The rows of a chunked array or a table for which `chosen` is true."""
    if chosen.all():
        return data
    try:
        return data.filter(_from_buffer(pa.bool_(), len(chosen), np.packbits(chosen, bitorder="little")))
    except pa.ArrowNotImplementedError:  # as for string views
        rows = [data.slice(index, 1) for index in np.flatnonzero(chosen).tolist()]
        if not rows:
            return data.slice(0, 0)
        if isinstance(data, pa.Table):
            return pa.concat_tables(rows)
        return pa.chunked_array([chunk for row in rows for chunk in row.chunks])


def _from_buffer(kind: Any, length: int, data: Array) -> Any:
    return pa.Array.from_buffers(kind, length, [None, pa.py_buffer(data)])


def _to_numpy(booleans: Any) -> Array:
    """Of a chunked array. What a null gives is arbitrary."""
    booleans = booleans.combine_chunks()
    bits = np.unpackbits(np.frombuffer(booleans.buffers()[1], np.uint8), bitorder="little")
    return bits[booleans.offset : booleans.offset + len(booleans)].view(bool)


def holds_json(kind: Any) -> bool:
    return is_json(kind) or any(holds_json(kind.field(number).type) for number in range(kind.num_fields))


def is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _is_text(kind: Any) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))
