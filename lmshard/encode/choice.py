"""Multiple-choice questions to documents: the prompt, then the one token of the right letter.

Datasets list their choices in many shapes, which `read_choices` makes one. They also write the answer in many ways: a
letter, a label, an index from 0, a number from 1, or its text. Before a run, `AnswerInference` finds out which.
"""

import math
import re
import string
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lmshard.encode.documents import (
    OTHER_CHOICE_NAMES,
    ChoiceFields,
    Encoded,
    EncoderSettings,
    choice_columns,
    frame,
    parse_records,
    row_array,
    too_long_events,
)
from lmshard.fields import field_of, lookup, parse_cell
from lmshard.format.events import BadRecord, Event
from lmshard.format.manifest import Choice
from lmshard.tokenizer.engine import AuditedEngine, Engine

_Notes = dict[str, str]  # each reason's detail
_Way = str | None

_LETTERS = string.ascii_uppercase
_CUE = "\nAnswer:"
_PASSAGE_FIELDS = ("passage", "context", "article", "paragraph", "story")
_LONG_CHARACTERS = 80  # longer than ids and categories
_GIVES_THE_ANSWER = re.compile(r"answer|solution|expla|rationale|reason|analysis|^exp$|^cot|correct", re.IGNORECASE)
_LABEL_AND_TEXT = (("label", "text"), ("key", "value"))
_OWN_LETTER = re.compile(r"\s*(?:\(?([A-Za-z])\)|([A-Z])[.:]\s)\s*(\S.*)", re.DOTALL)
_NUMERAL = re.compile(r"(\d{1,8})(?:\.0+)?")  # pandas writes 2.0 in a column that has a gap
_LETTER = re.compile(r"\(?([A-Za-z])[).]?")

# Of the ways that fit equally well, the first is taken. None is what a recipe without `answer_as` means.
_WAYS = ("label", None, "index", "number", "text")
_IN_WORDS = {
    "label": "a label",
    None: "an index from 0 or a letter",
    "index": "an index from 0 or a letter",
    "number": "a number from 1",
    "text": "the choice's text",
}


class Choices(NamedTuple):
    """Each list is in the record's own order. A null choice is None."""

    texts: list[str | None]  # as they are shown
    written: list[str | None]  # with any letter that the record put before them
    labels: list[str]  # empty if the record has none


class _Question(NamedTuple):
    prompt: str
    choices: int
    answer: int  # the index of the right choice
    subject: str
    notes: _Notes


class ChoiceEncoder:
    warnings: Sequence[str] = ()

    def __init__(self, tokenizer_json: str, settings: EncoderSettings, fast: bool) -> None:
        self.engine = Engine(tokenizer_json, settings.parse_special, fast)
        self._settings = settings
        self._fields = settings.choice_fields
        self._passages = passage_fields(settings.choice_fields, settings.context_field)

    @cached_property
    def letter_ids(self) -> list[int]:
        """Each letter's token after "Answer:", for as many letters as have exactly one."""
        prompt = self._ids(f"a{_CUE}")
        found = []
        for letter in _LETTERS:
            *before, last = self._ids(f"a{_CUE} {letter}")
            if before != prompt or last in found:
                break
            found.append(last)
        return found

    @cached_property
    def cue_tokens(self) -> int:
        return len(self._ids(f"a{_CUE}")) - len(self._ids("a\n"))

    def _ids(self, text: str) -> list[int]:
        return list(self.engine.encode_reference([text]).ids.tolist())

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded:
        kept, questions, events = parse_records(rows, values, self._parse)
        for row, question in zip(kept, questions):
            events += [Event(row, reason, detail) for reason, detail in question.notes.items()]
        settings = self._settings
        texts = [f"{question.prompt} {_LETTERS[question.answer]}" for question in questions]
        flat, hashes = engine.encode(texts, settings.seed)
        events += too_long_events(kept, flat)
        for index in reversed(flat.too_long):
            del kept[index], questions[index]
        lengths, hashes = np.delete(flat.lengths, flat.too_long), np.delete(hashes, flat.too_long)
        tokens, lengths = frame(flat.ids, lengths, settings.dtype, settings.bos_id, None)
        answers = np.cumsum(lengths) - 1
        if tokens[answers].tolist() != [self.letter_ids[question.answer] for question in questions]:
            raise RuntimeError("an answer's token depends on more than the 'Answer:' before it")
        mask = np.zeros(len(tokens), bool)
        mask[answers] = True
        choices = np.array([question.choices for question in questions], np.int64)
        codes = [xxhash.xxh3_64_intdigest(question.subject.encode()) >> 1 for question in questions]
        columns = {"first_trained": lengths - 1, "choices": choices, "subject": np.array(codes, np.int64)}
        choice = Choice(
            letter_ids=self.letter_ids[: choices.max(initial=0)],
            cue_tokens=self.cue_tokens,
            subjects={str(code): question.subject for code, question in zip(codes, questions)},
        )
        return Encoded(row_array(kept), tokens, lengths, hashes, mask, columns, events, choice)

    def _parse(self, record: dict[str, Any]) -> _Question:
        question = _parse_question(record, self._fields, self._passages, self._settings.answer_as)
        if question.choices > len(self.letter_ids):
            letter = _LETTERS[len(self.letter_ids)]
            raise bad_question(f"this tokenizer has no single token for {letter!r} after 'Answer:'. Use another")
        return question


