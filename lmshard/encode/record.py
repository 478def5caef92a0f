"""What kind of record this is, from its fields."""

import string
from collections.abc import Iterable
from typing import Any

from lmshard.lookup import field_of

MESSAGE_LISTS = ("messages", "conversations", "conversation")
_CHAT_SHAPES = (*((name,) for name in MESSAGE_LISTS), ("instruction", "output"), ("prompt", "completion"))
_CHAT_EXTRAS = ("input", "history", "system", "tools", "chat_template_kwargs")


def columns_of(kind: str, choice_fields: tuple[str, ...]) -> tuple[str, ...] | None:
    """The fields that an encoder reads from whole records. Text needs none but its own."""
    if kind == "chat":
        return (*(name for shape in _CHAT_SHAPES for name in shape), *_CHAT_EXTRAS)
    return (*choice_fields, *string.ascii_uppercase) if kind == "choice" else None


def guess_kind(records: Iterable[dict[str, Any]], choice_fields: tuple[str, ...]) -> str:
    """A list of messages wins over a text, which is often only its rendering. A text wins over all else."""
    question, choices = choice_fields[:2]
    for record in records:
        if any(isinstance(field_of(record, name), list) for name in MESSAGE_LISTS):
            return "chat"
        if _has(record, "text") or _has(record, "content"):
            return "text"
        if _has(record, question, choices) or _has(record, question, "A"):
            return "choice"
        if any(_has(record, *shape) for shape in _CHAT_SHAPES):
            return "chat"
    return "text"


def _has(record: dict[str, Any], *names: str) -> bool:
    return all(field_of(record, name) is not None for name in names)
