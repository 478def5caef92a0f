"""Find what the assistant wrote, in the rendering of a template that has no generation tags.

A made-up conversation shows what header and trailer the template puts round an answer. The rest of each assistant
turn is the span.
"""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from lmshard.encode.chat import probes
from lmshard.encode.chat.conversation import Conversation
from lmshard.encode.chat.dialect import Dialect
from lmshard.encode.chat.offsets import Span
from lmshard.encode.chat.tracer import Rendering
from lmshard.errors import LmshardError
from lmshard.format.events import BadRecord

ADD_TAGS = "Mark the assistant's text with {% generation %} tags, in a template given by --chat-template"
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{3,40}\]")  # what control tokens look like
_UNCLOSED_TAG = re.compile(r"<[^<>]*$")
_USER_HEADER = re.compile("user|human|inst", re.IGNORECASE)


def no_span(place: int) -> BadRecord:
    return BadRecord("no_span", f"cannot tell where message {place + 1} lies in the rendered text. {ADD_TAGS}")


class _ToolTurns(NamedTuple):
    """How the turns round a tool's result differ from plain answers."""

    headers: tuple[str, ...] = ()  # of the turn after a result
    trailers: tuple[str, ...] = ()  # of a turn with calls
    handover: str = ""  # opens a result that lies inside the call's turn; the model stops by producing it
    hides_results: bool = False  # they lie inside the call's turn, and cannot be traced