def merge_choices(total: Choice | None, more: Choice | None) -> Choice | None:
    """Add what more questions need to `total`, and return it."""
    if total is None or more is None:
        return total or more
    total["subjects"] |= more["subjects"]
    total["letter_ids"] = max(total["letter_ids"], more["letter_ids"], key=len)
    return total


def sort_subjects(choice: Choice) -> None:
    """By name, so that the manifest does not depend on how the work was divided."""
    choice["subjects"] = dict(sorted(choice["subjects"].items(), key=lambda item: item[1]))


def bad_question(detail: str) -> BadRecord:
    return BadRecord("bad_question", detail)


# A record to a prompt and the index of its answer.


def passage_fields(fields: ChoiceFields, context_field: str | None) -> tuple[str, ...]:
    if context_field:
        return (context_field,)
    taken = {name.partition(".")[0].casefold() for name in fields}
    return tuple(name for name in _PASSAGE_FIELDS if name not in taken)


def _parse_question(
    record: dict[str, Any], fields: ChoiceFields, passages: tuple[str, ...], answer_as: str | None
) -> _Question:
    question, subject = field_of(record, fields.question_field), field_of(record, fields.subject_field)
    if question is None:
        raise BadRecord("missing_field", "")
    if not isinstance(question, str):
        raise bad_question(
            f"{fields.question_field!r} is not a string. Fix it, or name another field with --question-field"
        )
    if not question.strip():
        raise BadRecord("blank", "")
    choices = read_choices(record, fields.choices_field)
    index = _answer_index(record, fields.answer_field, choices, answer_as)
    notes = _notes_on(choices, index, answer_as)
    shown = [text for text in choices.texts if text is not None]
    lines = "".join(f"\n{letter}) {choice}" for letter, choice in zip(_LETTERS, shown))
    prompt = f"Question: {question}{lines}{_CUE}"
    if passage := _passage(record, passages, question, notes):
        prompt = f"Passage: {passage}\n{prompt}"
    elif unread := _unread_text(record, fields, [question, *filter(None, choices.written)]):
        notes.setdefault("unused_passage", f"{unread!r:.60} holds a long text")
    answer = index - choices.texts[:index].count(None)
    return _Question(prompt, len(shown), answer, "" if subject is None else str(subject), notes)


