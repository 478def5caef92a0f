"""Render a conversation, and find the ranges of characters that are trained.

`Masker` decides which messages are trained, and into how many documents they go. Where each answer lies comes from the
template's {% generation %} tags if it has any, and otherwise from the turns that the tracer recorded. A mask is never
guessed: a conversation whose answers cannot be located is a bad record.
"""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from lmshard.encode.chat.conversation import REASONING, Conversation
from lmshard.encode.chat.dialect import (
    PROBE_ANSWERS,
    PROBE_RESULT,
    PROBE_TEXTS,
    Dialect,
    plain_probe,
    probe_message,
    probe_of,
    tool_probe,
)
from lmshard.encode.chat.omissions import (
    ChatItem,
    Omission,
    find_omissions,
    has_end_of_reasoning,
    items_of,
    marked,
    marks,
)
from lmshard.encode.chat.template import Rendering
from lmshard.encode.chat.tokens import Span
from lmshard.encode.documents import ChatSettings
from lmshard.errors import LmshardError
from lmshard.format.events import BadRecord

_Notes = dict[str, str]  # each event's detail, by its reason

TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,40}\]")  # what control tokens look like
_UNCLOSED_TAG = re.compile(r"<[^<>]*$")
_USER_HEADER = re.compile("user|human|inst", re.IGNORECASE)
_KNOWN_KEYS = {"role", "content", "name", *REASONING}
# With --per-turn both grow with the square of a conversation's length.
_MOST_RENDERED_MESSAGES = 4_000_000
_MOST_CHARACTERS = 64 << 20

NO_ANSWER = "the conversation has no assistant turn to train on. Remove it, or pass --train-on all"
_ADD_TAGS = "Mark the assistant's text with {% generation %} tags, in a template given by --chat-template"
_TAGS_SPAN_MESSAGES = (
    "only some of its messages are trained, and the chat template's {% generation %} tags do not tell them apart. "
    "Pass a --chat-template that writes and tags one message at a time"
)


class MaskedText(NamedTuple):
    text: str
    spans: list[Span]  # what is trained; with --train-on all, what is not


class Masker:
    """Renders conversations with one template, and finds what is trained in each."""

    def __init__(self, dialect: Dialect, settings: ChatSettings, added_tokens: list[str]) -> None:
        self.dialect = dialect
        self._train_on, self._per_turn = settings.train_on, settings.per_turn
        self._joins_turns = settings.joins_turns
        self._added_tokens = tuple(added_tokens)
        self._answers: _TaggedAnswers | _TracedAnswers | None = None
        try:
            has_tags = dialect.template.has_tags
            self._answers = _TaggedAnswers(dialect) if has_tags else _TracedAnswers(dialect, added_tokens)
        except LmshardError:
            if self._train_on != "all":
                raise

    def documents(
        self, conversation: Conversation, rendering: Rendering | None = None
    ) -> tuple[list[MaskedText], _Notes]:
        """The conversation's documents, and notes on what they leave out. Raises BadRecord if there are none."""
        if self._train_on == "all":
            return self._train_on_all(conversation, rendering or self.dialect.render(conversation))
        indices = self._trained_answers(conversation)
        if self._per_turn and indices:
            return self._turn_by_turn(conversation, indices)
        rendering = rendering or self.dialect.render(conversation)
        omissions = self._omissions(conversation, rendering)
        if not self._has_content(conversation, rendering, indices, omissions):
            raise _nothing_to_train(conversation, indices, omissions)
        spans = self._trained_spans(conversation, rendering, indices)
        return [MaskedText(rendering.text, spans)], self._notes(conversation, omissions)

    def _trained_answers(self, conversation: Conversation) -> list[int]:
        indices = [
            index
            for index, message in enumerate(conversation.messages)
            if message["role"] == "assistant" and _may_be_trained(conversation, index)
        ]
        return indices[-1:] if self._train_on == "last" else indices

    def _omissions(self, conversation: Conversation, rendering: Rendering, first: int = 0) -> list[Omission]:
        omissions = find_omissions(self.dialect, conversation, rendering, first)
        for item, _ in omissions:
            if item.kind == "call":  # an empty turn in its place would teach the model silence
                raise BadRecord(
                    "template_drops_tool_call",
                    f"the chat template leaves out the call of {item.text!r:.60} in message {item.position + 1}. Pass "
                    "one that writes every tool call with --chat-template",
                )
        return omissions

    def _trained_spans(self, conversation: Conversation, rendering: Rendering, indices: list[int]) -> list[Span]:
        assert self._answers
        if not self.dialect.template.has_tags or self._train_on == "last" or self._per_turn:
            spans = self._answers.spans(conversation, rendering, indices)
        elif conversation.switched_off or conversation.prompt_messages:  # tags may enclose other roles too
            allowed = [index for index in range(len(conversation.messages)) if _may_be_trained(conversation, index)]
            spans = self._answers.spans(conversation, rendering, allowed)
        else:
            spans = rendering.tagged
        return _merge_spans(spans)

    def _turn_by_turn(self, conversation: Conversation, indices: list[int]) -> tuple[list[MaskedText], _Notes]:
        if sum(indices) > _MOST_RENDERED_MESSAGES:
            raise _too_many_turns(
                f"would render over {_MOST_RENDERED_MESSAGES:,} messages for its {len(indices):,} turns"
            )
        documents: list[MaskedText] = []
        left_out = []
        notes: dict[str, str] = {}
        first = characters = 0
        for index in indices:
            so_far = conversation._replace(messages=conversation.messages[: index + 1])
            rendering = self.dialect.render(so_far)
            omissions = self._omissions(so_far, rendering, first)
            # The model does not see the reasoning of earlier turns either, if the template drops it.
            omissions = [each for each in omissions if each.item.position == index or not _is_reasoning(each.item)]
            left_out += omissions
            if self._has_content(so_far, rendering, [index], omissions):
                spans = self._trained_spans(so_far, rendering, [index])
                if documents and self._joins_turns and self._is_continued_by(documents[-1], rendering.text):
                    characters -= len(documents[-1].text)
                    spans = _merge_spans(documents.pop().spans + spans)
                documents.append(MaskedText(rendering.text, spans))
                if (characters := characters + len(rendering.text)) > _MOST_CHARACTERS:
                    raise _too_many_turns(f"would write over {_MOST_CHARACTERS >> 20} MiB for it")
            else:
                notes.setdefault("empty_turn_left_out", f"message {index + 1}")
            first = index + 1
        if not documents:
            raise _nothing_to_train(conversation, indices, left_out)
        return documents, notes | self._notes(conversation, left_out)

    def _is_continued_by(self, earlier: MaskedText, text: str) -> bool:
        """Whether `text` begins with the same characters, and so with the same tokens as far as those are trained.

        Text is cut at added tokens before it is encoded. Without one there, a token could span the end of the earlier.
        """
        if not earlier.spans or not text.startswith(earlier.text):
            return False
        ends_in_one = text.endswith(self._added_tokens, 0, earlier.spans[-1][1])
        return ends_in_one or text.startswith(self._added_tokens, len(earlier.text))

    def _train_on_all(self, conversation: Conversation, rendering: Rendering) -> tuple[list[MaskedText], _Notes]:
        omissions = self._omissions(conversation, rendering)
        off = conversation.switched_off
        indices = [index for index in range(len(conversation.messages)) if index not in off]
        if off and not self._has_content(conversation, rendering, indices, omissions):
            raise BadRecord("empty_answer", "every message with text is switched off")
        spans = [span for index in sorted(off) for span in self._whole_message(conversation, rendering, index)]
        return [MaskedText(rendering.text, _merge_spans(spans))], self._notes(conversation, omissions)

    def _whole_message(self, conversation: Conversation, rendering: Rendering, index: int) -> list[Span]:
        is_answer = conversation.messages[index]["role"] == "assistant"
        spans = [rendering.turns[index]] if index in rendering.turns else []
        if is_answer and self._answers:  # its end may lie outside its turn
            with suppress(BadRecord):
                spans += self._answers.spans(conversation, rendering, [index])
        return spans or list(self._located_by_marks(conversation, rendering, index))

    def _located_by_marks(self, conversation: Conversation, rendering: Rendering, index: int) -> Iterator[Span]:
        """The text of a message that is written outside the template's loop, as a system prompt often is."""
        opening, closing = marks(0)
        for item in items_of(conversation.messages[index], index):
            pieces = re.split(f"{opening}|{closing}", self.dialect.render(marked(conversation, [item])).text)
            if item.kind == "call" or len(pieces) % 2 == 0 or "".join(pieces) != rendering.text:
                raise _no_span(index)
            position = 0
            for outside, inside in zip(pieces[::2], pieces[1::2]):
                position += len(outside) + len(inside)
                yield position - len(inside), position

    def _has_content(
        self, conversation: Conversation, rendering: Rendering, indices: Sequence[int], omissions: list[Omission]
    ) -> bool:
        """Whether these messages put more in the rendering than their headers and ends of turn."""
        lost = [omission.item for omission in omissions if omission.whole]
        messages = list(conversation.messages)
        for index in indices:
            content = messages[index]["content"]
            if not lost and content.strip() and not has_end_of_reasoning(content):
                return True
            if any(item not in lost for item in items_of(messages[index], index)):
                return True
            messages[index] = {key: value for key, value in messages[index].items() if key in _KNOWN_KEYS}
        if messages == conversation.messages:
            return False
        # The template may write a field that only it knows.
        return self.dialect.text_of(conversation._replace(messages=messages)) != rendering.text

    def _notes(self, conversation: Conversation, omissions: list[Omission]) -> dict[str, str]:
        notes: dict[str, str] = {}
        for item, _ in omissions:
            if item.kind == "tool":
                notes.setdefault("tool_definition_dropped", f"tool {item.position + 1}, {item.text!r:.60}")
                continue
            reason = "message_dropped"
            if _is_reasoning(item):
                would_keep = not self._per_turn and self._per_turn_would_keep(conversation, item)
                reason = "earlier_reasoning_dropped" if would_keep else "reasoning_dropped"
            notes.setdefault(reason, f"message {item.position + 1} ({conversation.messages[item.position]['role']})")
        return notes

    def _per_turn_would_keep(self, conversation: Conversation, reasoning: ChatItem) -> bool:
        if reasoning.position == len(conversation.messages) - 1:
            return False
        if reasoning.kind == "reasoning" and not conversation.variables:
            if "tool_calls" in conversation.messages[reasoning.position]:
                return self.dialect.writes_last_reasoning_before_calls
            return self.dialect.writes_last_reasoning
        so_far = conversation._replace(messages=conversation.messages[: reasoning.position + 1])
        return marks(0)[1] in self.dialect.text_of(marked(so_far, [reasoning]))