class TracedAnswers:
    def __init__(self, dialect: Dialect, added_tokens: list[str]) -> None:
        """Raises if the template does not reveal the headers and trailers that surround an answer."""
        self._dialect = dialect
        self._tokens = sorted((token for token in added_tokens if token.strip()), key=len, reverse=True)
        self._headers: list[str] = []
        self._trailers: list[str] = []
        self._ended_by_next_header = False
        try:
            plain = dialect.render(probes.plain(1)).text
            prompted = dialect.render(probes.plain(1), generation_prompt=True).text
            rendering = dialect.render(probes.plain(4))
        except BadRecord as error:
            raise LmshardError(f"On a plain question and answer, {error.detail}.") from None
        for place in probes.ANSWERS:
            self._learn_from(rendering, place, prompt=prompted[len(_shared_start(plain, prompted)) :])
        self._headers.sort(key=len, reverse=True)
        self._trailers.sort(key=len, reverse=True)

    def _learn_from(self, rendering: Rendering, place: int, prompt: str) -> None:
        text = rendering.text
        start, end = rendering.turns.get(place, (0, 0))
        before, found, after = text[start:end].partition(probes.TEXTS[place])
        if not found or any(other in before + after for other in probes.TEXTS):
            raise LmshardError(
                f"Cannot tell where this chat template's assistant turns begin and end. {ADD_TAGS}, or pass "
                "--train-on all."
            )
        if place == probes.ANSWERS[0] and not after.strip() and self._token_at(text, end):
            self._ended_by_next_header = True
        self._headers += _headers(prompt, before, text[:start])
        self._trailers.append(_trailer(after, self._tokens))

    def _token_at(self, text: str, position: int) -> str:
        tag = TAG.match(text, position)
        if tag:
            return tag[0]
        return next((token for token in self._tokens if text.startswith(token, position)), "")

    def spans(self, conversation: Conversation, rendering: Rendering, places: Sequence[int]) -> list[Span]:
        """What the model must produce for the assistant's messages at these places."""
        found = []
        for place in places:
            span = self._answer(conversation, rendering, place)
            if "tool_calls" in conversation.messages[place]:
                found += self._without_results(conversation, rendering, place, span)
            else:
                found.append(span)
        return found

    def _answer(self, conversation: Conversation, rendering: Rendering, place: int) -> Span:
        messages, text = conversation.messages, rendering.text
        if place not in rendering.turns or messages[place].get("tool_responses"):
            raise no_span(place)
        start, end = rendering.turns[place]
        header = _opening(self._headers, text, start, end)
        if not header and place:
            going_on = _opening(self._headers_after(messages[place - 1]["role"]), text, start, end)
            header = header if going_on is None else going_on
        trailer = _closing(self._trailers, text, start, end)
        if trailer is None and "tool_calls" in messages[place]:
            trailer = _closing(self._tool_turns.trailers, text, start, end)
        next_role = messages[place + 1]["role"] if place + 1 < len(messages) else None
        if trailer is None and next_role == "assistant":
            trailer = _closing(self._between_answers[0], text, start, end)
        if header is None or trailer is None or start + len(header) > end - len(trailer):
            raise no_span(place)
        if self._ended_by_next_header and next_role not in (None, "assistant"):
            return start + len(header), end + len(self._token_at(text, end))
        return start + len(header), end - len(trailer)

    def _headers_after(self, role: str) -> Sequence[str]:
        """Some templates go on with the model's turn after a result or an answer, and open no new one."""
        if role == "assistant":
            return self._between_answers[1]
        return self._tool_turns.headers if role in ("tool", "ipython") else ()

    def _without_results(self, conversation: Conversation, rendering: Rendering, place: int, span: Span) -> list[Span]:
        start, end = span
        turn_start, turn_end = rendering.turns[place]
        pieces: list[Span] = []
        for later in range(place + 1, len(conversation.messages)):
            if conversation.messages[later]["role"] not in ("tool", "ipython"):
                break
            if self._tool_turns.hides_results:
                raise no_span(place)
            result_start, result_end = rendering.turns.get(later, (0, 0))
            if turn_start < result_start < turn_end:
                if not pieces and rendering.text.startswith(self._tool_turns.handover, result_start):
                    result_start += len(self._tool_turns.handover)
                pieces.append((start, result_start))
                start = result_end
        return [*pieces, (start, end)]

    @cached_property
    def _tool_turns(self) -> _ToolTurns:
        try:
            text, turns, _ = self._dialect.render(probes.tool_use(4))
        except BadRecord:
            return _ToolTurns()
        if 1 not in turns or 3 not in turns:
            return _ToolTurns()
        prompted = self._dialect.text_of(probes.tool_use(3), generation_prompt=True)
        header = _shared_start(prompted, text)[turns[3][0] :]
        before_answer = text[slice(*turns[3])].partition(probes.TEXTS[1])[0]
        opens_turn = any(each.strip() and each in before_answer for each in self._headers)
        headers = (header, "") if header.strip() == before_answer.strip() and not opens_turn else ()
        call_turn = text[slice(*turns[1])]
        if probes.RESULT not in call_turn:
            return _ToolTurns(headers, ("",) if call_turn == call_turn.rstrip() else ())
        if 2 not in turns:
            return _ToolTurns(hides_results=True)
        opening = self._token_at(text, turns[2][0])
        unanswered = self._dialect.text_of(probes.tool_use(2))
        return _ToolTurns(headers, ("",), opening if unanswered.endswith(opening) else "")

    @cached_property
    def _between_answers(self) -> tuple[list[str], list[str]]:
        """The trailer and the header between two answers in a row, each only if it is blank."""
        first, second = (probes.TEXTS[place] for place in probes.ANSWERS)
        try:
            text, turns, _ = self._dialect.render(
                probes.of(*probes.plain(2).messages, probes.said("assistant", second))
            )
        except BadRecord:
            return [], []
        _, found_first, trailer = text[slice(*turns.get(1, (0, 0)))].partition(first)
        header, found_second, _ = text[slice(*turns.get(2, (0, 0)))].partition(second)
        if not found_first or not found_second:
            return [], []
        return [] if trailer.strip() else [trailer], [] if header.strip() else [header]


def _opening(headers: Sequence[str], text: str, start: int, end: int) -> str | None:
    for header in headers:
        if text.startswith(header, start, end):
            return header
    return None


def _closing(trailers: Sequence[str], text: str, start: int, end: int) -> str | None:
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
    opening = TAG.match(prompt)
    if opening and not before and opening[0] in earlier and not TAG.sub("", earlier.rpartition(opening[0])[2]):
        return [""]  # the user's turn has written it, with another tag for the reasoning
    for form in (prompt, prompt.lstrip()):
        # A prompt may go on to open a reasoning block, which a turn without reasoning lacks or closes.
        shared = _shared_start(form, before)
        rest = form[len(shared) :].lstrip()
        if shared.strip() and (shared == before or not rest or rest.startswith("<")):
            return [form, shared]
    raise LmshardError(f"This chat template's generation prompt does not open its assistant turns. {ADD_TAGS}.")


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
