"""What all encoders take and give: the fields that tell each kind of record, the settings, and a batch of documents."""

import re
import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from msgspec import Struct

from lmshard.fields import field_of, parse_cell
from lmshard.format.events import BadRecord, Event
from lmshard.format.layout import Array, InputKind, KindName
from lmshard.format.manifest import Choice
from lmshard.options.commands import TokenizeOptions
from lmshard.tokenizer.engine import AuditedEngine, Engine, Flat
from lmshard.tokenizer.patterns import TooLong

HASH_END = 1 << 62  # every content hash is below it
_T = TypeVar("_T")

MESSAGE_LISTS = ("messages", "conversations", "conversation")
ANSWERS = ("completion", "response")
QUESTIONS = ("question", "input", "query", "problem")  # which are read as a prompt only if a flag says so
PREFERENCE_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
    ("preferred_output", "non_preferred_output"),
)
QUALITY_LABELS = ("label", "kto_tag", "desirable", "is_correct", "correct", "weight")  # of a record
_CHAT_SHAPES = (
    *((name,) for name in MESSAGE_LISTS),
    *(("instruction", answer) for answer in ("output", *ANSWERS)),
    *(("prompt", answer) for answer in ANSWERS),
    *PREFERENCE_PAIRS,
)
_CHAT_EXTRAS = (
    *("input", "context", "history", "system", "system_prompt", "documents"),
    *("tools", "available_tools", "functions", "chat_template_kwargs"),
    *("contents", "systemInstruction", "system_instruction", "toolConfig", "tool_config"),
    *("instructions", "previous_response_id"),
)
_CHAT_TEXT_COLUMNS = (*(name for shape in _CHAT_SHAPES for name in shape), *_CHAT_EXTRAS, *QUALITY_LABELS)
MEDIA = ("image", "img", "picture", "photo", "screenshot", "audio", "sound", "video")
# A table's binary columns are read only if they are named.
_MEDIA_COLUMNS = tuple(word + ending for word in MEDIA for ending in ("", "s", "_1", "_bytes", "_data"))
CHAT_COLUMNS = (*_CHAT_TEXT_COLUMNS, *_MEDIA_COLUMNS, "choices", "candidates")  # the last two of a logged response
_RESPONSES_ITEM = re.compile(r"message|reasoning|item_reference|\w+_call(?:_output)?")

# Read where a record has nothing under the default name.
OTHER_CHOICE_NAMES = {"choices": "options", "answer": "answerKey"}
_CHOICE_COLUMN = re.compile(r"(?:choice|option|answer)[ _-]?([a-z]|\d\d?)", re.IGNORECASE)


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


class ChatSettings(Struct, frozen=True):
    templates: tuple[tuple[str, str], ...]  # name and source
    variables: tuple[tuple[str, str], ...]  # bos_token and so on
    train_on: str
    now: str | None  # for templates that print the date, which must not change in mid-run
    per_turn: bool = False
    fields: ChatFields = ChatFields()
    joins_turns: bool = True


class EncoderSettings(Struct, frozen=True):
    """Everything but the tokenizer that decides a record's tokens."""

    kind: InputKind
    dtype: str
    seed: int
    bos_id: int | None = None
    eos_id: int | None = None
    parse_special: bool = False
    chat: ChatSettings | None = None
    choice_fields: ChoiceFields = ChoiceFields.named_by(TokenizeOptions)  # the defaults, for the other kinds
    context_field: str | None = None
    answer_as: str | None = None
    ids_field: str | None = None
    masked: bool = False
    special_tokens: tuple[tuple[str, str], ...] = ()  # each role and token


@dataclass
class Encoded:
    """The documents of a batch. A record that is not in `rows` has an event, unless the run stops before it."""

    rows: Array  # with --per-turn, a record's row comes once for each of its documents
    tokens: Array
    lengths: Array
    hashes: Array  # of the content, seeded, and below HASH_END
    mask: Array | None = None
    columns: dict[str, Array] = field(default_factory=dict)  # more for the index
    events: list[Event] = field(default_factory=list)
    choice: Choice | None = None  # what the manifest must say of these questions
    utf8: Sequence[bytes] = ()  # of all the batch's records, if they are texts

    def keeping(self, chosen: Array) -> "Encoded":
        """Only the documents for which `chosen` is true. The caller adds the events of the others."""
        chosen_tokens = np.repeat(chosen, self.lengths)
        return Encoded(
            rows=self.rows[chosen],
            tokens=self.tokens[chosen_tokens],
            lengths=self.lengths[chosen],
            hashes=self.hashes[chosen],
            mask=None if self.mask is None else self.mask[chosen_tokens],
            columns={name: column[chosen] for name, column in self.columns.items()},
            events=list(self.events),
            choice=self.choice,
            utf8=self.utf8,
        )


class Encoder(Protocol):
    engine: Engine
    warnings: Sequence[str]  # about the tokenizer or the template

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded: ...


# Steps that the encoders share.


def parse_records(
    rows: Sequence[int], records: list[Any], parse: Callable[[Any], _T]
) -> tuple[list[int], list[_T], list[Event]]:
    """The rows of the good records, what `parse` made of each, and an event for each bad one."""
    good_rows, parsed, events = [], [], []
    for row, record in zip(rows, records):
        try:
            parsed.append(parse(record))
            good_rows.append(row)
        except BadRecord as error:
            events.append(Event(row, error.reason, error.detail))
        except RecursionError:
            events.append(Event(row, "too_deep", "the record is nested too deeply. Flatten it"))
    return good_rows, parsed, events