def _answer_index(record: dict[str, Any], field: str, choices: Choices, answer_as: str | None) -> int:
    answer = _field_or_other(record, field)
    if answer is None:
        for name in (field, OTHER_CHOICE_NAMES.get(field, field)):
            if lookup(record, name) is None:
                raise bad_question(f"{name!r} is null. Fill it in, or name the answer's field with --answer-field")
        raise bad_question(
            f"there is no {field!r} among {', '.join(record)}. Name the answer's field with --answer-field"
        )
    index = _index_of(answer, choices, answer_as)
    if index is not None:
        return index
    fault = f"is no {_expected_answer(choices, answer_as)}"
    without_nulls = choices._replace(texts=[text or "" for text in choices.texts])
    if answer_as != "text" and _index_of(answer, without_nulls, answer_as) is not None:
        fault = "names a choice that is null"
    remedy = "Fix it"
    for other in ("label", "index", "number", "text"):
        if _index_of(answer, choices, other) is not None:
            remedy = f"Fix it; if all answers are written like this one, pass --answer-as {other}"
            remedy += ", and tokenize files that differ in this apart"
            break
    raise bad_question(f"the answer {answer!r:.40} {fault}. {remedy}")


def _notes_on(choices: Choices, index: int, answer_as: str | None) -> _Notes:
    notes: _Notes = {}
    for number, text in enumerate(choices.texts, 1):
        if text is None:
            notes.setdefault("null_choice", f"choice {number} of {len(choices.texts)}")
        elif not text.strip():
            notes.setdefault("empty_choice", f"choice {number} of {len(choices.texts)}")
    if answer_as == "text" and choices.texts.count(choices.texts[index]) > 1:
        notes["repeated_answer"] = f"{choices.texts[index]!r:.40}"
    return notes


def _passage(record: dict[str, Any], names: tuple[str, ...], question: str, notes: _Notes) -> str:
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


def _field_or_other(record: dict[str, Any], field: str) -> Any:
    value = field_of(record, field)
    if value is None and field in OTHER_CHOICE_NAMES:
        return field_of(record, OTHER_CHOICE_NAMES[field])
    return value


# The choices, in any of their usual shapes.


def read_choices(record: dict[str, Any], field: str) -> Choices:
    choices = field_of(record, field)
    if choices is None:
        choices = _letter_columns(record) or _field_or_other(record, field) or _named_columns(record)
    if isinstance(choices, str):
        choices = parse_cell(choices)
    choices, labels = _without_labels(choices)
    written = [_text_of(choice) for choice in choices] if isinstance(choices, list) else []
    if labels and written and len(labels) != len(written):
        raise bad_question(f"there are {len(labels)} labels for {len(written)} choices. Fix the record")
    while written and written[-1] is None:  # padding, up to the widest question of a table
        written.pop()
    if not 2 <= len(written) - written.count(None) <= len(_LETTERS):
        raise bad_question(
            f"{field!r} is not a list of 2 to 26 choices. Fix it, or name another field with --choices-field"
        )
    return Choices(_without_letters(written), written, [str(label).strip() for label in labels[: len(written)]])


def _letter_columns(record: dict[str, Any]) -> list[Any]:
    return _without_padding([field_of(record, letter) for letter in _LETTERS])


def _named_columns(record: dict[str, Any]) -> list[Any]:
    return _without_padding([record[name] for name in choice_columns(record)])


def _without_padding(choices: list[Any]) -> list[Any]:
    while choices and choices[-1] in (None, ""):
        choices.pop()
    return choices


def _without_labels(choices: Any) -> tuple[Any, list[Any]]:
    """The choices, and their labels if they come with some."""
    if isinstance(choices, dict):
        for label, text in _LABEL_AND_TEXT:
            if isinstance(choices.get(text), list):  # as in ARC
                labels = choices.get(label)
                return choices[text], labels if isinstance(labels, list) else []
        labels = list(choices)  # as in MedQA
        if all(len(str(label)) == 1 for label in labels):
            labels.sort(key=str)
        return [choices[label] for label in labels], labels
    if isinstance(choices, list):
        for label, text in _LABEL_AND_TEXT:
            if all(isinstance(choice, dict) and label in choice for choice in choices):
                return [choice.get(text) for choice in choices], [choice[label] for choice in choices]
    return choices, []


def _text_of(choice: Any) -> str | None:
    if choice is None or (isinstance(choice, float) and math.isnan(choice)):
        return None
    if not isinstance(choice, str | int | float):
        raise bad_question("a choice is neither text nor a number. Fix the record")
    return str(choice)


