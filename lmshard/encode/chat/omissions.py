"""Check a conversation against its rendering: what has the template left out?

Most items are found in their turn as they stand. The others may only have been escaped or moved, so the conversation
is rendered once more with marks in them. An item whose marks do not come out is left out.
"""

import json
from typing import NamedTuple

from lmshard.encode.chat.conversation import Conversation, Message
from lmshard.encode.chat.dialect import Dialect
from lmshard.encode.chat.items import ChatItem, has_end_of_reasoning, items_of, marked, marks, tool_item
from lmshard.encode.chat.tracer import Rendering
from lmshard.format.events import BadRecord

_SHORT = 32  # characters; a text that is shorter may be the template's own by chance


class Omission(NamedTuple):
    item: ChatItem
    whole: bool


def find_omissions(dialect: Dialect, conversation: Conversation, rendering: Rendering, first: int) -> list[Omission]:
    """Of the messages from the place `first` on, and of the tools if that is 0."""
    doubtful = []
    for place in range(first, len(conversation.messages)):
        if _is_plainly_there(conversation.messages[place], rendering, place):
            continue
        for item in _doubtful_items(dialect, conversation, rendering, place):
            if item.kind == "call" and not dialect.writes_call_arguments and item.text not in rendering.text:
                return [Omission(item, True)]  # the record is bad, whatever else is left out
            doubtful.append(item)
    tools = conversation.tools if conversation.tools and not first else []
    if tools and "tools" not in dialect.template.source:
        unread = [Omission(tool_item(tool, place), True) for place, tool in enumerate(tools)]
        return unread + _omitted(dialect, conversation, rendering, doubtful)
    if tools:
        doubtful += _doubtful_tools(dialect, conversation, rendering)
    return _omitted(dialect, conversation, rendering, doubtful)


def _omitted(
    dialect: Dialect, conversation: Conversation, rendering: Rendering, doubtful: list[ChatItem]
) -> list[Omission]:
    if not doubtful:
        return []
    try:
        again = dialect.render(marked(conversation, doubtful))
    except BadRecord:  # the template looks at what the marks changed
        return [Omission(item, True) for item in doubtful if not _count(item.text, _turn_of(item, rendering))]
    omissions = []
    whole_text = again.text.lower()
    for number, item in enumerate(doubtful):
        # A result may repeat the name of a call that is itself left out.
        text = _turn_of(item, again).lower() if item.kind == "call" else whole_text
        found = [mark in text for mark in marks(number)]
        if not all(found):
            omissions.append(Omission(item, whole=not any(found)))
    return omissions


def _turn_of(item: ChatItem, rendering: Rendering) -> str:
    if item.kind == "tool" or item.place not in rendering.turns:
        return rendering.text
    start, end = rendering.turns[item.place]
    return rendering.text[start:end]


def _is_plainly_there(message: Message, rendering: Rendering, place: int) -> bool:
    """The usual case, kept quick: a message that is only text."""
    if "tool_calls" in message or "reasoning_content" in message:
        return False
    content = message["content"]
    if len(content) < _SHORT and message["role"] not in ("user", "assistant"):
        return False
    if place == 0 and 0 not in rendering.turns:  # a system prompt is often written before the loop
        start, end = 0, rendering.turns.get(1, (0, 0))[0]
    else:
        start, end = rendering.turns.get(place, (0, 0))
    wanted, text = content.strip(), rendering.text
    likely = text.find(wanted[:_SHORT], start, end)  # a search for a long text takes long to set up
    if likely < 0 or not (text.startswith(wanted, likely, end) or text.find(wanted, likely, end) >= 0):
        return False
    return not has_end_of_reasoning(content)


def _doubtful_items(dialect: Dialect, conversation: Conversation, rendering: Rendering, place: int) -> list[ChatItem]:
    """An item is surely there if its turn holds it as often as the messages do that could have put it there."""
    items = items_of(conversation.messages[place], place)
    if not items:
        return []
    is_traced = place in rendering.turns
    written = _turn_of(items[0], rendering)
    given = "\0".join(map(_all_text, [conversation.messages[place]] if is_traced else conversation.messages))
    doubtful = []
    for item in items:
        is_there = _count(item.text, written) >= given.count(item.text)
        if item.kind == "call":
            is_there = is_there and is_traced and _writes_calls_of(dialect, conversation.messages[place])
        if not is_there or _may_be_the_templates(item, dialect):
            doubtful.append(item)
    return doubtful


def _writes_calls_of(dialect: Dialect, message: Message) -> bool:
    return dialect.writes_every_call if len(message["tool_calls"]) > 1 else dialect.writes_call_arguments


def _all_text(message: Message) -> str:
    texts = [message["content"], str(message.get("reasoning_content", ""))]
    for call in message.get("tool_calls", ()):
        texts += [call["function"]["name"], str(call["function"]["arguments"])]
    return "\0".join(texts)


def _count(text: str, written: str) -> int:
    """As it stands, or else as a JSON string has it."""
    return written.count(text) or written.count(json.dumps(text, ensure_ascii=False)[1:-1])


def _may_be_the_templates(item: ChatItem, dialect: Dialect) -> bool:
    return len(item.text) < _SHORT and dialect.spells(item.text)


def _doubtful_tools(dialect: Dialect, conversation: Conversation, rendering: Rendering) -> list[ChatItem]:
    """Calls and results name tools too, so their turns are not searched."""
    text, outside, position, given = rendering.text, [], 0, []
    for place, message in enumerate(conversation.messages):
        start, end = rendering.turns.get(place, (-1, -1))
        if message["role"] in ("system", "developer", "user") or start < 0:
            given.append(_all_text(message))
        elif start >= position:
            outside.append(text[position:start])
            position = end
    written, said = "\0".join([*outside, text[position:]]), "\0".join(given)
    doubtful = []
    for place, tool in enumerate(conversation.tools or ()):
        item = tool_item(tool, place)
        mentions = said.count(item.text)
        is_there = written.count(item.text) > mentions if mentions else item.text in written
        if not is_there or _may_be_the_templates(item, dialect):
            doubtful.append(item)
    return doubtful