def _may_be_trained(conversation: Conversation, index: int) -> bool:
    return index >= conversation.prompt_messages and index not in conversation.switched_off


def _is_reasoning(item: ChatItem) -> bool:
    return item.kind in ("reasoning", "inline reasoning")


def _nothing_to_train(conversation: Conversation, indices: list[int], omissions: list[Omission]) -> BadRecord:
    if all(message["role"] != "assistant" for message in conversation.messages):
        return BadRecord("nothing_to_train", NO_ANSWER)
    if not indices:
        return BadRecord("empty_answer", "every answer is switched off, or is part of the prompt")
    for item, _ in omissions:
        if item.kind != "tool" and item.position in indices:
            what = "reasoning" if _is_reasoning(item) else "text"
            return BadRecord(
                "empty_answer", f"message {item.position + 1} has only {what} that the template leaves out"
            )
    return BadRecord("empty_answer", f"message {indices[-1] + 1} is empty")


def _too_many_turns(what: str) -> BadRecord:
    return BadRecord(
        "too_many_turns", f"--per-turn {what}. Cut the conversation into shorter ones, or leave that flag out"
    )


def _no_span(index: int) -> BadRecord:
    return BadRecord("no_span", f"cannot tell where message {index + 1} lies in the rendered text. {_ADD_TAGS}")


def _merge_spans(spans: list[Span]) -> list[Span]:
    """In order, with none that is empty or that overlaps another."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        elif start < end:
            merged.append((start, end))
    return merged


# Templates without tags.


class _ToolTurns(NamedTuple):
    """How the turns round a tool's result differ from plain answers."""

    headers: tuple[str, ...] = ()  # of the turn after a result
    trailers: tuple[str, ...] = ()  # of a turn with calls
    result_opener: str = ""  # opens a result inside the call's turn; the model stops by producing it
    hides_results: bool = False  # they lie inside the call's turn, and cannot be traced