def _without_letters(written: list[str | None]) -> list[str | None]:
    """Only if every choice begins with its own letter, which the prompt shows anyway."""
    if len(written) > len(_LETTERS):
        return written
    texts: list[str | None] = []
    for letter, choice in zip(_LETTERS, written):
        if choice is None:
            texts.append(None)
            continue
        match = _OWN_LETTER.fullmatch(choice)
        if match is None or (match[1] or match[2]).upper() != letter:
            return written
        texts.append(match[3])
    return texts


# Which choice an answer names, in each way of writing answers.


def _index_of(answer: Any, choices: Choices, answer_as: str | None) -> int | None:
    """The index of the choice, or None if the answer names none when it is read this way.

    Without `answer_as`, a string that is a label is that label, and any other number is an index.
    A letter cannot be taken for a number, so it is accepted among numbers too.
    """
    answer = _unwrapped(answer)
    if not isinstance(answer, str | int | float):
        return None
    index = _unchecked_index(answer, choices, answer_as)
    if index is None or not 0 <= index < len(choices.texts) or choices.texts[index] is None:
        return None
    return index


def _unwrapped(answer: Any) -> Any:
    return answer[0] if isinstance(answer, list) and len(answer) == 1 else answer  # as in AGIEval


def _unchecked_index(answer: str | float, choices: Choices, answer_as: str | None) -> int | None:
    text = str(answer).strip()
    if answer_as == "text":
        return _by_text(text, choices)
    numeral = _NUMERAL.fullmatch(text)
    if answer_as == "label":
        index = _by_label(text, choices)
        return _by_label(numeral[1], choices) if index is None and numeral else index
    if answer_as is None and isinstance(answer, str) and text in choices.labels:
        return choices.labels.index(text)
    if numeral is None:
        return _by_letter(text, choices)
    if answer_as == "letter":
        return None
    return int(numeral[1]) - 1 if answer_as == "number" else int(numeral[1])


def _by_label(text: str, choices: Choices) -> int | None:
    if text in choices.labels:
        return choices.labels.index(text)
    folded = [label.casefold() for label in choices.labels]
    return folded.index(text.casefold()) if text.casefold() in folded else None


def _by_letter(text: str, choices: Choices) -> int | None:
    letter = _LETTER.fullmatch(text)
    if letter is None:
        return None
    if choices.labels and all(len(label) == 1 and label.isalpha() for label in choices.labels):
        return _by_label(letter[1], choices)
    return _LETTERS.index(letter[1].upper())


def _by_text(text: str, choices: Choices) -> int | None:
    """The same text wins over one that differs in letter case, or in a number's ".0"."""
    for texts in (choices.texts, choices.written):
        for index, choice in enumerate(texts):
            if choice is not None and choice.strip() == text:
                return index
    wanted = _normalized(text)
    alike = [
        index for index, choice in enumerate(choices.texts) if choice is not None and _normalized(choice) == wanted
    ]
    return alike[0] if len(alike) == 1 else None


def _normalized(text: str) -> str:
    return text.strip().casefold().removesuffix(".0")


def _is_numeral(answer: Any) -> bool:
    return _NUMERAL.fullmatch(str(_unwrapped(answer)).strip()) is not None


def _expected_answer(choices: Choices, answer_as: str | None) -> str:
    """What an answer should have been, to follow "is no"."""
    count = min(len(choices.texts), len(_LETTERS))
    letter = f"letter from A to {_LETTERS[count - 1]}"
    if answer_as == "number":
        return f"number from 1 to {count} or {letter}"
    if answer_as == "letter":
        return letter
    if answer_as == "label":
        return f"label of a choice ({', '.join(choices.labels) or 'they have none':.80})"
    if answer_as == "text":
        return "choice's text"
    return f"index from 0 to {count - 1} or {letter}"


# Which of those ways an input uses.


class AnswerFormat(NamedTuple):
    answer_as: str | None  # None unless that would read some answer wrongly, so that clean data keeps its recipe
    warnings: list[str]


