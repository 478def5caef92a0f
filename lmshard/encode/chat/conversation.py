"""A conversation, in the one shape that templates take. shapes.py makes it from a record."""

import ast
import json
import warnings
from typing import Any, NamedTuple

from lmshard.format.events import BadRecord

Message = dict[str, Any]
Note = tuple[str, str]  # an event's reason and detail

REASONING = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    variables: dict[str, Any]  # the record's chat_template_kwargs
    switched_off: frozenset[int] = frozenset()  # the places of the messages whose own flag says not to train on them
    prompt_messages: int = 0  # how many of the messages came from the record's `prompt`
    argument_strings: dict[tuple[int, int], str] = {}  # of the calls that had one, by place of message and of call
    notes: tuple[Note, ...] = ()  # on the record


def bad(detail: str) -> BadRecord:
    return BadRecord("bad_conversation", detail)


def parsed(value: Any, what: str) -> Any:
    """The value or, if it is a string, the JSON that it holds."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise bad(f"{what} is a string that is not valid JSON. Fix the record") from None


def parsed_messages(value: Any) -> Any:
    """Likewise. pandas writes a list to a table as Python prints it."""
    if not isinstance(value, str) or not value.startswith("[{'"):
        return parsed(value, "the list of messages")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # an unknown escape: Python did not print this
            return ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise bad(
            "the list of messages is a printed array, which may have been shortened. Save the data as JSON Lines or "
            "parquet"
        ) from None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