class _TracedAnswers:
    """Finds answers by their traced turns.

    A probe shows what header and trailer the template puts round an answer. The rest of the turn is trained.
    """

    def __init__(self, dialect: Dialect, added_tokens: list[str]) -> None:
        """Raises if the template does not reveal the headers and trailers that surround an answer."""
        self._dialect = dialect
        self._tokens = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self._headers: list[str] = []
        self._trailers: list[str] = []
        self._ended_by_next_header = False
        try:
            plain = dialect.render(plain_probe(1)).text
            prompted = dialect.render(plain_probe(1), generation_prompt=True).text
            rendering = dialect.render(plain_probe(4))
        except BadRecord as error:
            raise LmshardError(f"On a plain question and answer, {error.detail}.") from None
        for index in PROBE_ANSWERS:
            self._learn_from(rendering, index, prompt=prompted[len(_shared_start(plain, prompted)) :])
        self._headers.sort(key=len, reverse=True)
        self._trailers.sort(key=len, reverse=True)

    def _learn_from(self, rendering: Rendering, index: int, prompt: str) -> None:
        text = rendering.text
        start, end = rendering.turns.get(index, (0, 0))
        before, found, after = text[start:end].partition(PROBE_TEXTS[index])
        if not found or any(other in before + after for other in PROBE_TEXTS):
            raise LmshardError(
                f"Cannot tell where this chat template's assistant turns begin and end. {_ADD_TAGS}, or pass "
                "--train-on all."
            )
        if index == PROBE_ANSWERS[0] and not after.strip() and self._token_at(text, end):
            self._ended_by_next_header = True
        self._headers += _headers(prompt, before, text[:start])
        self._trailers.append(_trailer(after, self._tokens))

    def _token_at(self, text: str, position: int) -> str:
        tag = TAG.match(text, position)
        if tag:
            return tag[0]
        return next((token for token in self._tokens if text.startswith(token, position)), "")

    def spans(self, conversation: Conversation, rendering: Rendering, indices: Sequence[int]) -> list[Span]:
        """What the model must produce for the assistant's messages at these indices."""
        found = []
        for index in indices:
            span = self._answer(conversation, rendering, index)
            if "tool_calls" in conversation.messages[index]:
                found += self._without_results(conversation, rendering, index, span)
            else:
                found.append(span)
        return found

    def _answer(self, conversation: Conversation, rendering: Rendering, index: int) -> Span:
        messages, text = conversation.messages, rendering.text
        if index not in rendering.turns or messages[index].get("tool_responses"):
            raise _no_span(index)
        start, end = rendering.turns[index]
        header = _matching_header(self._headers, text, start, end)
        if not header and index:
            continuation = _matching_header(self._headers_after(messages[index - 1]["role"]), text, start, end)
            header = header if continuation is None else continuation
        trailer = _matching_trailer(self._trailers, text, start, end)
        if trailer is None and "tool_calls" in messages[index]:
            trailer = _matching_trailer(self._tool_turns.trailers, text, start, end)
        next_role = messages[index + 1]["role"] if index + 1 < len(messages) else None
        if trailer is None and next_role == "assistant":
            trailer = _matching_trailer(self._between_answers[0], text, start, end)
        if header is None or trailer is None or start + len(header) > end - len(trailer):
            raise _no_span(index)
        if self._ended_by_next_header and next_role not in (None, "assistant"):
            return start + len(header), end + len(self._token_at(text, end))
        return start + len(header), end - len(trailer)

    def _headers_after(self, role: str) -> Sequence[str]:
        """Some templates go on with the model's turn after a result or an answer, and open no new one."""
        if role == "assistant":
            return self._between_answers[1]
        return self._tool_turns.headers if role in ("tool", "ipython") else ()

    def _without_results(self, conversation: Conversation, rendering: Rendering, index: int, span: Span) -> list[Span]:
        start, end = span
        turn_start, turn_end = rendering.turns[index]
        pieces: list[Span] = []
        for later in range(index + 1, len(conversation.messages)):
            if conversation.messages[later]["role"] not in ("tool", "ipython"):
                break
            if self._tool_turns.hides_results:
                raise _no_span(index)
            result_start, result_end = rendering.turns.get(later, (0, 0))
            if turn_start < result_start < turn_end:
                if not pieces and rendering.text.startswith(self._tool_turns.result_opener, result_start):
                    result_start += len(self._tool_turns.result_opener)
                pieces.append((start, result_start))
                start = result_end
        return [*pieces, (start, end)]

    @cached_property
    def _tool_turns(self) -> _ToolTurns:
        try:
            text, turns, _ = self._dialect.render(tool_probe(4))
        except BadRecord:
            return _ToolTurns()
        if 1 not in turns or 3 not in turns:
            return _ToolTurns()
        prompted = self._dialect.text_of(tool_probe(3), generation_prompt=True)
        header = _shared_start(prompted, text)[turns[3][0] :]
        before_answer = text[slice(*turns[3])].partition(PROBE_TEXTS[1])[0]
        opens_turn = any(each.strip() and each in before_answer for each in self._headers)
        headers = (header, "") if header.strip() == before_answer.strip() and not opens_turn else ()
        call_turn = text[slice(*turns[1])]
        if PROBE_RESULT not in call_turn:
            return _ToolTurns(headers, ("",) if call_turn == call_turn.rstrip() else ())
        if 2 not in turns:
            return _ToolTurns(hides_results=True)
        opening = self._token_at(text, turns[2][0])
        unanswered = self._dialect.text_of(tool_probe(2))
        return _ToolTurns(headers, ("",), opening if unanswered.endswith(opening) else "")

    @cached_property
    def _between_answers(self) -> tuple[list[str], list[str]]:
        """The trailer and the header between two answers in a row, each only if it is blank."""
        first, second = (PROBE_TEXTS[index] for index in PROBE_ANSWERS)
        try:
            text, turns, _ = self._dialect.render(
                probe_of(*plain_probe(2).messages, probe_message("assistant", second))
            )
        except BadRecord:
            return [], []
        _, found_first, trailer = text[slice(*turns.get(1, (0, 0)))].partition(first)
        header, found_second, _ = text[slice(*turns.get(2, (0, 0)))].partition(second)
        if not found_first or not found_second:
            return [], []
        return [] if trailer.strip() else [trailer], [] if header.strip() else [header]


