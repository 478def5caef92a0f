"""A conversation's documents as text, each with the characters that are trained."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from lmshard.encode.chat.conversation import REASONING, Conversation
from lmshard.encode.chat.dialect import Dialect
from lmshard.encode.chat.items import ChatItem, has_end_of_reasoning, items_of, marked, marks
from lmshard.encode.chat.offsets import Span
from lmshard.encode.chat.omissions import Omission, find_omissions
from lmshard.encode.chat.tags import TaggedAnswers
from lmshard.encode.chat.tracer import Rendering
from lmshard.encode.chat.turns import TracedAnswers, no_span
from lmshard.encode.documents import ChatSettings
from lmshard.errors import LmshardError
from lmshard.format.events import BadRecord

NO_ANSWER = "the conversation has no assistant turn to train on. Remove it, or pass --train-on all"
_KNOWN_KEYS = {"role", "content", "name", *REASONING}


class Draft(NamedTuple):
    text: str
    spans: list[Span]  # what is trained; with --train-on all, what is not


class Drafts(NamedTuple):
    documents: list[Draft]
    notes: dict[str, str]  # the detail by the reason


class Drafter:
    def __init__(self, dialect: Dialect, settings: ChatSettings, added_tokens: list[str]) -> None:
        self.dialect = dialect
        self._train_on, self._per_turn = settings.train_on, settings.per_turn
        self._answers: TaggedAnswers | TracedAnswers | None = None
        try:
            has_tags = dialect.template.has_tags
            self._answers = TaggedAnswers(dialect) if has_tags else TracedAnswers(dialect, added_tokens)
        except LmshardError:
            if self._train_on != "all":
                raise

    def drafts(self, conversation: Conversation) -> Drafts:
        """Raises BadRecord if there are none."""
        if self._train_on == "all":
            return self._everything(conversation)
        places = self._trained_answers(conversation)
        if self._per_turn and places:
            return self._turn_by_turn(conversation, places)
        rendering, omissions = self._checked(conversation)
        if not self._says_something(conversation, rendering, places, omissions):
            raise _nothing_to_train(conversation, places, omissions)
        spans = self._trained_spans(conversation, rendering, places)
        return Drafts([Draft(rendering.text, spans)], self._notes(conversation, omissions))

    def _trained_answers(self, conversation: Conversation) -> list[int]:
        places = [
            place
            for place, message in enumerate(conversation.messages)
            if message["role"] == "assistant" and _may_be_trained(conversation, place)
        ]
        return places[-1:] if self._train_on == "last" else places

    def _checked(self, conversation: Conversation, first: int = 0) -> tuple[Rendering, list[Omission]]:
        rendering = self.dialect.render(conversation)
        omissions = find_omissions(self.dialect, conversation, rendering, first)
        for item, _ in omissions:
            if item.kind == "call":  # an empty turn in its place would teach the model silence
                raise BadRecord(
                    "template_drops_tool_call",
                    f"the chat template leaves out the call of {item.text!r:.60} in message {item.place + 1}. Pass "
                    "one that writes every tool call with --chat-template",
                )
        return rendering, omissions

    def _trained_spans(self, conversation: Conversation, rendering: Rendering, places: list[int]) -> list[Span]:
        assert self._answers
        if not self.dialect.template.has_tags or self._train_on == "last" or self._per_turn:
            spans = self._answers.spans(conversation, rendering, places)
        elif conversation.switched_off or conversation.prompt_messages:  # tags may enclose other roles too
            allowed = [place for place in range(len(conversation.messages)) if _may_be_trained(conversation, place)]
            spans = self._answers.spans(conversation, rendering, allowed)
        else:
            spans = rendering.tagged
        return _merged(spans)

    def _turn_by_turn(self, conversation: Conversation, places: list[int]) -> Drafts:
        documents, left_out = [], []
        notes: dict[str, str] = {}
        first = 0
        for place in places:
            so_far = conversation._replace(messages=conversation.messages[: place + 1])
            rendering, omissions = self._checked(so_far, first)
            # The model does not see the reasoning of earlier turns either, if the template drops it.
            omissions = [each for each in omissions if each.item.place == place or not _is_reasoning(each.item)]
            left_out += omissions
            if self._says_something(so_far, rendering, [place], omissions):
                documents.append(Draft(rendering.text, self._trained_spans(so_far, rendering, [place])))
            else:
                notes.setdefault("empty_turn_left_out", f"message {place + 1}")
            first = place + 1
        if not documents:
            raise _nothing_to_train(conversation, places, left_out)
        return Drafts(documents, notes | self._notes(conversation, left_out))

    def _everything(self, conversation: Conversation) -> Drafts:
        rendering, omissions = self._checked(conversation)
        off = conversation.switched_off
        places = [place for place in range(len(conversation.messages)) if place not in off]
        if off and not self._says_something(conversation, rendering, places, omissions):
            raise BadRecord("empty_answer", "every message with text is switched off")
        spans = [span for place in sorted(off) for span in self._whole_message(conversation, rendering, place)]
        return Drafts([Draft(rendering.text, _merged(spans))], self._notes(conversation, omissions))

    def _whole_message(self, conversation: Conversation, rendering: Rendering, place: int) -> list[Span]:
        is_answer = conversation.messages[place]["role"] == "assistant"
        spans = [rendering.turns[place]] if place in rendering.turns else []
        if is_answer and self._answers:  # its end may lie outside its turn
            with suppress(BadRecord):
                spans += self._answers.spans(conversation, rendering, [place])
        return spans or list(self._located_by_marks(conversation, rendering, place))

    def _located_by_marks(self, conversation: Conversation, rendering: Rendering, place: int) -> Iterator[Span]:
        """The text of a message that is written outside the template's loop, as a system prompt often is."""
        opening, closing = marks(0)
        for item in items_of(conversation.messages[place], place):
            pieces = re.split(f"{opening}|{closing}", self.dialect.render(marked(conversation, [item])).text)
            if item.kind == "call" or len(pieces) % 2 == 0 or "".join(pieces) != rendering.text:
                raise no_span(place)
            position = 0
            for outside, inside in zip(pieces[::2], pieces[1::2]):
                position += len(outside) + len(inside)
                yield position - len(inside), position

    def _says_something(
        self, conversation: Conversation, rendering: Rendering, places: Sequence[int], omissions: list[Omission]
    ) -> bool:
        """Whether these messages put more in the rendering than their headers and ends of turn."""
        lost = [omission.item for omission in omissions if omission.whole]
        messages = list(conversation.messages)
        for place in places:
            content = messages[place]["content"]
            if not lost and content.strip() and not has_end_of_reasoning(content):
                return True
            if any(item not in lost for item in items_of(messages[place], place)):
                return True
            messages[place] = {key: value for key, value in messages[place].items() if key in _KNOWN_KEYS}
        if messages == conversation.messages:
            return False
        # The template may write a field that only it knows.
        return self.dialect.text_of(conversation._replace(messages=messages)) != rendering.text

    def _notes(self, conversation: Conversation, omissions: list[Omission]) -> dict[str, str]:
        notes: dict[str, str] = {}
        for item, _ in omissions:
            if item.kind == "tool":
                notes.setdefault("tool_definition_dropped", f"tool {item.place + 1}, {item.text!r:.60}")
                continue
            reason = "message_dropped"
            if _is_reasoning(item):
                would_keep = not self._per_turn and self._per_turn_would_keep(conversation, item)
                reason = "earlier_reasoning_dropped" if would_keep else "reasoning_dropped"
            notes.setdefault(reason, f"message {item.place + 1} ({conversation.messages[item.place]['role']})")
        return notes

    def _per_turn_would_keep(self, conversation: Conversation, reasoning: ChatItem) -> bool:
        if reasoning.place == len(conversation.messages) - 1:
            return False
        if reasoning.kind == "reasoning" and not conversation.variables:
            if "tool_calls" in conversation.messages[reasoning.place]:
                return self.dialect.writes_last_reasoning_before_calls
            return self.dialect.writes_last_reasoning
        so_far = conversation._replace(messages=conversation.messages[: reasoning.place + 1])
        return marks(0)[1] in self.dialect.text_of(marked(so_far, [reasoning]))


def _may_be_trained(conversation: Conversation, place: int) -> bool:
    return place >= conversation.prompt_messages and place not in conversation.switched_off


def _is_reasoning(item: ChatItem) -> bool:
    return item.kind in ("reasoning", "inline reasoning")


def _nothing_to_train(conversation: Conversation, places: list[int], omissions: list[Omission]) -> BadRecord:
    if all(message["role"] != "assistant" for message in conversation.messages):
        return BadRecord("nothing_to_train", NO_ANSWER)
    if not places:
        return BadRecord("empty_answer", "every answer is switched off, or is part of the prompt")
    for item, _ in omissions:
        if item.kind != "tool" and item.place in places:
            what = "reasoning" if _is_reasoning(item) else "text"
            return BadRecord("empty_answer", f"message {item.place + 1} has only {what} that the template leaves out")
    return BadRecord("empty_answer", f"message {places[-1] + 1} is empty")


def _merged(spans: list[Span]) -> list[Span]:
    """In order, with none that is empty or that overlaps another."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged
