"""One record to a prompt and the place of its answer."""

import re
from typing import Any, NamedTuple

from lmshard.encode.choice.answers import describe, place_of
from lmshard.encode.choice.offer import LETTERS, Offer, bad_question, field_or_other, read_offer
from lmshard.encode.record import OTHER_CHOICE_NAMES, ChoiceFields
from lmshard.format.events import BadRecord
from lmshard.lookup import field_of

CUE = "\nAnswer:"
_PASSAGE_FIELDS = ("passage", "context", "article", "paragraph", "story")
_LONG_CHARACTERS = 80  # longer than ids and categories
_GIVES_THE_ANSWER = re.compile(r"answer|solution|expla|rationale|reason|analysis|^exp$|^cot|correct", re.IGNORECASE)

Notes = dict[str, str]  # each reason's detail


class Question(NamedTuple):
    prompt: str
    choices: int
    answer: int  # the place of the right choice
    subject: str
    notes: Notes


def passage_fields(fields: ChoiceFields, context_field: str | None) -> tuple[str, ...]:
    if context_field:
        return (context_field,)
    taken = {name.partition(".")[0].casefold() for name in fields}
    return tuple(name for name in _PASSAGE_FIELDS if name not in taken)


def parse_question(
    record: dict[str, Any], fields: ChoiceFields, passages: tuple[str, ...], answer_as: str | None
) -> Question:
    question, subject = field_of(record, fields.question_field), field_of(record, fields.subject_field)
    if question is None:
        raise BadRecord("missing_field", "")
    if not isinstance(question, str):
        raise bad_question(
            f"{fields.question_field!r} is not a string. Fix it, or name another field with --question-field"
        )
    if not question.strip():
        raise BadRecord("blank", "")
    offer = read_offer(record, fields.choices_field)
    place = _answer_place(record, fields.answer_field, offer, answer_as)
    notes = _notes_on(offer, place, answer_as)
    choices = [text for text in offer.texts if text is not None]
    lines = "".join(f"\n{letter}) {choice}" for letter, choice in zip(LETTERS, choices))
    prompt = f"Question: {question}{lines}{CUE}"
    if passage := _passage(record, passages, question, notes):
        prompt = f"Passage: {passage}\n{prompt}"
    elif unread := _unread_text(record, fields, [question, *filter(None, offer.written)]):
        notes.setdefault("unused_passage", f"{unread!r:.60} holds a long text")
    answer = place - offer.texts[:place].count(None)
    return Question(prompt, len(choices), answer, "" if subject is None else str(subject), notes)


def _answer_place(record: dict[str, Any], field: str, offer: Offer, answer_as: str | None) -> int:
    answer = field_or_other(record, field)
    if answer is None:
        raise bad_question(
            f"there is no {field!r} among {', '.join(record)}. Name the answer's field with --answer-field"
        )
    place = place_of(answer, offer, answer_as)
    if place is not None:
        return place
    fault = f"is no {describe(offer, answer_as)}"
    without_nulls = offer._replace(texts=[text or "" for text in offer.texts])
    if answer_as != "text" and place_of(answer, without_nulls, answer_as) is not None:
        fault = "names a choice that is null"
    remedy = "Fix it"
    for other in ("label", "index", "number", "text"):
        if place_of(answer, offer, other) is not None:
            remedy = f"Fix it; if all answers are written like this one, pass --answer-as {other}"
            remedy += ", and tokenize files that differ in this apart"
            break
    raise bad_question(f"the answer {answer!r:.40} {fault}. {remedy}")


def _notes_on(offer: Offer, place: int, answer_as: str | None) -> Notes:
    notes: Notes = {}
    for number, text in enumerate(offer.texts, 1):
        if text is None:
            notes.setdefault("null_choice", f"choice {number} of {len(offer.texts)}")
        elif not text.strip():
            notes.setdefault("empty_choice", f"choice {number} of {len(offer.texts)}")
    if answer_as == "text" and offer.texts.count(offer.texts[place]) > 1:
        notes["repeated_answer"] = f"{offer.texts[place]!r:.40}"
    return notes


def _unread_text(record: dict[str, Any], fields: ChoiceFields, read: list[str]) -> str | None:
    """A field that may be the passage under another name."""
    taken = {name.casefold() for name in (*fields, *OTHER_CHOICE_NAMES.values())}
    for name, value in record.items():
        if not isinstance(value, str) or len(value) < _LONG_CHARACTERS or name.strip().casefold() in taken:
            continue
        is_prose = " " in value or not value.isascii()
        is_a_copy_or_rendering = any(value.strip() in text for text in read) or read[0] in value
        if is_prose and not is_a_copy_or_rendering and not _GIVES_THE_ANSWER.search(name):
            return name
    return None


def _passage(record: dict[str, Any], names: tuple[str, ...], question: str, notes: Notes) -> str:
    """The first of these fields that holds text which the question does not hold already."""
    passage = ""
    for name in names:
        value = field_of(record, name)
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = "\n".join(value)
        if not isinstance(value, str):
            if value and isinstance(value, list | dict):
                notes.setdefault("unused_passage", f"{name!r} is not text")
        elif value.strip() in question or value.strip() in passage:
            continue
        elif passage:
            notes.setdefault("unused_passage", f"{name!r} is a second passage")
        else:
            passage = value
    return passage
