"""Read the test set of --overlap: each record's own texts, with no frame or template round them.

The files are read as `tokenize` reads its inputs. A record that cannot be read keeps its number, so that the report
accounts for every one.
"""

import dataclasses
import string
from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from lmshard.display import Observer
from lmshard.encode.chat.formats import parse_conversation
from lmshard.encode.choice import bad_question, passage_fields, read_choices
from lmshard.encode.documents import (
    CHAT_COLUMNS,
    OTHER_CHOICE_NAMES,
    ChatFields,
    ChatSettings,
    ChoiceFields,
    guess_kind,
    telling_columns,
)
from lmshard.errors import LmshardError, counted
from lmshard.fields import field_of
from lmshard.format.events import NOTES, BadRecord, is_bad
from lmshard.format.layout import KindName
from lmshard.inputs.batches import BrokenFile, Reading, RecordBatch, Unreachable, field_names
from lmshard.inputs.discover import Finder
from lmshard.inputs.input import Input
from lmshard.inputs.records import Records
from lmshard.options.commands import OPTIONS_OF_KIND, FindOptions

# A search takes about 40 bytes of memory for each byte of the test set's text, whatever the number of workers.
_MOST_BYTES, _MOST_RECORDS = 64 << 20, 1_000_000
_MOST_LOST = 0.01  # of the records
_NAME_THE_FIELDS = (
    "Name the text with --text-field, a prompt and its answer with --prompt-field and --completion-field, or a "
    "question with --question-field and --choices-field"
)


class TestRecord(Struct, array_like=True, gc=False):
    file: int  # an index in the set's `sources`
    row: int
    texts: list[str]  # its text, or each message, or its passage, its question and each choice
    fault: str | None = None  # why it has none


class TestSet(Struct):
    sources: list[str]
    kinds: list[KindName]  # of each source
    records: list[TestRecord]


def find_test_files(options: FindOptions, observer: Observer) -> list[Input]:
    finder = Finder(
        observer.warn,
        subset=options.subset,
        split=options.split,
        revision=options.revision,
        download=options.download,
        any_extension=options.format is not None,
    )
    has_splits = any(finder.has_splits(text) for text in options.overlap)
    hub_flags = [f"--{name}" for name in ("subset", "split", "revision", "download") if options.is_set(name)]
    if hub_flags and not has_splits:
        observer.warn(
            f"No test set is a hub dataset, so {', '.join(hub_flags)} does nothing: every file named is read."
        )
    if has_splits and not options.split:
        finder = dataclasses.replace(finder, split="test")
    return finder.find(options.overlap)


def read_test_set(inputs: list[Input], options: FindOptions, observer: Observer) -> TestSet:
    """Each file has its own kind, so that one search serves several benchmarks."""
    test_set = TestSet([], [], [])
    faults: list[str] = []  # the first of each file that has any
    notes: Counter[str] = Counter()
    named_kind = options.implied_kind(options.kind, OPTIONS_OF_KIND)
    size = _Size()
    for number, item in enumerate(inputs):
        try:
            reader = _TestFileReader(options, number, named_kind or _guessed_kind(item, options))
            records = [size.add(record, item) for record in reader.read(item)]
        except BrokenFile as error:
            line = f", line {error.line}" if error.line else ""
            raise LmshardError(f"{item.name}{line}: {error}.") from None
        if records and not any(record.texts for record in records):
            raise LmshardError(f"No record of {item.name} can be read: {reader.first_fault}. {_NAME_THE_FIELDS}.")
        if reader.first_fault:
            faults.append(f"{item.name}, {reader.first_fault}")
        if reader.is_one_text_of_lines(records):
            observer.warn(
                f"{item.name} is read as one test record, of several lines. If each line is a record, pass "
                "--separator '\\n', or short ones will not be found."
            )
        notes += reader.notes
        test_set.sources.append(item.name)
        test_set.kinds.append(reader.kind)
        test_set.records += records

    if not test_set.records:
        raise LmshardError(f"The test set {', '.join(options.overlap)} holds no record. Name another with --overlap.")
    if faults:
        unread = counted(sum(not record.texts for record in test_set.records), "test record")
        lost = sum(_is_lost(record) for record in test_set.records)
        if lost > _MOST_LOST * len(test_set.records) and options.on_error == "fail":
            raise LmshardError(
                f"{unread} of {len(test_set.records):,} could not be read, so a leak could go unseen. The first is "
                f"{faults[0]}. To search for the others alone, pass --on-error skip."
            )
        observer.warn(f"{unread} could not be read, and will not be looked for. The first is {faults[0]}.")
    for reason, count in notes.items():
        observer.warn(f"{counted(count, 'test record')} {NOTES[reason].what}. {NOTES[reason].remedy}".strip())
    return test_set


def _is_lost(record: TestRecord) -> bool:
    """Whether it may have a text that was not read. A blank one has none."""
    return record.fault is not None and (is_bad(record.fault) or record.fault == "missing_field")


