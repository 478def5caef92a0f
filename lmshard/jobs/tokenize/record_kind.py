"""Decide what kind of record a run's inputs hold: by its flags, or else by their first records."""

import itertools
from typing import Any

from msgspec.structs import replace

from lmshard.encode.ids import IDS, has_mask
from lmshard.encode.kinds import KINDS, RecordKind
from lmshard.encode.record import (
    ChoiceFields,
    chat_fields_of,
    choice_fields_of,
    fits_several_kinds,
    guess_kind,
    telling_columns,
)
from lmshard.errors import LmshardError
from lmshard.format.layout import KindName
from lmshard.jobs.tokenize.first_look import first_kept_records
from lmshard.observer import Observer
from lmshard.options.commands import TokenizeOptions
from lmshard.sources.batches import BrokenFile, Reading, Unreachable
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.records import Records

_FILES_TO_GUESS_BY = 8


def decide_kind(options: TokenizeOptions, inputs: list[Input], observer: Observer) -> RecordKind:
    named = options.implied_kind(options.kind, {kind.name: kind.own_options for kind in KINDS.values()})
    return KINDS[named or _guessed_kind(options, inputs, observer)]


def have_masks(inputs: list[Input], reading: Reading, ids_field: str | None) -> bool:
    """Whether the first records of token ids say which are trained."""
    not_empty = [item for item in inputs if item.size != 0]
    records = first_kept_records(not_empty[:_FILES_TO_GUESS_BY], reading)
    return any(has_mask(record, ids_field or IDS) for record in records)


def _guessed_kind(options: TokenizeOptions, inputs: list[Input], observer: Observer) -> KindName:
    """What the first records look like; with --where, the first that it keeps."""
    choice_fields = ChoiceFields.named_by(options)
    reading = Reading(None, telling_columns(choice_fields), options.format, options.encoding, guessing=True)
    not_empty = (item for item in inputs if item.size != 0)
    records = []
    is_schema = False
    for item in itertools.islice(not_empty, _FILES_TO_GUESS_BY):
        try:
            source = Records(item, Unit([item]), reading, peek=True)
            if records := source.first_records():
                is_schema = source.format in ("parquet", "arrow")
                break
        except Unreachable as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except BrokenFile:  # plain text, or a fault that the run will report with its line
            break
    if options.where and records and (not is_schema or fits_several_kinds(records[0], choice_fields)):
        kept_reading = replace(reading, where=options.where, other_columns=True)
        records = first_kept_records(inputs[:_FILES_TO_GUESS_BY], kept_reading) or records
    kind = guess_kind(records, choice_fields)
    if kind == "text" and records:
        _warn_of_other_reading(records[0], choice_fields, observer)
    return kind


def _warn_of_other_reading(record: dict[str, Any], choice_fields: ChoiceFields, observer: Observer) -> None:
    if fields := choice_fields_of(record, choice_fields):
        other = "--kind choice, with --context-field if the text is the question's passage"
    elif fields := chat_fields_of(record):
        other = "--kind chat to train on the answers alone"
    else:
        return
    observer.warn(
        f"The records have a text, and also {' and '.join(map(repr, fields))}. Only the text is read, and all of it "
        f"is trained. Pass --kind text if that is meant, or {other}."
    )