def row_array(rows: Sequence[int]) -> Array:
    return np.arange(rows.start, rows.stop) if isinstance(rows, range) else np.array(rows, np.int64)


def too_long_events(rows: Sequence[int], flat: Flat) -> list[Event]:
    return [Event(rows[index], TooLong.REASON, TooLong().detail) for index in flat.too_long]


def frame(ids: Array, lengths: Array, dtype: str, bos_id: int | None, eos_id: int | None) -> tuple[Array, Array]:
    """Narrow the ids to `dtype`, and put BOS and EOS round each document."""
    if dtype != ids.dtype and ids.max(initial=0) > np.iinfo(dtype).max:  # astype would wrap silently
        raise RuntimeError(f"token id {ids.max()} does not fit {dtype}")
    ids = ids.astype(dtype, copy=False)
    if (bos_id is None and eos_id is None) or not len(lengths):
        return ids, lengths
    bos = np.array([] if bos_id is None else [bos_id], dtype)
    eos = np.array([] if eos_id is None else [eos_id], dtype)
    view = ids.data
    ends = np.cumsum(lengths).tolist()
    documents: list[Any] = [view[start:end] for start, end in zip([0, *ends], ends)]
    # One join is several times faster than np.insert. Its first EOS and last BOS are cut off.
    between = eos.tobytes() + bos.tobytes()
    joined = np.frombuffer(between.join([b"", *documents, b""]), dtype)
    return joined[len(eos) : len(joined) - len(bos)], lengths + len(bos) + len(eos)


# Telling a record's kind from its fields.


def guess_kind(records: Iterable[dict[str, Any]], choice_fields: ChoiceFields) -> KindName:
    """A list of messages wins over a text, which is often only its rendering. A text wins over all else."""
    question = choice_fields.question_field
    for record in records:
        if any(isinstance(field_of(record, name), list) for name in MESSAGE_LISTS):
            return "chat"
        # A schema does not show what its lists hold. In Responses, `text` is an object of settings.
        api_fields = api_fields_of(record)
        if any(field_of(record, name) for name in api_fields) or (api_fields and isinstance(record.get("text"), dict)):
            return "chat"
        if _has_text(record):
            return "text"
        if _has(record, question, choice_fields.choices_field) or _has(record, question, "A"):
            return "choice"
        if chat_fields_of(record):
            return "chat"
        if choice_fields_of(record, choice_fields):
            return "choice"
    return "text"


def telling_columns(choice_fields: ChoiceFields) -> tuple[str, ...]:
    """The fields of every kind: what to read of the records that `guess_kind` is given."""
    return (
        *_CHAT_TEXT_COLUMNS,
        *choice_fields,
        *OTHER_CHOICE_NAMES.values(),
        *string.ascii_uppercase,
        "text",
        "content",
    )


def fits_several_kinds(record: dict[str, Any], choice_fields: ChoiceFields) -> bool:
    return sum(map(bool, (_has_text(record), chat_fields_of(record), choice_fields_of(record, choice_fields)))) > 1


def chat_fields_of(record: dict[str, Any]) -> tuple[str, ...]:
    """The fields that make the record look like a conversation, if any."""
    return next((shape for shape in _CHAT_SHAPES if _has(record, *shape)), ()) or api_fields_of(record)


def api_fields_of(record: dict[str, Any]) -> tuple[str, ...]:
    """Those of Gemini's and of Responses' fields that hold turns. Other records have texts under the same names."""
    if _holds_turns(field_of(record, "contents")):
        return ("contents",)
    if not _has(record, "input"):
        return ()
    return tuple(name for name in ("input", "output") if _holds_turns(field_of(record, name)))


def _holds_turns(value: Any) -> bool:
    """A schema shows an empty string for any, and an empty list for one of anything but objects."""
    if isinstance(value, str) and value.startswith("[{"):
        value = parse_cell(value)
    if not isinstance(value, list) or not value:
        return bool(value == [])
    first = value[0] if isinstance(value[0], dict) else {}
    is_item = first.get("type") == "" or _RESPONSES_ITEM.fullmatch(str(first.get("type"))) is not None
    return is_item or first.get("role") is not None or first.get("parts") is not None


def choice_fields_of(record: dict[str, Any], fields: ChoiceFields) -> tuple[str, ...]:
    """The fields that make the record look like a question, if any."""
    names = (fields.choices_field, "A", OTHER_CHOICE_NAMES["choices"], *choice_columns(record))
    return next(((fields.question_field, name) for name in names if _has(record, fields.question_field, name)), ())


def choice_columns(names: Iterable[str]) -> list[str]:
    """The columns such as choice1 or "Option A", in the order of their numbers or letters."""
    keys = {name: match[1].lower() for name in names if (match := _CHOICE_COLUMN.fullmatch(name.strip()))}
    return sorted(keys, key=lambda name: keys[name].zfill(2)) if len(keys) > 1 else []


def _has_text(record: dict[str, Any]) -> bool:
    return _has(record, "text") or _has(record, "content")


def _has(record: dict[str, Any], *names: str) -> bool:
    return all(field_of(record, name) is not None for name in names)
