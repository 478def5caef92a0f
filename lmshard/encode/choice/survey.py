"""Decide how an input writes its answers, by trying every way on all of them."""

from collections import Counter
from typing import Any, NamedTuple

from lmshard.encode.choice.answers import is_numeral, place_of
from lmshard.encode.choice.offer import LETTERS, Offer, field_or_other, read_offer
from lmshard.encode.record import ChoiceFields
from lmshard.format.events import BadRecord

# Of the ways that fit equally well, the first is taken. None is what a recipe without `answer_as` means.
_WAYS = ("label", None, "index", "number", "text")
_IN_WORDS = {
    "label": "a label",
    None: "an index from 0 or a letter",
    "index": "an index from 0 or a letter",
    "number": "a number from 1",
    "text": "the choice's text",
}

_Way = str | None


class AnswerVerdict(NamedTuple):
    answer_as: str | None  # None unless that would read some answer wrongly, so that clean data keeps its recipe
    warnings: list[str]


class _Disagreement(NamedTuple):
    where: str
    answer: Any
    places: dict[_Way, int | None]


class AnswerSurvey:
    def __init__(self, fields: ChoiceFields) -> None:
        self._fields = fields
        self._misses: Counter[_Way] = Counter()  # answers that name no choice this way, but do in another
        self._differences: Counter[tuple[_Way, _Way]] = Counter()  # answers that name two different choices
        self._examples: dict[tuple[_Way, _Way], _Disagreement] = {}
        self._numbers: set[int] = set()
        self._strays_from_labels = False
        self._only_letters = True

    def add(self, record: dict[str, Any], source: str, row: int) -> None:
        try:
            offer = read_offer(record, self._fields.choices_field)
        except BadRecord:  # the run reports it
            return
        answer = field_or_other(record, self._fields.answer_field)
        places = {way: place_of(answer, offer, way) for way in _WAYS}
        named = {way: place for way, place in places.items() if place is not None}
        if not named:
            return
        self._misses.update(way for way in _WAYS if way not in named)
        self._watch_numbers(answer, offer, named)
        for way, place in named.items():
            for other, other_place in named.items():
                if place != other_place:
                    self._differences[way, other] += 1
                    if (way, other) not in self._examples:
                        self._examples[way, other] = _Disagreement(f"{source}, row {row}", answer, places)

    def _watch_numbers(self, answer: Any, offer: Offer, named: dict[_Way, int]) -> None:
        if not is_numeral(answer):
            return
        self._only_letters = False
        if "number" in named:
            self._numbers.add(named["number"])
        if "label" not in named and any(map(is_numeral, offer.labels)):
            self._strays_from_labels = True

    def verdict(self) -> AnswerVerdict:
        best = self._best()
        warnings = [self._warning(best, rival) for rival in self._rivals(best)]
        same_as_default = not self._differences[best, None] and self._misses[best] == self._misses[None]
        return AnswerVerdict(None if same_as_default else best, warnings)

    def objection(self, way: _Way) -> str | None:
        """For a way that is already decided: an answer that it reads wrongly, if another fits the input better."""
        best = self._best()
        if self._misses[way] <= self._misses[best] or not self._differences[best, way]:
            return None
        where, answer, places = self._examples[best, way]
        right, wrong = _letter_at(places[best]), _letter_at(places[way])
        return (
            f"In {where}, {answer!r:.40} seems to be {_IN_WORDS[best]}, which gives {right}, but as {_IN_WORDS[way]} "
            f"it gives {wrong}"
        )

    def _best(self) -> _Way:
        return min(self._credible_ways(), key=lambda way: self._misses[way])

    def _credible_ways(self) -> list[_Way]:
        ways = list(_WAYS)
        if self._strays_from_labels:  # "0" among labels from "1": the other numbers are then no labels either
            ways.remove(None)
        if self._misses["index"] < 2 and len(self._numbers) < 3:  # one answer past the end may be a mistake
            ways.remove("number")
        return ways

    def _rivals(self, best: _Way) -> list[_Way]:
        """The ways that would give other answers, and that the input does not rule out."""
        others: list[_Way] = ["index", "number", "text"]
        if best == "label" and not self._misses[best]:  # a record's own labels say how it counts
            others = ["text"]
        elif best is None:
            others = ["number", "text"]
        others = [way for way in others if self._differences[best, way]]
        # If every way fails somewhere, files that count from 0 and from 1 may have been put together.
        counts_both_ways = self._misses[best] > 0 and best != "text"
        return [
            way for way in others if self._misses[way] <= self._misses[best] or (counts_both_ways and way != "text")
        ]

    def _warning(self, best: _Way, rival: _Way) -> str:
        where, answer, places = self._examples[best, rival]
        taken, other = (_letter_at(places[way]) for way in (best, rival))
        flag = best or ("letter" if self._only_letters else "index")
        count = self._differences[best, rival]
        answers = "1 answer" if count == 1 else f"{count:,} answers"
        return (
            f"{answers} can be read in two ways. The first is {where}: "
            f"{answer!r:.40} is read as {_IN_WORDS[best]}, which gives {taken}, but as {_IN_WORDS[rival]} it gives "
            f"{other}. Pass --answer-as {flag} if this is right, or else --answer-as {rival}."
        )


def _letter_at(place: int | None) -> str:
    assert place is not None
    return LETTERS[place] if place < len(LETTERS) else f"choice {place + 1}"
