"""Dataclasses that are stored as JSON objects, and that gain fields from one release to the next.

A new field takes a default: the value that describes what earlier releases did. It is filled in on reading.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")


class Malformed(ValueError):
    """The message completes a sentence about the stored object, such as "it lacks 'seed'"."""


def from_stored(shape: type[T], stored: Mapping[str, Any]) -> T:
    """Keys that `shape` does not know are passed over."""
    values = {}
    for field in _fields(shape):
        if field.name in stored:
            values[field.name] = stored[field.name]
        elif field.default is dataclasses.MISSING:
            raise Malformed(f"it lacks {field.name!r}")
    return shape(**values)


def without_defaults(instance: Any) -> dict[str, Any]:
    """The stored form. It leaves out fields at their default, so a new field changes no byte until it is used."""
    values = {field: getattr(instance, field.name) for field in _fields(instance)}
    return {field.name: value for field, value in values.items() if value != field.default}


def _fields(shape: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(shape)