def _matching_header(headers: Sequence[str], text: str, start: int, end: int) -> str | None:
    for header in headers:
        if text.startswith(header, start, end):
            return header
    return None


def _matching_trailer(trailers: Sequence[str], text: str, start: int, end: int) -> str | None:
    for trailer in trailers:
        if text.endswith(trailer, start, end):
            return trailer
    return None


def _headers(prompt: str, before: str, earlier: str) -> list[str]:
    """The texts that may open an assistant's turn, and that the model is not trained to produce.

    `prompt` is the generation prompt, `before` is what the turn holds before its answer, and `earlier` is all the text
    before the turn.
    """
    if not prompt:  # the template has no generation prompt: a lone space belongs to the answer's first word
        return [before if before.strip() else ""]
    if earlier.endswith(prompt):  # the user's turn has written it
        return [""]
    if not before and _ends_in_variant_of(prompt, earlier):
        return [""]
    for form in (prompt, prompt.lstrip()):
        # A prompt may go on to open a reasoning block, which a turn without reasoning lacks or closes.
        shared = _shared_start(form, before)
        rest = form[len(shared) :].lstrip()
        if shared.strip() and (shared == before or not rest or rest.startswith("<")):
            return [form, shared]
    raise LmshardError(f"This chat template's generation prompt does not open its assistant turns. {_ADD_TAGS}.")


def _ends_in_variant_of(prompt: str, text: str) -> bool:
    """Whether the text ends in the prompt's first tag and then only tags, such as another one for the reasoning."""
    opening = TAG.match(prompt)
    if opening is None:
        return False
    _, found, rest = text.rpartition(opening[0])
    return bool(found) and not TAG.sub("", rest)


def _shared_start(one: str, other: str) -> str:
    """The common prefix, short of a tag that it would cut in two."""
    shared = os.path.commonprefix([one, other])
    if shared in (one, other):
        return shared
    return _UNCLOSED_TAG.sub("", shared)


