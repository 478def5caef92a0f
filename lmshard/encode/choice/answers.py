"""Which choice an answer names, under each way of writing answers."""

import re
from typing import Any

from lmshard.encode.choice.offer import LETTERS, Offer

_NUMERAL = re.compile(r"(\d{1,8})(?:\.0+)?")  # pandas writes 2.0 in a column that has a gap
_LETTER = re.compile(r"\(?([A-Za-z])[).]?")


def place_of(answer: Any, offer: Offer, answer_as: str | None) -> int | None:
    """The place of the choice, or None if the answer names none when it is read this way.

    Without `answer_as`, a string that is a label is that label, and any other number is an index.
    A letter cannot be taken for a number, so it is accepted among numbers too.
    """
    if isinstance(answer, list) and len(answer) == 1:  # as in AGIEval
        answer = answer[0]
    if not isinstance(answer, str | int | float):
        return None
    place = _place(answer, offer, answer_as)
    if place is None or not 0 <= place < len(offer.texts) or offer.texts[place] is None:
        return None
    return place


def is_numeral(answer: Any) -> bool:
    return _NUMERAL.fullmatch(str(answer).strip()) is not None


def describe(offer: Offer, answer_as: str | None) -> str:
    """What an answer should have been, to follow "is no"."""
    count = min(len(offer.texts), len(LETTERS))
    letter = f"letter from A to {LETTERS[count - 1]}"
    if answer_as == "number":
        return f"number from 1 to {count} or {letter}"
    if answer_as == "letter":
        return letter
    if answer_as == "label":
        return f"label of a choice ({', '.join(offer.labels) or 'they have none':.80})"
    if answer_as == "text":
        return "choice's text"
    return f"index from 0 to {count - 1} or {letter}"


def _place(answer: str | float, offer: Offer, answer_as: str | None) -> int | None:
    text = str(answer).strip()
    if answer_as == "text":
        return _by_text(text, offer)
    numeral = _NUMERAL.fullmatch(text)
    if answer_as == "label":
        place = _by_label(text, offer)
        return _by_label(numeral[1], offer) if place is None and numeral else place
    if answer_as is None and isinstance(answer, str) and text in offer.labels:
        return offer.labels.index(text)
    if numeral is None:
        return _by_letter(text, offer)
    if answer_as == "letter":
        return None
    return int(numeral[1]) - 1 if answer_as == "number" else int(numeral[1])


def _by_label(text: str, offer: Offer) -> int | None:
    if text in offer.labels:
        return offer.labels.index(text)
    folded = [label.casefold() for label in offer.labels]
    return folded.index(text.casefold()) if text.casefold() in folded else None


def _by_letter(text: str, offer: Offer) -> int | None:
    letter = _LETTER.fullmatch(text)
    if letter is None:
        return None
    if offer.labels and all(len(label) == 1 and label.isalpha() for label in offer.labels):
        return _by_label(letter[1], offer)
    return LETTERS.index(letter[1].upper())


def _by_text(text: str, offer: Offer) -> int | None:
    """The same text wins over one that differs in letter case, or in a number's ".0"."""
    for choices in (offer.texts, offer.written):
        for place, choice in enumerate(choices):
            if choice is not None and choice.strip() == text:
                return place
    wanted = _loosely(text)
    alike = [place for place, choice in enumerate(offer.texts) if choice is not None and _loosely(choice) == wanted]
    return alike[0] if len(alike) == 1 else None


def _loosely(text: str) -> str:
    return text.strip().casefold().removesuffix(".0")
