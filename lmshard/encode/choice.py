"""Multiple-choice questions to documents: the prompt, then the one token of the right letter."""

import json
import string
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from lmshard.encode.documents import Encoded, EncoderSettings, content_hashes, frame, row_array, too_long_events
from lmshard.encode.engine import AuditedEngine, Engine
from lmshard.encode.record import ChoiceFields
from lmshard.format.events import BadRecord, Event
from lmshard.format.manifest import Choice
from lmshard.lookup import field_of

LETTERS = string.ascii_uppercase
_CUE = "\nAnswer:"


class Question(NamedTuple):
    prompt: str
    choices: int
    answer: int  # the place of the right choice
    subject: str


def parse_question(record: dict[str, Any], fields: ChoiceFields) -> Question:
    question, choices, answer, subject = (field_of(record, name) for name in fields)
    if question is None:
        raise BadRecord("missing_field", "")
    if not isinstance(question, str):
        raise _bad(f"{fields.question_field!r} is not a string. Fix it, or name another field with --question-field")
    if not question.strip():
        raise BadRecord("blank", "")
    choices, labels = _choices(record, choices)
    if not isinstance(choices, list) or not 2 <= len(choices) <= len(LETTERS):
        raise _bad(
            f"{fields.choices_field!r} is not a list of 2 to 26 choices. "
            "Fix it, or name another field with --choices-field"
        )
    if not all(isinstance(choice, str | int | float) for choice in choices):
        raise _bad("a choice is neither text nor a number. Fix the record")
    if answer is None:
        raise _bad(
            f"there is no {fields.answer_field!r} among {', '.join(record)}. "
            "Name the answer's field with --answer-field"
        )
    index = _answer_index(answer, labels)
    if not 0 <= index < len(choices):
        last = len(choices) - 1
        raise _bad(
            f"the answer {answer!r:.40} is no index from 0 to {last} or letter from A to {LETTERS[last]}. Fix it"
        )
    lines = "".join(f"\n{letter}) {choice}" for letter, choice in zip(LETTERS, choices))
    return Question(f"Question: {question}{lines}{_CUE}", len(choices), index, "" if subject is None else str(subject))


def _choices(record: dict[str, Any], choices: Any) -> tuple[Any, list[str]]:
    """The choices, and their labels if they come with some."""
    if isinstance(choices, str):  # as a CSV cell holds a list
        with suppress(ValueError, RecursionError):
            choices = json.loads(choices)
    if isinstance(choices, dict) and isinstance(choices.get("label"), list):  # as in ARC
        return choices.get("text"), [str(label) for label in choices["label"]]
    if choices is None:  # a column for each letter
        choices = [field_of(record, letter) for letter in LETTERS]
        while choices and choices[-1] in (None, ""):
            choices.pop()
    return choices, []


def _answer_index(answer: Any, labels: list[str]) -> int:
    if type(answer) is int or (type(answer) is float and answer.is_integer()):
        return int(answer)
    text = answer.strip() if isinstance(answer, str) else ""
    if text in labels:
        return labels.index(text)
    if text.isdecimal() and len(text) < 9:
        return int(text)
    return LETTERS.find(text.upper()) if len(text) == 1 else -1


def _bad(detail: str) -> BadRecord:
    return BadRecord("bad_question", detail)


class ChoiceEncoder:
    warnings: Sequence[str] = ()

    def __init__(self, tokenizer_json: str, settings: EncoderSettings, fast: bool) -> None:
        self.engine = Engine(tokenizer_json, settings.parse_special, fast)
        self._settings = settings
        self._fields = settings.choice_fields

    @cached_property
    def letter_ids(self) -> list[int]:
        """Each letter's token after "Answer:", for as many letters as have exactly one."""
        prompt = self._ids(f"a{_CUE}")
        found = []
        for letter in LETTERS:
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
        kept, questions, events = [], [], []
        for row, record in zip(rows, values):
            try:
                questions.append(self._parse(record))
                kept.append(row)
            except BadRecord as bad:
                events.append(Event(row, bad.reason, bad.detail))
        settings = self._settings
        texts = [f"{question.prompt} {LETTERS[question.answer]}" for question in questions]
        hashes = content_hashes(texts, settings.seed)
        flat = engine.encode(texts, hashes)
        events += too_long_events(kept, flat)
        for place in reversed(flat.too_long):
            del kept[place], questions[place]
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

    def _parse(self, record: dict[str, Any]) -> Question:
        question = parse_question(record, self._fields)
        if question.choices > len(self.letter_ids):
            letter = LETTERS[len(self.letter_ids)]
            raise _bad(f"this tokenizer has no single token for {letter!r} after 'Answer:'. Use another")
        return question


def merge_choices(total: Choice | None, more: Choice | None) -> Choice | None:
    """Add what more questions need to `total`, and return it."""
    if total is None or more is None:
        return total or more
    total["subjects"] |= more["subjects"]
    total["letter_ids"] = max(total["letter_ids"], more["letter_ids"], key=len)
    return total
