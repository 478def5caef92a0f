"""The shapes that chat records come in, reduced to a conversation."""

from typing import Any, NamedTuple

from lmshard.encode.chat.conversation import Conversation, Message, Note, as_list, bad, parsed, parsed_messages
from lmshard.encode.chat.extras import adopt_extras, said_in
from lmshard.encode.chat.labels import FLAGS, check_verdict, is_switched_off
from lmshard.encode.chat.messages import are_plain, messages_of, text_of, tool_call
from lmshard.encode.chat.unused import TrackedRecord
from lmshard.encode.documents import ChatSettings
from lmshard.encode.record import ANSWERS, MESSAGE_LISTS, PREFERENCE_PAIRS, QUESTIONS, VERDICTS, ChatFields
from lmshard.format.events import BadRecord


class _Turns(NamedTuple):
    """As the record wrote them."""

    prompt: list[Any]  # which is never trained on
    rest: list[Any]


def parse_conversation(fields: dict[str, Any], settings: ChatSettings) -> Conversation:
    if len(fields) == 1 and not any(settings.fields) and are_plain(turns := fields.get("messages")):
        return Conversation(turns, None, {})  # by far the most usual, and all that follows would find nothing
    return _parse_any(TrackedRecord(fields), settings)


def _parse_any(record: TrackedRecord, settings: ChatSettings) -> Conversation:
    refuse_preference_pair(record, settings.fields)
    turns = _turns(record, settings.fields)
    notes = verdict_notes(record, is_prompt_and_completion=bool(turns.prompt))
    prompt = [message for turn in turns.prompt for message in messages_of(turn)]
    rest = turns.rest if are_plain(turns.rest) else [message for turn in turns.rest for message in messages_of(turn)]
    if prompt and rest and rest[0]["role"] != "assistant":
        prompt, rest = _without_repeated_prompt(prompt, rest, notes)
    messages = prompt + rest
    if (not messages or messages[0]["role"] != "system") and (system := record.take("system", "system_prompt")):
        messages.insert(0, {"role": "system", "content": text_of(system)})
    on_messages = adopt_extras(messages, settings.templates, notes)
    tools = _tools(record) or (_tools(TrackedRecord(on_messages)) if on_messages else None)
    variables = parsed(record.take("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not all(isinstance(item, dict) for item in (variables, *(tools or ()))):
        raise bad("each tool, and chat_template_kwargs, must be an object. Fix the record")

    if record.peek("documents") and any("documents" in source for _, source in settings.templates):
        variables = {"documents": parsed(record.take("documents"), "documents")} | variables
    if isinstance(record.peek("loss_mask"), list):
        notes.append(("unclear_flag", "the record's 'loss_mask' is a list"))

    trains_all = settings.train_on == "all"
    flagged = [(place, message) for place, message in enumerate(messages) if not FLAGS.isdisjoint(message)]
    switched_off = frozenset(place for place, message in flagged if is_switched_off(message, trains_all, notes))
    notes += record.unused(said_in(messages))
    return Conversation(
        messages,
        tools,
        variables,
        switched_off=switched_off,
        prompt_messages=len(messages) - len(rest) if prompt else 0,
        argument_strings=_normalize_calls(messages),
        notes=tuple(dict(reversed(notes)).items()),  # the first of each reason
    )


def _without_repeated_prompt(
    prompt: list[Message], rest: list[Message], notes: list[Note]
) -> tuple[list[Message], list[Message]]:
    """A chosen answer often comes with the whole conversation, and the prompt is its start or its last question."""
    wanted = [(message["role"], message["content"].strip()) for message in prompt]
    found = [(message["role"], message["content"].strip()) for message in rest]
    for start in range(len(found) - len(wanted) + 1):
        stop = start + len(wanted)
        if found[start:stop] == wanted:
            return rest[:stop], rest[stop:]
    if prompt[-1]["role"] == "user" and rest[0]["role"] != "tool":
        notes.append(("completion_with_prompt", ""))
    return prompt, rest


def refuse_preference_pair(record: TrackedRecord, named: ChatFields) -> None:
    """Unless a flag, or a whole conversation beside the pair, says what to train on."""
    for chosen, rejected in PREFERENCE_PAIRS:
        if record.peek(chosen) is None or record.peek(rejected) is None:
            continue
        if named.messages_field or named.completion_field or _ends_in_an_answer(record.peek(*MESSAGE_LISTS)):
            record.take(rejected)  # which is left out on purpose
            continue
        raise BadRecord(
            "preference_pair",
            f"the record is a preference pair ({chosen!r} and {rejected!r}), and lmshard does not prepare preference "
            f"training. To fine-tune on one side, pass {_flags_for_one_side(record, named, chosen)}",
        )


def _flags_for_one_side(record: TrackedRecord, named: ChatFields, side: str) -> str:
    if named.prompt_field or record.peek("prompt", "instruction", *MESSAGE_LISTS) is not None:
        return f"--completion-field {side}"
    for name in QUESTIONS:
        if record.peek(name):
            return f"--prompt-field {name} --completion-field {side}"
    return f"--messages-field {side}" if isinstance(record.peek(side), list) else f"--text-field {side}"


def verdict_notes(record: TrackedRecord, is_prompt_and_completion: bool) -> list[Note]:
    notes: list[Note] = []
    for name in VERDICTS:
        if name in record.fields:
            check_verdict(name, record.fields[name], is_prompt_and_completion, notes)
    return notes


def with_context(record: TrackedRecord, prompt: Any, named: ChatFields, *customary: str) -> str:
    """The prompt, then the other fields that ask, with blank lines between."""
    context = record.take(named=named.context_field)
    others = [context] if named.context_field else [record.take(name) for name in customary]
    paragraphs = [paragraph for other in others if other for paragraph in as_list(other)]
    return "\n\n".join(text_of(text) for text in (prompt, *paragraphs) if text)


def with_missing_context(record: TrackedRecord, prompt: Any, named: ChatFields) -> Any:
    """A finished prompt may hold its context already. Call this when the completion has been taken."""
    if named.context_field:
        return with_context(record, prompt, named)
    if not isinstance(prompt, str):
        return prompt
    texts = {name: record.peek(name) for name in ("input", "context") if not record.is_used(name)}
    missing = [name for name, text in texts.items() if isinstance(text, str) and text.strip() not in prompt]
    return with_context(record, prompt, named, *missing)


def _ends_in_an_answer(turns: Any) -> bool:
    turns = parsed_messages(turns)
    return isinstance(turns, list) and bool(turns) and messages_of(turns[-1])[-1]["role"] == "assistant"


def _turns(record: TrackedRecord, named: ChatFields) -> _Turns:
    has_own_prompt = named.prompt_field or (named.completion_field and record.peek("prompt", "instruction") is not None)
    if named.messages_field or not has_own_prompt:
        turns = record.take(*MESSAGE_LISTS, named=named.messages_field)
        if turns is not None:
            return _listed_turns(record, turns, named)
        if named.messages_field:
            raise BadRecord("missing_field", "")
    if not named.prompt_field and record.peek("instruction") is not None:
        return _instruction_turns(record, named)
    prompt = record.take("prompt", named=named.prompt_field)
    if prompt is None:
        raise BadRecord("null" if record.fields.keys() & MESSAGE_LISTS else "missing_field", "")
    completion = completion_of(record, named, *ANSWERS)
    return _Turns(_as_turns(with_missing_context(record, prompt, named), "user"), _as_turns(completion, "assistant"))


def completion_of(record: TrackedRecord, named: ChatFields, *customary: str) -> Any:
    completion = record.take(*customary, named=named.completion_field)
    if completion is None:
        wanted = named.completion_field or customary[0]
        present = ", ".join(f"{name!r:.40}" for name in list(record.fields)[:20])
        raise bad(f"the record has no {wanted!r}. Of its fields ({present}), name the answer with --completion-field")
    return str(completion) if type(completion) is int else completion


def _listed_turns(record: TrackedRecord, turns: Any, named: ChatFields) -> _Turns:
    turns = parsed_messages(turns)
    if not isinstance(turns, list):
        raise bad(f"{named.messages_field or 'messages'!r} is not a list of messages. Fix the record")
    if named.context_field:
        raise bad("--context-field goes with a prompt, and this record is a list of messages. Leave it out")
    if named.completion_field or (record.peek(*ANSWERS, "output") and not _ends_in_an_answer(turns)):
        return _Turns(turns, _as_turns(completion_of(record, named, *ANSWERS, "output"), "assistant"))
    return _Turns([], turns)


def _instruction_turns(record: TrackedRecord, named: ChatFields) -> _Turns:
    """Alpaca's columns, or Dolly's."""
    history = parsed(record.take("history") or [], "history")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise bad("'history' is not a list of [question, answer] pairs. Fix the record")
    prompt = with_context(record, record.take("instruction"), named, "input", "context")
    turns = []
    for question, answer in [*history, (prompt, completion_of(record, named, "output", *ANSWERS))]:
        turns.append({"role": "user", "content": question})
        turns.append({"role": "assistant", "content": answer})
    return _Turns([], turns)


def _as_turns(value: Any, role: str) -> list[Any]:
    """A prompt or a completion is a message, a list of them, or the content of one."""
    if isinstance(value, dict):
        return as_list(value.get("messages") or value)
    is_parts = isinstance(value, list) and all(isinstance(item, dict) and "type" in item for item in value)
    if isinstance(value, list) and not (value and is_parts and "role" not in value[0]):
        return value
    return [{"role": role, "content": value}]


def _tools(record: TrackedRecord) -> list[Any] | None:
    """The list, and each tool in it, may be written as a JSON string."""
    written = record.take("tools", "available_tools")
    if not written and isinstance(prompt := record.peek("input"), dict):  # as in OpenAI's preference pairs
        written = prompt.get("tools")
    if tools := parsed(written or None, "tools"):
        return [parsed(tool, "a tool") for tool in as_list(tools)]
    if functions := parsed(record.take("functions") or None, "functions"):  # OpenAI's older name
        return [{"type": "function", "function": parsed(function, "a tool")} for function in as_list(functions)]
    return None


def _normalize_calls(messages: list[Message]) -> dict[tuple[int, int], str]:
    """Put every tool call in one form, and return the arguments that were written as strings."""
    strings = {}
    for place, message in enumerate(messages):
        for number, written in enumerate(message.get("tool_calls", ())):
            message["tool_calls"][number], string = tool_call(written)
            if string is not None:
                strings[place, number] = string
    return strings
