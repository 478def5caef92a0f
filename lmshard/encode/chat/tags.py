"""Find what the assistant wrote, in the rendering of a template that has {% generation %} tags."""

import itertools
from collections.abc import Iterator, Sequence

from lmshard.encode.chat import probes
from lmshard.encode.chat.conversation import Conversation
from lmshard.encode.chat.dialect import Dialect
from lmshard.encode.chat.items import ChatItem, items_of, marked, marks
from lmshard.encode.chat.offsets import Span
from lmshard.encode.chat.tracer import Rendering
from lmshard.encode.chat.turns import ADD_TAGS
from lmshard.errors import LmshardError
from lmshard.format.events import BadRecord

_UNTOLD = (
    "only some of its messages are trained, and the chat template's {% generation %} tags do not tell them apart. "
    "Pass a --chat-template that writes and tags one message at a time"
)


class TaggedAnswers:
    """The tags say what may be trained. One block need not be one message, so each is shared out among the messages."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._can_trace = True
        try:
            text, turns, tagged = dialect.render(probes.plain(4))
        except BadRecord:  # it may only insist on a system message
            return
        if not any(probes.TEXTS[-1] in text[start:end] for start, end in tagged):
            raise LmshardError(f"This chat template does not write a plain answer inside its tags. {ADD_TAGS}.")
        self._can_trace = all(probes.TEXTS[place] in text[slice(*turns.get(place, (0, 0)))] for place in probes.ANSWERS)

    def spans(self, conversation: Conversation, rendering: Rendering, places: Sequence[int]) -> list[Span]:
        """The tagged text of the messages at these places."""
        answers = (place for place, message in enumerate(conversation.messages) if message["role"] == "assistant")
        wanted = set(places)
        if self._can_trace and all(place in rendering.turns for place in answers):
            return [span for place, span in _shared_by_turns(conversation, rendering) if place in wanted]
        found = []
        for owners, span in zip(self._owners_by_marks(conversation, rendering), rendering.tagged):
            if owners <= wanted:
                found.append(span)
            elif owners & wanted:
                raise BadRecord("no_span", _UNTOLD)
        return found

    def _owners_by_marks(self, conversation: Conversation, rendering: Rendering) -> Iterator[set[int]]:
        """The messages of each tagged block, for a template whose loop cannot be traced."""
        messages = conversation.messages
        items = []
        for place, message in enumerate(messages):
            items += items_of(message, place) or [ChatItem("text", place, "")]
        text, _, tagged = self._dialect.render(marked(conversation, items))
        if len(tagged) != len(rendering.tagged):
            raise BadRecord("no_span", _UNTOLD)
        positions = [(text.find(marks(number)[0]), item.place) for number, item in enumerate(items)]
        positions = sorted(pair for pair in positions if pair[0] >= 0)
        for start, end in tagged:
            inside = {place for position, place in positions if start <= position < end}
            before = [place for position, place in positions if position < start][-1:]
            after = [place for position, place in positions if position >= end][:1]
            answers = [place for place in before + after if messages[place]["role"] == "assistant"]
            yield inside or set(answers[:1] or before or after or [0])


def _shared_by_turns(conversation: Conversation, rendering: Rendering) -> Iterator[tuple[int, Span]]:
    """Each tagged block, cut at the edges of turns, with the place of the message that each piece belongs to."""
    edges = sorted({edge for span in rendering.turns.values() for edge in span})
    for start, end in rendering.tagged:
        cuts = [start, *(edge for edge in edges if start < edge < end), end]
        for piece in itertools.pairwise(cuts):
            yield _owner(conversation, rendering, piece), piece


def _owner(conversation: Conversation, rendering: Rendering, piece: Span) -> int:
    messages, turns = conversation.messages, rendering.turns
    start, end = piece
    holding = [place for place, (first, last) in turns.items() if first <= start < last]
    if not holding:  # such as an EOS after the loop, which ends the turn before it
        return max((place for place, span in turns.items() if span[0] <= start), default=0)
    place = max(holding, key=turns.__getitem__)  # the innermost
    content = messages[place]["content"].strip()
    if messages[place]["role"] == "assistant" or (len(holding) == 1 and piece == turns[place]):
        return place
    # Another role's turn may hold the end of the answer before it, or the header of the one after it.
    rest_of_turn = rendering.text[turns[place][0] : start] + rendering.text[end : turns[place][1]]
    if content and content in rendering.text[start:end] and content not in rest_of_turn:
        return place
    neighbour = place + 1 if end == turns[place][1] else place - 1
    is_answer = 0 <= neighbour < len(messages) and messages[neighbour]["role"] == "assistant"
    return neighbour if is_answer else place