class _Size:
    """Of what has been read so far. A file's own size says nothing, since it may be compressed or have other fields."""

    def __init__(self) -> None:
        self._bytes = self._records = 0

    def add(self, record: TestRecord, item: Input) -> TestRecord:
        self._bytes += sum(len(text.encode(errors="replace")) for text in record.texts)
        self._records += 1
        if self._bytes > _MOST_BYTES or self._records > _MOST_RECORDS:
            limit = f"{_MOST_BYTES >> 20} MiB of text" if self._bytes > _MOST_BYTES else f"{_MOST_RECORDS:,} records"
            raise LmshardError(
                f"{item.name}, row {record.row}: here the test set passes {limit}, the limit of one search, which "
                "holds it all in memory. Split it into parts within the limit, search for each with its own -o, and "
                "join the lists with cat."
            )
        return record


def _choice_fields(options: FindOptions) -> ChoiceFields:
    """A question's answer and subject are not read."""
    return ChoiceFields(options.question_field, options.choices_field, "answer", "subject")


def _guessed_kind(item: Input, options: FindOptions) -> KindName:
    fields = _choice_fields(options)
    reading = Reading(None, telling_columns(fields), options.format, options.encoding, guessing=True)
    try:
        return guess_kind(Records(item, reading, peek=True).first_records(), fields)
    except Unreachable:
        raise
    except BrokenFile:  # plain text, or a fault that reading will report with its line
        return "text"


class _TestFileReader:
    def __init__(self, options: FindOptions, number: int, kind: KindName) -> None:
        if kind == "text" and options.context_field:
            raise LmshardError("--context-field is for chat and choice records, and these are text. Pass --kind.")
        self.kind = kind
        self.first_fault: str | None = None
        self.notes: Counter[str] = Counter()
        self._options = options
        self._number = number
        self._format: str | None = None
        self._chat = ChatSettings((), (), "assistant", None, fields=ChatFields.named_by(options))
        self._choice = _choice_fields(options)
        self._passages = passage_fields(self._choice, options.context_field)

    def read(self, item: Input) -> Iterator[TestRecord]:
        records = Records(item, self._reading())
        for batch in records:
            self._format = records.format
            yield from self._records(batch)

    def is_one_text_of_lines(self, records: list[TestRecord]) -> bool:
        is_whole_file = self._format == "text" and self._options.separator is None
        return is_whole_file and any("\n" in text.strip() for record in records for text in record.texts)

    def _reading(self) -> Reading:
        options = self._options
        columns = None
        if self.kind == "chat":
            columns = (*filter(None, self._chat.fields), *CHAT_COLUMNS)
        elif self.kind == "choice":
            columns = (*self._choice, *OTHER_CHOICE_NAMES.values(), *self._passages, *string.ascii_uppercase)
        return Reading(
            options.text_field,
            columns,
            options.format,
            options.encoding,
            options.separator,
            other_columns=columns is not None,
        )

    def _records(self, batch: RecordBatch) -> Iterator[TestRecord]:
        values = dict(zip(batch.rows, batch.values))
        self.notes.update(event.reason for event in batch.events if event.reason in NOTES)
        skipped = {event.row: event for event in batch.events if event.reason not in NOTES}
        for row in sorted(values.keys() | skipped.keys()):
            try:
                if row not in values:
                    raise BadRecord(skipped[row].reason, skipped[row].detail)
                yield TestRecord(self._number, row, self._texts(values[row]))
            except BadRecord as fault:
                if self.first_fault is None:
                    fields = field_names(values[row]) if isinstance(values.get(row), dict) else batch.fields
                    self.first_fault = f"row {row}: {_explained(fault, fields)}"
                yield TestRecord(self._number, row, [], fault.reason)

    def _texts(self, value: Any) -> list[str]:
        if self.kind == "chat":
            texts = self._chat_texts(value)
        elif self.kind == "choice":
            texts = self._question_texts(value)
        else:
            texts = [value]
        texts = [text for text in texts if isinstance(text, str) and text.strip()]
        if not texts:
            raise BadRecord("blank", "")
        return texts

    def _chat_texts(self, record: dict[str, Any]) -> list[Any]:
        conversation = parse_conversation(record, self._chat)
        self.notes.update(reason for reason, _ in conversation.notes if reason == "unused_text")
        return [message.get(key) for message in conversation.messages for key in ("reasoning_content", "content")]

    def _question_texts(self, record: dict[str, Any]) -> list[Any]:
        question = field_of(record, self._choice.question_field)
        if question is None:
            raise BadRecord("missing_field", "")
        if not isinstance(question, str):
            raise bad_question(f"{self._choice.question_field!r} is not a string")
        passages = []
        for name in self._passages:
            value = field_of(record, name)
            passages += value if isinstance(value, list) else [value]
        return [*passages, question, *read_choices(record, self._choice.choices_field).texts]


def _explained(fault: BadRecord, fields: list[str]) -> str:
    if fault.reason == "missing_field" and fields:
        return f"it lacks the field that is read, and has {', '.join(fields)}"
    return fault.detail or f"it is skipped as {fault.reason.replace('_', ' ')}"
