"""A message's keys beyond its role, text, reasoning and calls. Some templates know them, and others lose them."""

import functools
import re
from typing import Any

from lmshard.encode.chat.conversation import REASONING, Message, Note, as_list, parsed
from lmshard.encode.chat.labels import FLAGS
from lmshard.encode.chat.unused import holds_lost_text
from lmshard.format.events import BadRecord

Templates = tuple[tuple[str, str], ...]  # each name and source

_USUAL = frozenset({"role", "content", "tool_calls", "tool_call_id", "name", *REASONING, *FLAGS})


@functools.lru_cache(maxsize=256)
def reads_key(templates: Templates, key: str) -> bool:
    name = re.escape(key)
    return any(re.search(rf"""['"]{name}['"]|\.{name}\b""", source) for _, source in templates)


def adopt_extras(messages: list[Message], templates: Templates, notes: list[Note]) -> dict[str, Any]:
    """Of the keys that no template reads, make calls into `tool_calls`, and return the definitions of tools."""
    definitions = {}
    for place, message in enumerate(messages):
        if message.keys() <= _USUAL:
            continue
        for key in sorted(message.keys() - _USUAL):
            value = message[key]
            if not value or reads_key(templates, key):
                continue
            if key == "function_calls":
                message.setdefault("tool_calls", []).extend(_calls(value, place))
            elif key in ("tools", "functions"):
                definitions[key] = value
            # An object is usually metadata, such as a browser's headers.
            elif not isinstance(value, dict) and holds_lost_text(value, said_in(messages)):
                notes.append(("unused_text", f"{key!r:.60} of message {place + 1}"))
    return definitions


def said_in(messages: list[Message]) -> list[str]:
    return [message["content"] for message in messages]


def _calls(written: Any, place: int) -> list[Any]:
    try:
        return as_list(parsed(written, "a tool call"))
    except BadRecord:
        raise BadRecord(
            "template_drops_tool_call",
            f"the chat template leaves out the 'function_calls' of message {place + 1}. Pass one that writes them "
            "with --chat-template, or write them as 'tool_calls'",
        ) from None
