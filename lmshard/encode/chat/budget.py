"""How much a chat template may do for one conversation. The limits depend on that conversation alone."""

from collections.abc import Collection, MappingView
from typing import Any

from lmshard.encode.chat.conversation import Conversation

STEPS = 250_000
STEPS_A_CHARACTER = 4  # of the conversation
STEPS_A_PAIR = 4  # of its messages and tool calls, since some templates scan them all for each one
CHARACTERS = 16_000_000
CHARACTERS_A_CHARACTER = 8
DEPTH = 100  # of calls
_ITEM_CHARACTERS = 8  # what a number, or a place in a list, counts as
_CHARACTERS_A_STEP = 1024  # making a long value is work too
_MOST_REMEMBERED = 64
_TEXTS = (str, bytes)
_CONTAINERS = (list, tuple, set, MappingView)


class Runaway(BaseException):
    """The template went over a limit. It is no Exception, because Jinja swallows some of those."""


def size_of(value: Any) -> int:
    """Roughly the characters that printing it would take. A value that it holds twice counts twice."""
    if isinstance(value, _TEXTS):
        return len(value)
    if isinstance(value, dict):
        return _size_of_items(value) + _size_of_items(value.values())
    if isinstance(value, int):
        return value.bit_length() // 3
    if isinstance(value, _CONTAINERS):
        return _size_of_items(value)  # type: ignore[arg-type]
    return 0


def _size_of_items(items: Collection[Any]) -> int:
    return _ITEM_CHARACTERS * len(items) + sum(map(size_of, items))


class Budget:
    """Each rendering starts with the fixed limits. Measuring the conversation waits until one of them is met."""

    def __init__(self) -> None:
        self.renderings = 0
        self._sizes: dict[int, tuple[Any, int]] = {}  # by id; holding the value keeps its id from being reused
        self.begin(None)

    def begin(self, conversation: Conversation | None) -> None:
        self.renderings += 1
        self.running = True
        self.most_characters = CHARACTERS
        self.added_steps = 0
        self._steps_left = STEPS
        self._unmeasured = conversation

    def step(self) -> bool:
        """True, so that it can be part of a loop's condition."""
        self._steps_left -= 1
        if self._steps_left < 0:
            self._out_of_steps()
        return True

    def made(self, value: Any) -> Any:
        """Count a new value, and return it."""
        size = len(value) if type(value) is str else size_of(value)
        if size >= _CHARACTERS_A_STEP:
            self.spend(size)
        return value

    def add(self, left: Any, right: Any) -> Any:
        if not isinstance(left, list | tuple):
            return self.made(left + right)
        # A list that grows by one item at a time would otherwise be measured whole each time.
        size = self._remembered_size(left) + self._remembered_size(right)
        self.spend(size)
        result = left + right
        if len(self._sizes) >= _MOST_REMEMBERED:
            self._sizes.clear()
        self._sizes[id(result)] = (result, size)
        return result

    def _remembered_size(self, value: Any) -> int:
        known = self._sizes.get(id(value))
        return known[1] if known else size_of(value)

    def spend(self, characters: int) -> None:
        """Count the making of one value of this size."""
        self.require_room(characters)
        self._steps_left -= characters // _CHARACTERS_A_STEP
        if self._steps_left < 0:
            self._out_of_steps()

    def require_room(self, characters: int) -> None:
        if characters > self.most_characters:
            self.measure()
        if characters > self.most_characters:
            raise Runaway(f"makes a text or list of over {self.most_characters:,} characters")

    def _out_of_steps(self) -> None:
        self.measure()
        if self._steps_left < 0:
            raise Runaway(f"takes over {STEPS + self.added_steps:,} steps")

    def measure(self) -> None:
        """Raise the limits by what the conversation allows, if that is not done yet."""
        conversation = self._unmeasured
        if conversation is None:
            return
        self._unmeasured = None
        characters = size_of(conversation)
        items = sum(1 + len(message.get("tool_calls", ())) for message in conversation.messages)
        self.added_steps = STEPS_A_CHARACTER * characters + STEPS_A_PAIR * items * items
        self._steps_left += self.added_steps
        self.most_characters += CHARACTERS_A_CHARACTER * characters
