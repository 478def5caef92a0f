"""The choices that a record offers, in any of their usual shapes."""

import math
import re
import string
from typing import Any, NamedTuple

from lmshard.cells import parse_cell
from lmshard.encode.record import OTHER_CHOICE_NAMES, choice_columns
from lmshard.format.events import BadRecord
from lmshard.lookup import field_of

LETTERS = string.ascii_uppercase
_LABEL_AND_TEXT = (("label", "text"), ("key", "value"))
_OWN_LETTER = re.compile(r"\s*(?:\(?([A-Za-z])\)|([A-Z])[.:]\s)\s*(\S.*)", re.DOTALL)


class Offer(NamedTuple):
    """Each list follows the record's own places. A null choice is None."""

    texts: list[str | None]  # as they are shown
    written: list[str | None]  # with any letter that the record put before them
    labels: list[str]  # empty if the record has none


def bad_question(detail: str) -> BadRecord:
    return BadRecord("bad_question", detail)


def field_or_other(record: dict[str, Any], field: str) -> Any:
    value = field_of(record, field)
    if value is None and field in OTHER_CHOICE_NAMES:
        return field_of(record, OTHER_CHOICE_NAMES[field])
    return value


def read_offer(record: dict[str, Any], field: str) -> Offer:
    choices = field_of(record, field)
    if choices is None:
        choices = _letter_columns(record) or field_or_other(record, field) or _named_columns(record)
    if isinstance(choices, str):
        choices = parse_cell(choices)
    choices, labels = _without_labels(choices)
    written = [_text_of(choice) for choice in choices] if isinstance(choices, list) else []
    if labels and written and len(labels) != len(written):
        raise bad_question(f"there are {len(labels)} labels for {len(written)} choices. Fix the record")
    while written and written[-1] is None:  # padding, up to the widest question of a table
        written.pop()
    if not 2 <= len(written) - written.count(None) <= len(LETTERS):
        raise bad_question(
            f"{field!r} is not a list of 2 to 26 choices. Fix it, or name another field with --choices-field"
        )
    return Offer(_without_letters(written), written, [str(label).strip() for label in labels[: len(written)]])


def _letter_columns(record: dict[str, Any]) -> list[Any]:
    return _without_padding([field_of(record, letter) for letter in LETTERS])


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
    """Only if every choice begins with the letter of its place, which the prompt shows anyway."""
    if len(written) > len(LETTERS):
        return written
    texts: list[str | None] = []
    for letter, choice in zip(LETTERS, written):
        if choice is None:
            texts.append(None)
            continue
        match = _OWN_LETTER.fullmatch(choice)
        if match is None or (match[1] or match[2]).upper() != letter:
            return written
        texts.append(match[3])
    return texts
