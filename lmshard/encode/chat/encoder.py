"""Conversations to documents with loss masks.

Each record is parsed (formats.py), and rendered to text with the ranges of characters that are trained (masks.py). The
batch's texts are encoded together, and those ranges become ranges of tokens (tokens.py).
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np

from lmshard.encode.chat.checks import FIX_TEMPLATE, probing, turn_markup, vocabulary_warnings
from lmshard.encode.chat.conversation import Conversation, bad
from lmshard.encode.chat.dialect import Dialect
from lmshard.encode.chat.formats import parse_conversation
from lmshard.encode.chat.masks import NO_ANSWER, MaskedText, Masker
from lmshard.encode.chat.media import refuse_media_fields
from lmshard.encode.chat.sandbox import LimitExceeded, limits
from lmshard.encode.chat.template import ChatTemplate, Rendering
from lmshard.encode.chat.tokens import Aligner, ControlTokens, Span, tokens_under
from lmshard.encode.documents import Encoded, EncoderSettings, frame, row_array
from lmshard.format.events import RUNAWAY_TEMPLATE, BadRecord, Event
from lmshard.format.layout import Array
from lmshard.tokenizer.engine import AuditedEngine, Engine
from lmshard.tokenizer.patterns import TooLong

_BATCH_CHARACTERS = 2 << 20

_Parsed = tuple[Conversation, bool]  # and whether a control token in it was escaped
_Rendered = tuple[Conversation, bool, Masker, Rendering | None]  # None with --per-turn, which renders each turn


class _Masked(NamedTuple):
    masked_texts: list[MaskedText]  # several only with --per-turn
    notes: dict[str, str]
    escaped: bool  # whether a message spells a control token


class _Tokens(NamedTuple):
    """Of one text, as the engine gave them."""

    ids: Array
    ranges: list[Span] | None  # the tokens under the text's spans, if those are known already
    hash: int
    is_too_long: bool


class _Document(NamedTuple):
    ids: Array
    trained: list[Span]  # of tokens, in order
    first_trained: int  # the first token is never a target


class ChatEncoder:
    def __init__(self, tokenizer_json: str, settings: EncoderSettings, fast: bool) -> None:
        assert settings.chat
        self.engine = Engine(tokenizer_json, parse_special=True, fast=fast)
        self._settings = settings
        self._chat = chat = settings.chat
        self._trains_all = chat.train_on == "all"
        added_tokens = [token.content for token in self.engine.added_tokens.values()]
        with probing():
            self._maskers = {
                name: Masker(Dialect(ChatTemplate(source, dict(chat.variables), chat.now)), chat, added_tokens)
                for name, source in chat.templates
            }
            default = self._maskers["default"].dialect
            self._control = ControlTokens(self.engine, turn_markup(default))
            self.warnings: Sequence[str] = vocabulary_warnings(default, self.engine, not self._trains_all)
        self._aligner = Aligner(self.engine)

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded:
        rendered, events = self._render_all(rows, values)
        masked_texts = [masked for _, item in rendered for masked in item.masked_texts]
        encoded = [each for some in _in_batches(masked_texts) for each in self._encode_texts(some, engine)]

        numbers, hashes = [], []
        documents: list[_Document] = []
        stop = 0
        for row, item in rendered:
            start, stop = stop, stop + len(item.masked_texts)
            try:
                documents += [self._document(masked_texts[at], encoded[at], item.escaped) for at in range(start, stop)]
            except (TooLong, BadRecord) as error:
                events.append(Event(row, error.reason, error.detail))
                continue
            if item.notes:
                events += [Event(row, reason, detail) for reason, detail in item.notes.items()]
            numbers += [row] * len(item.masked_texts)
            # One hash for all turns of a conversation keeps them in one split.
            hashes += [encoded[stop - 1].hash] * len(item.masked_texts)
        lengths = np.array([len(document.ids) for document in documents], np.int64)
        ids = np.concatenate([np.zeros(0, np.uint32), *(document.ids for document in documents)])
        tokens, _ = frame(ids, lengths, self._settings.dtype, None, None)
        columns = {"first_trained": np.array([document.first_trained for document in documents], np.int64)}
        mask = _mask(documents, len(ids))
        return Encoded(row_array(numbers), tokens, lengths, np.array(hashes, np.int64), mask, columns, events)

    def _encode_texts(self, masked_texts: list[MaskedText], engine: AuditedEngine) -> Iterator[_Tokens]:
        texts = [masked.text for masked in masked_texts]
        flat, hashes = engine.encode(texts, self._settings.seed)
        ids = [flat.ids[start:end] for start, end in pairwise([0, *np.cumsum(flat.lengths).tolist()])]
        ranges = self._aligner.by_sizes(texts, flat, [masked.spans for masked in masked_texts])
        return map(_Tokens, ids, ranges, hashes.tolist(), (index in flat.too_long for index in range(len(texts))))

    def _render_all(self, rows: Sequence[int], values: list[Any]) -> tuple[list[tuple[int, _Masked]], list[Event]]:
        """It stops at a record on which the template exceeds a limit, as the run does: each could cost seconds."""
        items = list(zip(rows, values))
        events: list[Event] = []
        with limits():
            # Each step finishes the batch before the next begins. That is a quarter faster than record by record.
            for step in (self._parse, self._render, self._find_spans):
                items = _try_each(step, items, events)
        return items, events

    def _document(self, masked: MaskedText, tokens: _Tokens, escaped: bool) -> _Document:
        ids, ranges, _, is_too_long = tokens
        if is_too_long:
            raise TooLong
        if escaped:
            ids, offsets = self._control.encode(masked.text)
            ranges = tokens_under(offsets, masked.spans)
        elif ranges is None:
            ranges = self._aligner.by_reference(masked.text, ids, masked.spans) if masked.spans else []
        trained = _gaps(ranges, len(ids)) if self._trains_all else ranges
        for first, stop in trained:
            first_target = max(first, 1)
            if first_target < stop:
                return _Document(ids, trained, first_target)
        raise BadRecord("nothing_to_train", NO_ANSWER)

    def _parse(self, record: dict[str, Any]) -> _Parsed:
        refuse_media_fields(record, "the record", self._chat.fields)
        conversation = parse_conversation(record, self._chat)
        if not conversation.messages:
            raise BadRecord("blank", "")
        escaped = not self._settings.parse_special and self._control.spelled_in(conversation)
        if escaped:
            fields = ("messages", "tools", "variables", "argument_strings")
            conversation = conversation._replace(
                **{name: self._control.escape(getattr(conversation, name)) for name in fields}
            )
        return conversation, escaped

    def _render(self, parsed: _Parsed) -> _Rendered:
        conversation, escaped = parsed
        masker = self._maskers["tool_use" if conversation.tools and "tool_use" in self._maskers else "default"]
        return conversation, escaped, masker, None if self._chat.per_turn else masker.dialect.render(conversation)

    def _find_spans(self, rendered: _Rendered) -> _Masked:
        conversation, escaped, masker, rendering = rendered
        masked_texts, notes = masker.documents(conversation, rendering)
        for masked in masked_texts:
            try:
                masked.text.encode()
            except UnicodeEncodeError:
                raise bad("a JSON string inside the record has a lone surrogate escape. Fix the record") from None
            if escaped and "\\udbfc" in masked.text:
                raise bad("a tool call spells a control token, which this template would garble. Remove it")
        if escaped:
            notes["control_token_as_text"] = ""
        for reason, detail in conversation.notes:
            notes.setdefault(reason, detail)
        return _Masked(masked_texts, notes, escaped)


def _try_each(step: Callable[[Any], Any], items: list[tuple[int, Any]], events: list[Event]) -> list[tuple[int, Any]]:
    """What the step makes of each row's item. A bad record gives an event instead."""
    results = []
    for row, item in items:
        try:
            results.append((row, step(item)))
        except BadRecord as error:
            events.append(Event(row, error.reason, error.detail))
        except RecursionError:
            events.append(Event(row, "too_deep", "the record is nested too deeply. Flatten it"))
        except LimitExceeded as error:
            detail = f"on this conversation, the chat template {error}. {FIX_TEMPLATE}"
            events[:] = [*(event for event in events if event.row < row), Event(row, RUNAWAY_TEMPLATE, detail)]
            break
    return results


def _in_batches(masked_texts: list[MaskedText]) -> Iterator[list[MaskedText]]:
    """With --per-turn, a small batch of records may give more text than the engine should take at once."""
    ends = accumulate(len(masked.text) for masked in masked_texts)
    for _, pairs in groupby(zip(ends, masked_texts), lambda pair: pair[0] // _BATCH_CHARACTERS):
        yield [masked for _, masked in pairs]


def _gaps(ranges: list[Span], length: int) -> list[Span]:
    """What these ranges, which are in order, leave of [0, length)."""
    gaps = []
    covered = 0
    for first, stop in ranges:
        if covered < first:
            gaps.append((covered, first))
        covered = max(covered, first, stop)
    return [*gaps, (covered, length)]


def _mask(documents: list[_Document], tokens: int) -> Array:
    mask = np.zeros(tokens, bool)
    start = 0
    for document in documents:
        for first, stop in document.trained:
            mask[start + first : start + stop] = True
        start += len(document.ids)
    return mask
