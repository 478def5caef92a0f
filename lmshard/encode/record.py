"""What kind of record this is, from its fields."""

import string
from collections.abc import Iterable
from typing import Any

_CHAT_SHAPES = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("prompt", "completion"),
)
_CHAT_EXTRAS = ("input", "history", "system", "tools", "chat_template_kwargs")


def field_of(record: dict[str, Any], name: str) -> Any:
    """A field, by its name, the only name that differs in letter case alone, or a dotted path. None if absent."""
    if name in record:
        return record[name]
    fits = [key for key in record if key.strip().casefold() == name.casefold()]
    if len(fits) == 1:
        return record[fits[0]]
    head, dot, rest = name.partition(".")
    parent = field_of(record, head) if dot else None
    return field_of(parent, rest) if isinstance(parent, dict) else None


def columns_of(kind: str, choice_fields: tuple[str, ...]) -> tuple[str, ...] | None:
    """The fields that an encoder reads from whole records. Text needs none but its own."""
    if kind == "chat":
        return (*(name for shape in _CHAT_SHAPES for name in shape), *_CHAT_EXTRAS)
    return (*choice_fields, *string.ascii_uppercase) if kind == "choice" else None


def guess_kind(records: Iterable[dict[str, Any]], choice_fields: tuple[str, ...]) -> str:
    """A list of messages wins over a text, which is often only its rendering. A text wins over all else."""
    for record in records:
        present = {
            name
            for name in (*(columns_of("chat", ()) or ()), *choice_fields[:2], "A", "text", "content")
            if field_of(record, name) is not None
        }
        if any(isinstance(field_of(record, shape[0]), list) for shape in _CHAT_SHAPES[:3]):
            return "chat"
        if present & {"text", "content"}:
            return "text"
        if choice_fields[0] in present and present & {choice_fields[1], "A"}:
            return "choice"
        if any(present.issuperset(shape) for shape in _CHAT_SHAPES):
            return "chat"
    return "text"