def _trailer(after: str, tokens: list[str]) -> str:
    """Of the text after an answer, the part that follows the token that ends the turn. It is not trained on."""
    ends = [after.index(token) + len(token) for token in tokens if token in after]
    if ends:
        opens_next_turn = _USER_HEADER.search(after)
        end = min(ends) if opens_next_turn else max(ends)
        return after[end:]
    if not after.strip():  # white space alone ends the turn, so the model must produce it
        return ""
    return after[len(after.rstrip()) :]


# Templates with {% generation %} tags.


class _TaggedAnswers:
    """The tags say what may be trained. One block need not be one message, so each is shared out among the messages."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._can_trace = True
        try:
            text, turns, tagged = dialect.render(plain_probe(4))
        except BadRecord:  # it may only insist on a system message
            return
        if not any(PROBE_TEXTS[-1] in text[start:end] for start, end in tagged):
            raise LmshardError(f"This chat template does not write a plain answer inside its tags. {_ADD_TAGS}.")
        self._can_trace = all(PROBE_TEXTS[index] in text[slice(*turns.get(index, (0, 0)))] for index in PROBE_ANSWERS)

    def spans(self, conversation: Conversation, rendering: Rendering, indices: Sequence[int]) -> list[Span]:
        """The tagged text of the messages at these indices."""
        answers = (index for index, message in enumerate(conversation.messages) if message["role"] == "assistant")
        wanted = set(indices)
        if self._can_trace and all(index in rendering.turns for index in answers):
            return [span for index, span in _tagged_by_turn(conversation, rendering) if index in wanted]
        found = []
        for owners, span in zip(self._owners_by_marks(conversation, rendering), rendering.tagged):
            if owners <= wanted:
                found.append(span)
            elif owners & wanted:
                raise BadRecord("no_span", _TAGS_SPAN_MESSAGES)
        return found

    def _owners_by_marks(self, conversation: Conversation, rendering: Rendering) -> Iterator[set[int]]:
        """The messages of each tagged block, for a template whose loop cannot be traced."""
        messages = conversation.messages
        items = []
        for index, message in enumerate(messages):
            items += items_of(message, index) or [ChatItem("text", index, "")]
        text, _, tagged = self._dialect.render(marked(conversation, items))
        if len(tagged) != len(rendering.tagged):
            raise BadRecord("no_span", _TAGS_SPAN_MESSAGES)
        positions = [(text.find(marks(number)[0]), item.position) for number, item in enumerate(items)]
        positions = sorted(pair for pair in positions if pair[0] >= 0)
        for start, end in tagged:
            inside = {index for position, index in positions if start <= position < end}
            before = [index for position, index in positions if position < start][-1:]
            after = [index for position, index in positions if position >= end][:1]
            answers = [index for index in before + after if messages[index]["role"] == "assistant"]
            yield inside or set(answers[:1] or before or after or [0])


def _tagged_by_turn(conversation: Conversation, rendering: Rendering) -> Iterator[tuple[int, Span]]:
    """Each tagged block, cut at the edges of turns, with the index of the message that each piece belongs to."""
    edges = sorted({edge for span in rendering.turns.values() for edge in span})
    for start, end in rendering.tagged:
        cuts = [start, *(edge for edge in edges if start < edge < end), end]
        for piece in itertools.pairwise(cuts):
            yield _owner(conversation, rendering, piece), piece


def _owner(conversation: Conversation, rendering: Rendering, piece: Span) -> int:
    messages, turns = conversation.messages, rendering.turns
    start, end = piece
    holding = [index for index, (first, last) in turns.items() if first <= start < last]
    if not holding:  # such as an EOS after the loop, which ends the turn before it
        return max((index for index, span in turns.items() if span[0] <= start), default=0)
    index = max(holding, key=turns.__getitem__)  # the innermost
    content = messages[index]["content"].strip()
    if messages[index]["role"] == "assistant" or (len(holding) == 1 and piece == turns[index]):
        return index
    # Another role's turn may hold the end of the answer before it, or the header of the one after it.
    rest_of_turn = rendering.text[turns[index][0] : start] + rendering.text[end : turns[index][1]]
    if content and content in rendering.text[start:end] and content not in rest_of_turn:
        return index
    neighbour = index + 1 if end == turns[index][1] else index - 1
    is_answer = 0 <= neighbour < len(messages) and messages[neighbour]["role"] == "assistant"
    return neighbour if is_answer else index
