"""Keep track of which fields of a record are read, and name the others if they hold long text."""

from collections.abc import Iterator
from typing import Any

from lmshard.encode.chat.conversation import Note
from lmshard.lookup import field_of

_LONG_CHARACTERS = 80  # longer than ids, categories and the names of sources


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

    def unused(self, said: list[str]) -> list[Note]:
        """`said` are the texts that were read. A copy of one of them, or a rendering of them all, loses nothing."""
        names = {}
        for name, value in self.fields.items():
            lower = name.strip().lower()
            if lower not in self._used and any(_is_lost(text, said) for text in _long_texts(value)):
                names[lower] = name
        return [("unused_text", ", ".join(f"{name!r:.60}" for name in names.values()))] if names else []


def _long_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        is_prose = " " in value or not value.isascii()  # and no address or hash
        if len(value) >= _LONG_CHARACTERS and is_prose:
            yield value.strip()
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _long_texts(item)


def _is_lost(text: str, said: list[str]) -> bool:
    is_a_copy = any(text in other for other in said)
    is_a_rendering = len(said) > 1 and all(other.strip() in text for other in said[-2:])
    return not is_a_copy and not is_a_rendering
