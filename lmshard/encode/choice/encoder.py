"""Multiple-choice questions to documents: the prompt, then the one token of the right letter."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from lmshard.encode.choice.offer import LETTERS, bad_question
from lmshard.encode.choice.question import CUE, Question, parse_question, passage_fields
from lmshard.encode.documents import Encoded, EncoderSettings, frame, row_array, too_long_events
from lmshard.encode.engine import AuditedEngine, Engine
from lmshard.format.events import BadRecord, Event
from lmshard.format.manifest import Choice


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
        prompt = self._ids(f"a{CUE}")
        found = []
        for letter in LETTERS:
            *before, last = self._ids(f"a{CUE} {letter}")
            if before != prompt or last in found:
                break
            found.append(last)
        return found

    @cached_property
    def cue_tokens(self) -> int:
        return len(self._ids(f"a{CUE}")) - len(self._ids("a\n"))

    def _ids(self, text: str) -> list[int]:
        return list(self.engine.encode_reference([text]).ids.tolist())

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded:
        kept, questions, events = [], [], []
        for row, record in zip(rows, values):
            try:
                questions.append(self._parse(record))
                kept.append(row)
                events += [Event(row, reason, detail) for reason, detail in questions[-1].notes.items()]
            except BadRecord as bad:
                events.append(Event(row, bad.reason, bad.detail))
        settings = self._settings
        texts = [f"{question.prompt} {LETTERS[question.answer]}" for question in questions]
        flat, hashes = engine.encode(texts, settings.seed)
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
        question = parse_question(record, self._fields, self._passages, self._settings.answer_as)
        if question.choices > len(self.letter_ids):
            letter = LETTERS[len(self.letter_ids)]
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
