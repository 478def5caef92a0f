"""From Arrow's nested values back to the JSON that they were made from."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa

_JSON = "arrow.json"


def is_plain(kind: Any) -> bool:
    """Whether a type holds only text, numbers and truth values. Others, such as images, can be huge."""
    if pa.types.is_dictionary(kind):
        return is_plain(kind.value_type)
    if _is_json(kind):
        return True
    if pa.types.is_nested(kind):
        return all(is_plain(child) and not pa.types.is_floating(child) for child in _children(kind))  # no embeddings
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
    return bool(is_text or pa.types.is_boolean(kind) or pa.types.is_integer(kind) or pa.types.is_floating(kind))


def outline_of(schema: Any) -> dict[str, Any]:
    """A record shaped like the schema."""

    def empty(kind: Any) -> Any:
        if pa.types.is_struct(kind):
            return outline_of(kind)
        return [] if pa.types.is_nested(kind) else ""

    return {field.name: empty(field.type) for field in schema}


def column_at(table: Any, path: tuple[str, ...]) -> Any:
    """A column, or a member of a struct in it."""
    top_name, *nested_names = path
    column = table.column(top_name)
    for name in nested_names:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def holds_json(kind: Any) -> bool:
    return _is_json(kind) or any(map(holds_json, _children(kind)))


def with_json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` stores values as JSON text where their keys or types differ from row to row."""
    if isinstance(value, str) and _is_json(kind):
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


def _is_json(kind: Any) -> bool:
    return getattr(kind, "extension_name", None) == _JSON


def _children(kind: Any) -> list[Any]:
    return [kind.field(number).type for number in range(kind.num_fields)]
