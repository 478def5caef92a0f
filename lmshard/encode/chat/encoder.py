"""Conversations to documents with loss masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lmshard.encode.chat.backstop import backstop
from lmshard.encode.chat.budget import Budget, Runaway
from lmshard.encode.chat.control import ControlTokens
from lmshard.encode.chat.conversation import Conversation, bad
from lmshard.encode.chat.offsets import Aligner, Span, tokens_under
from lmshard.encode.chat.shapes import parse_conversation
from lmshard.encode.chat.template import ChatTemplate, Rendering
from lmshard.encode.documents import (
    ChatSettings,
    Encoded,
    EncoderSettings,
    content_hashes,
    frame,
    row_array,
    too_long_events,
)
from lmshard.encode.engine import AuditedEngine, Engine
from lmshard.encode.pieces import TooLong
from lmshard.errors import LmshardError
from lmshard.format.events import RUNAWAY_TEMPLATE, BadRecord, Event
from lmshard.format.layout import Array

_NOTHING = "the conversation has no assistant turn to train on. Remove it, or pass --train-on all"
_FIX_TEMPLATE = "Fix the template, or pass another with --chat-template"


class _Rendered(NamedTuple):
    row: int
    text: str
    spans: list[Span]
    disguised: bool


class ChatEncoder:
    warnings: Sequence[str] = ()

    def __init__(self, tokenizer_json: str, settings: EncoderSettings, fast: bool) -> None:
        assert settings.chat
        self.engine = Engine(tokenizer_json, parse_special=True, fast=fast)
        self._settings = settings
        self._chat = settings.chat
        self._train_on = settings.chat.train_on
        self._budget = Budget()
        try:
            with backstop(self._budget):
                self._templates = self._learned_templates(settings.chat)
                structure = self._templates["default"].structure()
        except Runaway as error:
            raise LmshardError(f"On a plain question and answer, the chat template {error}. {_FIX_TEMPLATE}.") from None
        self._control = ControlTokens(self.engine, structure)
        self._aligner = Aligner(self.engine)

    def _learned_templates(self, chat: ChatSettings) -> dict[str, ChatTemplate]:
        variables = dict(chat.variables)
        templates = {name: ChatTemplate(source, variables, chat.now, self._budget) for name, source in chat.templates}
        if self._train_on != "all":
            for template in templates.values():
                template.learn_turns([token.content for token in self.engine.added_tokens.values()])
        return templates

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded:
        rendered, events = self._render_all(rows, values)
        texts = [item.text for item in rendered]
        hashes = content_hashes(texts, self._settings.seed)
        flat = engine.encode(texts, hashes)
        events += too_long_events([item.row for item in rendered], flat)

        kept, documents, masks = [], [], []
        for place, (item, fast_ids) in enumerate(zip(rendered, np.split(flat.ids, np.cumsum(flat.lengths)[:-1]))):
            if place in flat.too_long:
                continue
            try:
                ids, mask = self._masked(item, fast_ids)
            except TooLong as error:
                events.append(Event(item.row, error.reason, error.detail))
                continue
            if not mask[1:].any():
                events.append(Event(item.row, "nothing_to_train", _NOTHING))
                continue
            if item.disguised:
                events.append(Event(item.row, "control_token_as_text"))
            kept.append(place)
            documents.append(ids)
            masks.append(mask)
        lengths = np.array([len(ids) for ids in documents], np.int64)
        no_ids, no_mask = flat.ids[:0], np.zeros(0, bool)  # for a batch that keeps nothing
        tokens, _ = frame(np.concatenate([no_ids, *documents]), lengths, self._settings.dtype, None, None)
        columns = {"first_trained": np.array([mask[1:].argmax() + 1 for mask in masks], np.int64)}
        numbers = row_array([rendered[place].row for place in kept])
        return Encoded(numbers, tokens, lengths, hashes[kept], np.concatenate([no_mask, *masks]), columns, events)

    def _render_all(self, rows: Sequence[int], values: list[Any]) -> tuple[list[_Rendered], list[Event]]:
        """It stops at a record on which the template runs away, and so does the run: each could cost seconds."""
        rendered, events = [], []
        try:
            with backstop(self._budget):
                for row, record in zip(rows, values):
                    try:
                        rendered.append(self._render(row, parse_conversation(record, self._chat)))
                    except BadRecord as error:
                        events.append(Event(row, error.reason, error.detail))
                    except RecursionError:
                        events.append(Event(row, "too_deep", "the record is nested too deeply. Flatten it"))
        except Runaway as error:
            detail = f"on this conversation, the chat template {error}. {_FIX_TEMPLATE}"
            events.append(Event(row, RUNAWAY_TEMPLATE, detail))
        return rendered, events

    def _masked(self, item: _Rendered, ids: Array) -> tuple[Array, Array]:
        if item.disguised:
            ids, offsets = self._control.encode(item.text)
            trained = tokens_under(offsets, item.spans)
        else:
            trained = self._aligner.align(item.text, ids, item.spans) if item.spans else []
        mask = np.full(len(ids), self._train_on == "all")
        for first, last in trained:
            mask[first:last] = True
        return ids, mask

    def _render(self, row: int, conversation: Conversation) -> _Rendered:
        if not conversation.messages:
            raise BadRecord("blank", "")
        disguised = not self._settings.parse_special and self._control.spelled_in(conversation)
        if disguised:
            hidden = ("messages", "tools", "variables", "argument_strings")
            conversation = conversation._replace(
                **{name: self._control.disguise(getattr(conversation, name)) for name in hidden}
            )
        template = self._templates["tool_use" if conversation.tools and "tool_use" in self._templates else "default"]
        rendering = template.render(conversation)
        _require_rendered(conversation, rendering)
        try:
            rendering.text.encode()
        except UnicodeEncodeError:
            raise bad("a JSON string inside the record has a lone surrogate escape. Fix the record") from None
        if disguised and "\\udbfc" in rendering.text:
            raise bad("a tool call spells a control token, which this template would garble. Remove it")
        return _Rendered(row, rendering.text, self._trained_spans(template, conversation, rendering), disguised)

    def _trained_spans(self, template: ChatTemplate, conversation: Conversation, rendering: Rendering) -> list[Span]:
        if self._train_on == "all":
            return []
        answers = list(template.answers(conversation, rendering))
        if self._train_on == "last" and answers:
            last_message, _ = answers[-1]
            answers = [(message, span) for message, span in answers if message == last_message]
        return sorted((start, end) for _, (start, end) in answers if start < end)


def _require_rendered(conversation: Conversation, rendering: Rendering) -> None:
    """A template that knows nothing of tools writes an empty turn for a call, which would teach the model silence."""
    for place, message in enumerate(conversation.messages):
        start, end = rendering.turns.get(place, (0, len(rendering.text)))
        for call in message.get("tool_calls", ()):
            name = call["function"]["name"]
            if name.isascii() and rendering.text.find(name, start, end) < 0:
                raise BadRecord(
                    "template_drops_tool_call",
                    f"the chat template leaves out the call of {name!r:.60}. Pass one that writes tool calls with "
                    "--chat-template",
                )
