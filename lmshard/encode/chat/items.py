"""The items of a conversation that a template should write, and marks that show whether and where it does."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from lmshard.encode.chat.conversation import REASONING, Conversation, Message

END_OF_REASONING = "</think>"


class ChatItem(NamedTuple):
    kind: Literal["text", "reasoning", "inline reasoning", "call", "tool"]
    place: int  # of the message, or of the tool
    text: str  # trimmed; of a call or a tool, its name
    number: int = 0  # of a call in its message


def has_end_of_reasoning(content: str) -> bool:
    return "<" in content and END_OF_REASONING in content  # the first test is many times faster


def items_of(message: Message, place: int) -> list[ChatItem]:
    """Those that are not blank."""
    items = []
    content = message["content"]
    reasoning = message.get("reasoning_content")
    if reasoning:
        items.append(ChatItem("reasoning", place, str(reasoning).strip()))
    if message["role"] == "assistant" and END_OF_REASONING in content:
        inline, _, content = content.rpartition(END_OF_REASONING)
        items.append(ChatItem("inline reasoning", place, inline.strip().removeprefix("<think>").strip()))
    items.append(ChatItem("text", place, content.strip()))
    items = [item for item in items if item.text]
    for number, call in enumerate(message.get("tool_calls", ())):
        items.append(ChatItem("call", place, call["function"]["name"], number))
    return items


def tool_item(tool: dict[str, Any], place: int) -> ChatItem:
    return ChatItem("tool", place, str(_definition(tool).get("name") or ""))


def _definition(tool: dict[str, Any]) -> dict[str, Any]:
    function = tool.get("function")
    return function if isinstance(function, dict) else tool


def marks(number: int) -> tuple[str, str]:
    """Letters and digits only, so that no trimming, escaping or encoding changes them."""
    return f"lmshard{number}from", f"lmshard{number}till"


def marked(conversation: Conversation, items: Sequence[ChatItem]) -> Conversation:
    """A copy in which each item holds the two marks of its number in `items`."""
    messages, tools = list(conversation.messages), list(conversation.tools or ())
    strings = dict(conversation.argument_strings)
    for number, item in enumerate(items):
        if item.kind == "tool":
            tools[item.place] = _marked_tool(tools[item.place], "".join(marks(number)))
        elif item.kind == "call":
            messages[item.place] = _marked_call(messages[item.place], item.number, *marks(number))
            strings.pop((item.place, item.number), None)
        else:
            messages[item.place] = _marked_text(messages[item.place], item, *marks(number))
    return conversation._replace(messages=messages, tools=tools or conversation.tools, argument_strings=strings)


def _marked_text(message: Message, item: ChatItem, opening: str, closing: str) -> Message:
    text = opening + item.text + closing
    if item.kind == "reasoning":
        return message | {key: text for key in REASONING if key in message}
    content = message["content"]
    stop = content.rfind(END_OF_REASONING) if item.kind == "inline reasoning" else len(content)
    start = content.rfind(item.text, 0, stop)
    return {**message, "content": content[:start] + text + content[start + len(item.text) :]}


def _marked_call(message: Message, number: int, in_name: str, in_arguments: str) -> Message:
    calls = list(message["tool_calls"])
    function = calls[number]["function"]
    if isinstance(function["arguments"], dict) and function["arguments"]:
        function = {**function, "name": function["name"] + in_name}
        function["arguments"] = {**function["arguments"], "lmshard": in_arguments}
    else:
        function = {**function, "name": function["name"] + in_name + in_arguments}
    calls[number] = {**calls[number], "function": function}
    return {**message, "tool_calls": calls}


def _marked_tool(tool: dict[str, Any], mark: str) -> dict[str, Any]:
    definition = _definition(tool)
    changed = definition | {key: f"{definition.get(key) or ''}{mark}" for key in ("name", "description")}
    return changed if definition is tool else {**tool, "function": changed}
