"""Made-up conversations. What a template does with them shows how it works."""

from typing import Any

from lmshard.encode.chat.conversation import Conversation, Message

TEXTS = ("lmshard first question", "Qlmshard0", "lmshard second question", "Zlmshard1")
ANSWERS = (1, 3)  # the places of the assistant's messages
INSTRUCTION = "lmshard instruction"
THOUGHT = "lmshard thought"
RESULT = "lmshard result"


def of(*messages: Message) -> Conversation:
    return Conversation(list(messages), tools=None, variables={})


def said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def plain(count: int) -> Conversation:
    """The first messages of two questions and their answers."""
    return of(*map(said, ["user", "assistant"] * 2, TEXTS[:count]))


def call(number: int) -> dict[str, Any]:
    function = {"name": f"lmshard_function{number}", "arguments": {"key": f"lmshard value{number}"}}
    return {"id": f"lmshard0{number}", "type": "function", "function": function}  # Mistral wants an id of nine


def calling(*numbers: int) -> Message:
    return {**said("assistant", ""), "tool_calls": [call(number) for number in numbers]}


def tool_use(count: int) -> Conversation:
    """The first messages of a question, a call, its result, and an answer."""
    result = {**said("tool", RESULT), "tool_call_id": call(0)["id"], "name": call(0)["function"]["name"]}
    messages = [said("user", TEXTS[0]), calling(0), result, said("assistant", TEXTS[1])]
    return of(*messages[:count])
