"""The shapes that chat records come in, reduced to the one that templates take."""

import json
from typing import Any, NamedTuple

from lmshard.encode.record import MESSAGE_LISTS
from lmshard.format.events import BadRecord
from lmshard.lookup import field_of

Message = dict[str, Any]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("gpt", "model", "chatgpt", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    "human": "user",
}
REASONING = ("reasoning_content", "thinking", "reasoning")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None
    variables: dict[str, Any]  # the record's chat_template_kwargs
    switched_off: frozenset[int] = frozenset()  # the places of the messages whose own flag says not to train on them
    prompt_messages: int = 0  # how many of the messages came from the record's `prompt`
    argument_strings: dict[tuple[int, int], str] = {}  # of the calls that had one, by place of message and of call
    notes: tuple[tuple[str, str], ...] = ()  # the reason and the detail of each note on the record


def bad(detail: str) -> BadRecord:
    return BadRecord("bad_conversation", detail)


def parse_conversation(record: dict[str, Any]) -> Conversation:
    if not all(map(str.islower, record)):
        record = {name.strip().lower(): field_of(record, name.strip().lower()) for name in record}
    messages = [_message(turn) for turn in _turns(record)]
    system = record.get("system")
    if system and (not messages or messages[0]["role"] != "system"):
        messages.insert(0, {"role": "system", "content": _content(system)})
    tools = _tools(record)
    variables = _parsed(record.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not all(isinstance(item, dict) for item in (variables, *(tools or ()))):
        raise bad("each tool, and chat_template_kwargs, must be an object. Fix the record")
    return Conversation(messages, tools, variables)


def _tools(record: dict[str, Any]) -> list[Any] | None:
    """The record's tools. The list, and each tool in it, may be written as a JSON string."""
    if not record.get("tools"):
        return None
    tools = _parsed(record["tools"], "tools")
    if not tools:
        return None
    return [_parsed(tool, "a tool") for tool in _as_list(tools)]


def _turns(record: dict[str, Any]) -> list[Any]:
    for name in MESSAGE_LISTS:
        if record.get(name) is not None:
            turns = _parsed(record[name], name)
            if not isinstance(turns, list):
                raise bad(f"{name!r} is not a list of messages. Fix the record")
            return turns
    if record.get("instruction") is not None:
        return _alpaca_turns(record)
    if record.get("prompt") is not None:
        return _as_turns(record["prompt"], "user") + _as_turns(record.get("completion"), "assistant")
    raise BadRecord("null" if record.keys() & MESSAGE_LISTS else "missing_field", "")


def _alpaca_turns(record: dict[str, Any]) -> list[Any]:
    history = _parsed(record.get("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise bad("'history' is not a list of [question, answer] pairs. Fix the record")
    prompt = "\n\n".join(_content(record[name]) for name in ("instruction", "input") if record.get(name))
    turns = []
    for question, answer in [*history, (prompt, record.get("output"))]:
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": answer})
    return turns


def _as_turns(value: Any, role: str) -> list[Any]:
    """A prompt or a completion is either a list of messages or the content of one message."""
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise bad("a message is not an object with a role and content. Fix the record")
    message = {key: value for key, value in turn.items() if value is not None}
    speaker = message.pop("role", None) or message.pop("from", None)
    content = message.pop("content") if "content" in message else message.pop("value", None)
    role = _ROLES.get(speaker.lower()) if isinstance(speaker, str) else None
    if role is None:
        raise BadRecord("unknown_role", f"the role {speaker!r:.60} is unknown. Use system, user, assistant or tool")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker == "function_call":  # ShareGPT writes a call as the content of such a turn
        calls = content
        content = None
    reasoning = next((message[key] for key in REASONING if key in message), None)
    if content is None and not calls and reasoning is None:
        raise bad(f"a message of the {role} has no content. Fix the record")
    message = {"role": role, "content": "" if content is None else _content(content), **message}
    if calls:
        calls = _parsed(calls, "a tool call")
        message["tool_calls"] = [_tool_call(call) for call in _as_list(calls)]
    if reasoning is not None:  # templates know it by these two names
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise bad("a message's content is neither text nor a list of parts. Fix the record")
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise bad("a message has a part that is not text, such as an image. Remove it")
    return "".join(texts)  # type: ignore[arg-type]


def _tool_call(call: Any) -> dict[str, Any]:
    if not isinstance(call, dict):
        call = {}  # refused below, as having no name
    call = {key: value for key, value in call.items() if value is not None}
    if "function" not in call:  # a bare name and arguments, as ShareGPT has them
        function = {key: call.pop(key) for key in ("name", "arguments") if key in call}
        call = {"type": "function", **call, "function": function}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise bad("a tool call has no name. Fix the record")
    if "arguments" not in function and (call.keys() | function.keys()) & {"parameters", "args", "input"}:
        raise bad("a tool call's arguments have another name. Rename them to 'arguments'")
    # Templates expect an object, and some would quote a string a second time.
    arguments = _parsed(function.get("arguments") or {}, "a tool call's arguments")
    return {**call, "function": {**function, "arguments": arguments}}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parsed(value: Any, what: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise bad(f"{what} is a string that is not valid JSON. Fix the record") from None
