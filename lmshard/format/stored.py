"""Objects that are stored as JSON, and that gain fields from one release to the next.

A new field of a dataclass takes a default: the value that describes what earlier releases did. It is filled in on
reading.
"""

import dataclasses
import functools
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

T = TypeVar("T")

# A framework that saves a state may hand back numpy's numbers, tuples for lists, and mappings of its own.
_ACCEPTED: dict[Any, Any] = {int: numbers.Integral, float: numbers.Real, list: (list, tuple), dict: Mapping}
_hints: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


class Malformed(ValueError):
    """The message completes a sentence about the stored object, such as "it lacks 'seed'"."""


def from_stored(shape: type[T], stored: Mapping[str, Any]) -> T:
    """Keys that `shape` does not know are passed over."""
    values = {}
    for field in _fields(shape):
        if field.name in stored:
            require_type([stored[field.name]], _hints(shape)[field.name], field.name)
            values[field.name] = stored[field.name]
        elif field.default is dataclasses.MISSING:
            raise Malformed(f"it lacks {field.name!r}")
    return shape(**values)


def without_defaults(instance: Any) -> dict[str, Any]:
    """The stored form. It leaves out fields at their default, so a new field changes no byte until it is used."""
    values = {field: getattr(instance, field.name) for field in _fields(instance)}
    return {field.name: value for field, value in values.items() if value != field.default}


def require(condition: bool, name: str) -> None:
    if not condition:
        raise Malformed(f"{name!r} has a value that cannot be right")


def require_type(values: list[Any], hint: Any, name: str) -> None:
    """Check that each value is what the annotation says. Taking many at once keeps a long list of shards quick."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return
    if origin is Literal:
        require(all(value in arguments for value in values), name)
    elif origin in (typing.Union, types.UnionType):
        _require_instances(values, arguments, name)
        for option in arguments:
            classes = _classes(option)
            its_types = {found for found in set(map(type, values)) if issubclass(found, classes)}
            require_type([value for value in values if type(value) in its_types], option, name)
    else:
        _require_instances(values, (hint,), name)
    if origin is list:
        require_type([item for value in values for item in value], arguments[0], name)
    elif origin is dict:
        require_type([item for value in values for item in value.values()], arguments[1], name)
    elif typing.is_typeddict(hint):
        for key, its_hint in _hints(hint).items():
            present = [value[key] for value in values if key in value]
            if len(present) < len(values) and key in hint.__required_keys__:
                raise Malformed(f"it lacks {key!r}")
            require_type(present, its_hint, key)


def _require_instances(values: list[Any], hints: tuple[Any, ...], name: str) -> None:
    for found in set(map(type, values)):
        is_bool_for_number = found is bool and bool not in hints
        if is_bool_for_number or not issubclass(found, tuple(map(_classes, hints))):
            raise Malformed(f"{name!r} holds a value of type {found.__name__}")


def _classes(hint: Any) -> Any:
    """What `isinstance` takes for an annotation."""
    plain = dict if typing.is_typeddict(hint) else typing.get_origin(hint) or hint
    return _ACCEPTED.get(plain, plain)


def _fields(shape: Any) -> tuple[dataclasses.Field[Any], ...]:
    return dataclasses.fields(shape)
