"""What kind of record this is, from its fields."""

import re
import string
from collections.abc import Iterable
from typing import Any, NamedTuple

from lmshard.format.layout import KindName
from lmshard.lookup import field_of

MESSAGE_LISTS = ("messages", "conversations", "conversation")
ANSWERS = ("completion", "response")
QUESTIONS = ("question", "input", "query", "problem")  # which are read as a prompt only if a flag says so
PREFERENCE_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)
_CHAT_SHAPES = (
    *((name,) for name in MESSAGE_LISTS),
    *(("instruction", answer) for answer in ("output", *ANSWERS)),
    *(("prompt", answer) for answer in ANSWERS),
    *PREFERENCE_PAIRS,
)
VERDICTS = ("label", "kto_tag", "desirable", "is_correct", "correct", "weight")  # on a whole record
_CHAT_EXTRAS = (
    *("input", "context", "history", "system", "system_prompt", "documents"),
    *("tools", "available_tools", "functions", "chat_template_kwargs"),
)
CHAT_COLUMNS = (*(name for shape in _CHAT_SHAPES for name in shape), *_CHAT_EXTRAS, *VERDICTS)


class ChatFields(NamedTuple):
    """The columns that flags have named."""

    messages_field: str | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    context_field: str | None = None

    @classmethod
    def named_by(cls, options_or_recipe: object) -> "ChatFields":
        return cls(*(getattr(options_or_recipe, name) for name in cls._fields))


class ChoiceFields(NamedTuple):
    question_field: str
    choices_field: str
    answer_field: str
    subject_field: str

    @classmethod
    def named_by(cls, options_or_recipe: object) -> "ChoiceFields":
        return cls(*(getattr(options_or_recipe, name) for name in cls._fields))


# Read where a record has nothing under the default name.
OTHER_CHOICE_NAMES = {"choices": "options", "answer": "answerKey"}
_CHOICE_COLUMN = re.compile(r"(?:choice|option|answer)[ _-]?([a-z]|\d\d?)", re.IGNORECASE)


def choice_columns(names: Iterable[str]) -> list[str]:
    """Those such as choice1 or "Option A", in the order of their numbers or letters."""
    places = {name: match[1].lower() for name in names if (match := _CHOICE_COLUMN.fullmatch(name.strip()))}
    return sorted(places, key=lambda name: places[name].zfill(2)) if len(places) > 1 else []


def telling_columns(choice_fields: ChoiceFields) -> tuple[str, ...]:
    """The fields of every kind: what to read of the records that `guess_kind` is given."""
    return (*CHAT_COLUMNS, *choice_fields, *OTHER_CHOICE_NAMES.values(), *string.ascii_uppercase, "text", "content")


def guess_kind(records: Iterable[dict[str, Any]], choice_fields: ChoiceFields) -> KindName:
    """A list of messages wins over a text, which is often only its rendering. A text wins over all else."""
    question = choice_fields.question_field
    for record in records:
        if any(isinstance(field_of(record, name), list) for name in MESSAGE_LISTS):
            return "chat"
        if _has(record, "text") or _has(record, "content"):
            return "text"
        if _has(record, question, choice_fields.choices_field) or _has(record, question, "A"):
            return "choice"
        if chat_fields_of(record):
            return "chat"
        if choice_fields_of(record, choice_fields):
            return "choice"
    return "text"


def fits_several_kinds(record: dict[str, Any], choice_fields: ChoiceFields) -> bool:
    has_text = _has(record, "text") or _has(record, "content")
    return sum(map(bool, (has_text, chat_fields_of(record), choice_fields_of(record, choice_fields)))) > 1


def choice_fields_of(record: dict[str, Any], fields: ChoiceFields) -> tuple[str, ...]:
    """Those by which it would be a question, if any."""
    offers = (fields.choices_field, "A", OTHER_CHOICE_NAMES["choices"], *choice_columns(record))
    return next(((fields.question_field, name) for name in offers if _has(record, fields.question_field, name)), ())


def chat_fields_of(record: dict[str, Any]) -> tuple[str, ...]:
    """Those by which it would be a conversation, if any."""
    return next((shape for shape in _CHAT_SHAPES if _has(record, *shape)), ())


def _has(record: dict[str, Any], *names: str) -> bool:
    return all(field_of(record, name) is not None for name in names)