class _Disagreement(NamedTuple):
    where: str
    answer: Any
    indices: dict[_Way, int | None]


class AnswerInference:
    """Infers how an input writes its answers, by reading each of them in every way and counting the failures."""

    def __init__(self, fields: ChoiceFields) -> None:
        self._fields = fields
        self._misses: Counter[_Way] = Counter()  # answers that name no choice this way, but do in another
        self._differences: Counter[tuple[_Way, _Way]] = Counter()  # answers that name two different choices
        self._examples: dict[tuple[_Way, _Way], _Disagreement] = {}
        self._numbers: set[int] = set()
        self._has_number_outside_labels = False
        self._only_letters = True

    def add(self, record: dict[str, Any], source: str, row: int) -> None:
        try:
            choices = read_choices(record, self._fields.choices_field)
        except BadRecord:  # the run reports it
            return
        answer = _field_or_other(record, self._fields.answer_field)
        indices = {way: _index_of(answer, choices, way) for way in _WAYS}
        named = {way: index for way, index in indices.items() if index is not None}
        if not named:
            return
        self._misses.update(way for way in _WAYS if way not in named)
        self._record_number(answer, choices, named)
        for way, index in named.items():
            for other, other_index in named.items():
                if index != other_index:
                    self._differences[way, other] += 1
                    if (way, other) not in self._examples:
                        self._examples[way, other] = _Disagreement(f"{source}, row {row}", answer, indices)

    def _record_number(self, answer: Any, choices: Choices, named: dict[_Way, int]) -> None:
        if not _is_numeral(answer):
            return
        self._only_letters = False
        if "number" in named:
            self._numbers.add(named["number"])
        if "label" not in named and any(map(_is_numeral, choices.labels)):
            self._has_number_outside_labels = True

    def result(self) -> AnswerFormat:
        best = self._best()
        warnings = [self._warning(best, alternative) for alternative in self._alternatives(best)]
        same_as_default = not self._differences[best, None] and self._misses[best] == self._misses[None]
        return AnswerFormat(None if same_as_default else best, warnings)

    def conflict(self, way: _Way) -> str | None:
        """For a way that is already decided: an answer that it reads wrongly, if another fits the input better."""
        best = self._best()
        if self._misses[way] <= self._misses[best] or not self._differences[best, way]:
            return None
        where, answer, indices = self._examples[best, way]
        right, wrong = _letter_at(indices[best]), _letter_at(indices[way])
        return (
            f"In {where}, {answer!r:.40} seems to be {_IN_WORDS[best]}, which gives {right}, but as {_IN_WORDS[way]} "
            f"it gives {wrong}"
        )

    def _best(self) -> _Way:
        return min(self._plausible_ways(), key=lambda way: self._misses[way])

    def _plausible_ways(self) -> list[_Way]:
        ways = list(_WAYS)
        if self._has_number_outside_labels:  # such as "0" with labels from "1": the other numbers are no labels either
            ways.remove(None)
        if self._misses["index"] < 2 and len(self._numbers) < 3:  # one answer past the end may be a mistake
            ways.remove("number")
        return ways

    def _alternatives(self, best: _Way) -> list[_Way]:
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

    def _warning(self, best: _Way, alternative: _Way) -> str:
        where, answer, indices = self._examples[best, alternative]
        taken, other = (_letter_at(indices[way]) for way in (best, alternative))
        flag = best or ("letter" if self._only_letters else "index")
        count = self._differences[best, alternative]
        answers = "1 answer" if count == 1 else f"{count:,} answers"
        return (
            f"{answers} can be read in two ways. The first is {where}: "
            f"{answer!r:.40} is read as {_IN_WORDS[best]}, which gives {taken}, but as {_IN_WORDS[alternative]} it "
            f"gives {other}. Pass --answer-as {flag} if this is right, or else --answer-as {alternative}."
        )


def _letter_at(index: int | None) -> str:
    assert index is not None
    return _LETTERS[index] if index < len(_LETTERS) else f"choice {index + 1}"
