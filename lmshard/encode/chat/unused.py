"""Keep track of which fields of a record are read, and name the others if they hold long text."""

import re
from typing import Any

from lmshard.encode.chat.conversation import Note
from lmshard.encode.record import ANSWERS
from lmshard.lookup import field_of

_LONG_CHARACTERS = 80  # longer than ids, categories and the names of sources
_BY_CHANCE = 8  # characters
_MEANT_FOR_THE_MODEL = frozenset(  # however short
    {"input", "context", "history", "documents", "system", "system_prompt", "rejected_response", "output", *ANSWERS}
)


class TrackedRecord:
    def __init__(self, record: dict[str, Any]) -> None:
        if not all(map(str.islower, record)):
            record = {name.strip().lower(): field_of(record, name.strip().lower()) for name in record} | record
        self.fields = record
        self._used: set[str] = set()

    def peek(self, *names: str) -> Any:
        """The first of these customary fields that has a value."""
        for name in names:
            if (value := self.fields.get(name)) is not None:
                return value
        return None

    def take(self, *names: str, named: str | None = None) -> Any:
        """Likewise, and it counts as used. A field that a flag has `named` stands in for all of them."""
        if named:
            self._used |= {named.lower(), named.lower().partition(".")[0]}
            return field_of(self.fields, named)
        for name in names:
            if (value := self.fields.get(name)) is not None:
                self._used.add(name)
                return value
        return None

    def is_used(self, name: str) -> bool:
        return name in self._used

    def unused(self, said: list[str]) -> list[Note]:
        """`said` are the texts that were read. A copy of one of them, or a rendering of them all, loses nothing."""
        names = {}
        for name, value in self.fields.items():
            lower = name.strip().lower()
            if lower not in self._used and holds_lost_text(value, said, lower in _MEANT_FOR_THE_MODEL):
                names[lower] = name
        return [("unused_text", ", ".join(f"{name!r:.60}" for name in names.values()))] if names else []


def holds_lost_text(value: Any, said: list[str], at_any_length: bool = False) -> bool:
    if isinstance(value, list | dict):
        items: Any = value
        if isinstance(value, dict):
            items = [item for key, item in value.items() if key not in ("role", "from", "type")]
        return any(holds_lost_text(item, said, at_any_length) for item in items)
    if not isinstance(value, str):
        return False
    is_long_prose = len(value) >= _LONG_CHARACTERS and (" " in value or not value.isascii())  # no address or hash
    return (at_any_length or is_long_prose) and _is_lost(value.strip(), said)


def _is_lost(text: str, said: list[str]) -> bool:
    is_a_copy = any(text in other for other in said)
    return not is_a_copy and not _is_a_rendering(text, said)


def _is_a_rendering(text: str, said: list[str]) -> bool:
    """It holds the last two messages. Very short ones are in any text by chance, unless they stand as words."""
    last_two = [other.strip() for other in said[-2:]]
    if len(last_two) < 2 or not all(other in text for other in last_two):
        return False
    return all(len(other) > _BY_CHANCE or re.search(rf"(?<!\w){re.escape(other)}(?!\w)", text) for other in last_two)
