"""Find the values of a condition's fields in parsed records. Names are matched as --text-field is."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from lmshard.format.layout import Array
from lmshard.lookup import MISSING, match_name
from lmshard.options.condition.tree import Test
from lmshard.sources.where.values import Cell, TextCell, as_cell, plain

Opener = Callable[[str, Any], Any]  # from a field's name and stored value to what the tests take


def open_value(name: str, value: Any) -> Any:
    """A line of JSON is parsed only as far as a test needs, so its values may still be raw."""
    if isinstance(value, msgspec.Raw):
        try:
            value = msgspec.json.decode(value)
        except (ValueError, RecursionError):
            with suppress(ValueError, RecursionError):  # then no test will take it
                value = json.loads(bytes(value).decode(errors="surrogateescape"))
    return plain(value)


def cell_opener(text_fields: tuple[str, ...] = ()) -> Opener:
    documents = {field.casefold() for field in text_fields}

    def open_cell(name: str, value: Any) -> Any:
        if value and isinstance(value, str) and name.strip().casefold() in documents:
            return TextCell(value)
        return as_cell(value)

    return open_cell


def reach(record: Any, field: str, opener: Opener) -> Any:
    """A field's value, or MISSING."""
    if isinstance(record, Cell):
        record, opener = record.unpacked(), cell_opener()
    if not isinstance(record, dict):
        return MISSING
    head, dot, rest = field.partition(".")
    if field in record:
        return opener(field, record[field])
    if (name := match_name(record, field)) is not None:
        return opener(name, record[name])
    if dot and (name := head if head in record else match_name(record, head)) is not None:
        return reach(opener(name, record[name]), rest, open_value)
    return MISSING


class RecordColumns:
    def __init__(self, records: list[Any], opener: Opener) -> None:
        self._records = records
        self._opener = opener

    def values(self, field: str, places: Array) -> list[Any]:
        found = (reach(self._records[place], field, self._opener) for place in places.tolist())
        return [None if value is MISSING else value for value in found]

    def shortcut(self, test: Test, places: Array) -> None:
        return None
