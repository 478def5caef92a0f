"""From tokenize's options to a plan: the inputs found, the tokenizer resolved and every default decided.

`make_plan` settles all that the workers must agree on, and writes nothing. It reads only the start of a few inputs, to
tell the kind of their records, to try --where, and to infer how questions write their answers.
"""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from lmshard.display import Observer
from lmshard.encode.choice import AnswerInference
from lmshard.encode.documents import (
    ChoiceFields,
    chat_fields_of,
    choice_fields_of,
    fits_several_kinds,
    guess_kind,
    telling_columns,
)
from lmshard.encode.ids import IDS, has_mask
from lmshard.encode.kinds import KINDS, RecordKind, Templates
from lmshard.errors import LmshardError, counted
from lmshard.fields import MISSING, lookup
from lmshard.format import layout
from lmshard.format.columns import TypeConflict, Types
from lmshard.format.layout import KindName, token_dtype
from lmshard.format.recipe import TokenizeRecipe
from lmshard.inputs.batches import BrokenFile, Reading, RecordBatch, Unreachable
from lmshard.inputs.discover import DeletedInputs, Finder, held_out_by_name, leftover_kind
from lmshard.inputs.filter import LacksFields
from lmshard.inputs.input import Input, entry_of, is_url
from lmshard.inputs.keep import MEND_FIELD, packed_fields
from lmshard.inputs.records import Records
from lmshard.jobs.resume import Request
from lmshard.jobs.tokenize.encode import Limits
from lmshard.options.commands import TokenizeOptions
from lmshard.tokenizer.description import Description
from lmshard.tokenizer.load import resolve_tokenizer

_HUB_OPTIONS = ("subset", "split", "revision", "download")

_MOST_BYTES = 32 << 20  # of an input that planning reads to try --where
_MOST_ROWS = 50_000
_RECORDS_TO_GUESS_BY = 100

_FILES_TO_GUESS_BY = 8
_FILES_TO_TRY = 16
_PROSE_CHARACTERS = 80  # more than a caption or a link has

_ENOUGH_RECORDS = 50_000  # questions, to infer how their answers are written

CORPUS = "corpus"  # the name under which a run keeps the result of encoding


@dataclass(frozen=True)
class Base:
    """The dataset that an append adds to."""

    checksum: str  # of its manifest
    appends: int  # that it has had
    limits: Limits  # an append that meets these has passed the dataset's own


@dataclass(frozen=True)
class TokenizePlan:
    options: TokenizeOptions
    inputs: list[Input]
    val_inputs: list[Input]
    tokenizer: Description
    templates: Templates
    recipe: TokenizeRecipe
    base: Base | None = None  # with one, the inputs are only those that it does not list as they are now

    @property
    def limits(self) -> Limits:
        if self.base:
            return self.base.limits
        return Limits(self.recipe.skip_docs, self.recipe.max_docs, self.recipe.max_tokens)

    @property
    def past_limits(self) -> str:
        """Why an append that meets its limits is refused."""
        limits = {"--max-docs": self.recipe.max_docs, "--max-tokens": self.recipe.max_tokens}
        flags = " and ".join(f"{flag} {limit}" for flag, limit in limits.items() if limit is not None)
        return (
            f"{self.options.target} was made with {flags}, and the new files would take it past that, so none is "
            "added. Tokenize them into another -o, and give the loader both datasets."
        )

    @property
    def bad_records(self) -> str:
        """The name of this run's list."""
        return layout.bad_records_file(self.base.appends + 1 if self.base else 0)

    @property
    def kind(self) -> RecordKind:
        return KINDS[self.recipe.kind]

    @cached_property
    def all_inputs(self) -> list[Input]:
        """In the order of the manifest."""
        return [*self.inputs, *self.val_inputs]

    @cached_property
    def reading(self) -> Reading:
        return replace(filtered_reading_of(self.recipe), keep=tuple(self.recipe.keep or ()))

    @cached_property
    def request(self) -> Request:
        entries = [entry_of(item) for item in self.all_inputs]
        repeatable = not any(item.pipe for item in self.all_inputs)
        return Request(
            self.recipe,
            entries,
            repeatable,
            self.tokenizer.matching_rules,
            append=self.options.append,
            base=self.base.checksum if self.base else None,
            reusable_until=CORPUS,
            tokenizer_name=self.options.tokenizer,
        )

    def too_long(self, tokens: int) -> str:
        return f"The first document has {tokens:,} tokens, more than --max-tokens {self.recipe.max_tokens}. Raise that."

    def validation_target(self, tokens: int) -> int | None:
        """How many of so many input tokens should go to shard 0. None if every document should."""
        if self.val_inputs or self.base:
            return 0
        if self.recipe.val_share:
            return max(1, round(tokens * self.recipe.val_share))
        if self.recipe.val_tokens is not None:
            return self.recipe.val_tokens
        if self.kind.all_for_validation:
            return None
        return max(1, min(tokens // 100, self.options.shard_tokens))


def make_plan(options: TokenizeOptions, observer: Observer) -> TokenizePlan:
    if options.out:  # a detached run goes on in another working folder
        options = dataclasses.replace(options, out=str(options.target))
    inputs, val_inputs = find_inputs(options, observer)
    inputs = _without_held_out(inputs, val_inputs, observer)
    warn_of_names(inputs, val_inputs, observer)
    kind = _decide_kind(options, inputs, observer)
    if not kind.all_for_validation or val_inputs or options.val_tokens is not None:
        warn_of_held_out(inputs, options, observer)
    tokenizer = resolve_tokenizer(options.tokenizer, options.trust_remote_code)
    if tokenizer.differs_from_file:
        observer.warn(
            f"AutoTokenizer gives other ids for {options.tokenizer} than its tokenizer.json does. lmshard follows "
            f"AutoTokenizer; to follow the file, pass --tokenizer {tokenizer.differs_from_file}"
        )
    if tokenizer.warning:
        observer.warn(tokenizer.warning)
    templates = kind.templates(options, tokenizer)
    bos_id, eos_id = _framing_ids(options, kind.framed_by(options, templates), tokenizer)
    recipe = TokenizeRecipe(
        kind=kind.name,
        tokenizer=tokenizer.fingerprint,
        dtype=token_dtype(tokenizer.vocab_size),
        text_field=options.text_field,
        format=options.format,
        encoding=options.encoding,
        separator=options.separator,
        special_tokens=options.special_tokens,
        shard_tokens=options.shard_tokens,
        val_tokens=None if isinstance(options.val_tokens, float) else options.val_tokens,
        val_share=options.val_tokens if isinstance(options.val_tokens, float) else None,
        val_from=options.val_from,
        skip_docs=options.skip_docs,
        max_docs=options.max_docs,
        max_tokens=options.max_tokens,
        shuffle=options.shuffle,
        seed=options.seed,
        val_inputs=len(val_inputs),
        bos_id=bos_id,
        eos_id=eos_id,
        where=options.where,
        keep=list(options.keep) or None,
        dedup=options.dedup,
        min_shard_tokens=options.min_shard_tokens,
    )
    recipe = kind.completed(recipe, options, tokenizer, templates)
    if recipe.where:
        _check_where(inputs, filtered_reading_of(recipe), observer)
    if kind.name == "choice":
        if recipe.context_field:
            require_context_field(recipe.context_field, inputs + val_inputs, reading_of(recipe))
        recipe = _with_answers_decided(recipe, inputs + val_inputs, reading_of(recipe), observer)
    if kind.name == "tokens":
        recipe = dataclasses.replace(recipe, masked=_have_masks(inputs, filtered_reading_of(recipe), recipe.ids_field))
        if not options.is_set("tokenizer") and "tokenizer" not in options.given:
            observer.warn(f"The ids are taken to be those of {options.tokenizer}. Name their own with --tokenizer.")
    plan = TokenizePlan(options, inputs, val_inputs, tokenizer, templates, recipe)
    if recipe.keep:
        _check_keep(plan.all_inputs, plan.reading, observer)
    return plan


def reading_of(recipe: TokenizeRecipe) -> Reading:
    """Of every record, whatever --where says."""
    kind = KINDS[recipe.kind]
    columns = kind.columns(recipe)
    return Reading(
        recipe.text_field,
        columns,
        recipe.format,
        recipe.encoding,
        recipe.separator,
        other_columns=kind.looks_at_other_columns,
    )


def filtered_reading_of(recipe: TokenizeRecipe) -> Reading:
    return replace(reading_of(recipe), where=recipe.where)


# Which files are read for training, and which for validation.


def find_inputs(
    options: TokenizeOptions, observer: Observer, ingested: Iterable[str] = ()
) -> tuple[list[Input], list[Input]]:
    """All that INPUT names, and all that --val-input does. An append's `ingested` files need not exist."""
    deleted = DeletedInputs(ingested)
    finder = _finder(options, options.split, deleted, observer)
    with_splits = [text for text in options.inputs if finder.has_splits(text)]
    hub_flags = [f"--{name}" for name in _HUB_OPTIONS if getattr(options, name)]
    if hub_flags and not with_splits:
        observer.warn(f"No input is a hub dataset, so {', '.join(hub_flags)} does nothing: every file named is read.")
    inputs = finder.find(options.inputs)
    if deleted.folders and not inputs:  # a disk that is not mounted must not pass for a day without data
        raise LmshardError(
            f"{deleted.folders[0]} is gone or has no data files, and no other input is left. Check the path."
        )
    val_inputs = []
    for text in options.val_input:
        if with_splits and _may_name_a_split(text):
            val_inputs += _finder(options, text, deleted, observer).find(with_splits)
        else:
            val_inputs += finder.find([text])
    if names := deleted.files + deleted.folders:
        observer.warn(
            f"Passed over {counted(len(names), 'input')} deleted since {options.out} was given the data, such as "
            f"{names[0]}."
        )
    return inputs, val_inputs


def warn_of_names(inputs: list[Input], val_inputs: list[Input], observer: Observer) -> None:
    """What the names and sizes of the files that will be read give away."""
    if empty := [item.name for item in inputs if item.size == 0 and not item.name.endswith("_$folder$")]:  # Hadoop's
        observer.warn(f"{len(empty):,} of the input files are empty, such as {empty[0]}.")
    # A folder passes over these, so they were named, perhaps by a shell's wildcard.
    if found := [item.name for item in [*inputs, *val_inputs] if leftover_kind(os.path.basename(item.name))]:
        observer.warn(
            f"Reading {counted(len(found), 'file')} named like an unfinished download or a temporary file, such as "
            f"{found[0]}. Name the folder to have such files left out."
        )


def warn_of_held_out(inputs: list[Input], options: TokenizeOptions, observer: Observer) -> None:
    """For inputs that are trained on. There is no warning with --split, since the user has chosen."""
    if not options.split and (found := held_out_by_name([item.name for item in inputs])):
        observer.warn(
            f"Training takes {counted(len(found), 'file')} named like test or validation data, such as {found[0]}. "
            "Pass such files as --val-input, or name only the training files."
        )


def _finder(options: TokenizeOptions, split: str | None, deleted: DeletedInputs, observer: Observer) -> Finder:
    return Finder(
        observer.warn,
        out=Path(options.out) if options.out and not is_url(options.out) else None,
        subset=options.subset,
        split=split,
        revision=options.revision,
        download=options.download,
        any_extension=options.format is not None,
        deleted=deleted,
    )


def _may_name_a_split(text: str) -> bool:
    return text.replace("-", "").replace("_", "").isalnum() and not os.path.isfile(text)


def _identity(item: Input) -> str:
    return item.identity or item.name


def _without_held_out(inputs: list[Input], val_inputs: list[Input], observer: Observer) -> list[Input]:
    """The very files that --val-input names. Copies of them show only in the run, by their digests."""
    held_out = {_identity(item) for item in val_inputs}
    in_both = [item.name for item in inputs if _identity(item) in held_out]
    if not in_both:
        return inputs
    if len(in_both) == len(inputs):
        raise LmshardError("--val-input names all of the input, which leaves nothing to train on. Name other files.")
    observer.warn(
        f"{len(in_both):,} input files, such as {in_both[0]}, are in --val-input too, and go to validation only."
    )
    return [item for item in inputs if _identity(item) not in held_out]


# Try --where and --keep on the start of the input, before anything is written.


def _check_where(inputs: list[Input], reading: Reading, observer: Observer) -> None:
    """A run learns of a misspelled field only at the end of a file, which may be hours away."""
    item = next((item for item in inputs if item.size != 0), None)
    if item is None:
        return
    records = Records(item, reading, peek=True)
    assert records.filter
    try:
        for batch in records:
            lacking = records.filter.lacking
            if lacking and not lacking.fields:
                return
            if _is_far_enough(records, batch):
                if lacking:
                    cause = lacking.cause(f"none of the first {batch.last_row:,} records")
                    observer.warn(f"{item.name}: {cause}. {lacking.remedy()}.")
                return
        if lacking := records.filter.lacking:
            raise LacksFields(lacking)
    except LacksFields as error:
        raise LmshardError(f"{item.name}: {error}.") from None
    except BrokenFile:  # the run reports it, with its line
        return


def _check_keep(inputs: list[Input], reading: Reading, observer: Observer) -> None:
    """Try --keep on the start of some inputs, since a run would meet a misspelled name or another type hours later."""
    inputs = [item for item in inputs if item.size != 0]
    tried = inputs
    if len(inputs) > _FILES_TO_TRY:
        tried = [*inputs[:: math.ceil(len(inputs) / _FILES_TO_TRY)], inputs[-1]]
    types: Types = {}
    present: set[str] = set()
    is_all_read = len(tried) == len(inputs)
    for item in tried:
        try:
            with closing(iter(Records(item, reading, replay=True))) as batches:
                for batch in itertools.islice(batches, 1):
                    _, types = packed_fields(batch, batch.rows, reading.keep, types)
                    columns = zip(reading.keep, batch.kept.columns) if batch.kept else ()
                    present.update(name for name, values in columns if any(value is not MISSING for value in values))
                is_all_read = is_all_read and not any(batch.values for batch in itertools.islice(batches, 1))
        except TypeConflict as error:
            raise LmshardError(f"{item.name}: {error}. {MEND_FIELD}.") from None
        except BrokenFile:  # the run reports it, with its line
            return
    if types and (absent := [name for name in reading.keep if name not in present]):
        cause = f"the field {absent[0]!r} that --keep names"
        if is_all_read and not reading.where:
            raise LmshardError(f"No record has {cause}. Correct it; a dot reaches a nested field, as in meta.lang.")
        observer.warn(f"None of the first records of {counted(len(tried), 'file')} has {cause}. Check its spelling.")


def _first_kept_records(inputs: list[Input], reading: Reading) -> list[Any]:
    """Empty if none near the start of these inputs passes."""
    for item in inputs:
        records = Records(item, reading, replay=True)
        with suppress(BrokenFile):  # the run reports it
            for batch in records:
                if batch.values:
                    return batch.values[:_RECORDS_TO_GUESS_BY]
                if _is_far_enough(records, batch):
                    return []
    return []


def _is_far_enough(records: Records, batch: RecordBatch) -> bool:
    return records.bytes_read > _MOST_BYTES or batch.last_row > _MOST_ROWS


# Decide the BOS and EOS of a run's documents.


def _framing_ids(
    options: TokenizeOptions, allowed: tuple[str, ...], tokenizer: Description
) -> tuple[int | None, int | None]:
    """The ids to put before and after each document."""
    bos_id = None if options.bos_token is None else tokenizer.token_id(options.bos_token, "--bos-token")
    eos_id = None if options.eos_token is None else tokenizer.token_id(options.eos_token, "--eos-token")
    wants_bos = options.bos
    if wants_bos is None:
        wants_bos = bos_id is not None or bool(tokenizer.prefix)

    if "bos" not in allowed or not wants_bos:
        bos_id = None
    elif bos_id is None:
        bos_id = _own_id("bos", options, tokenizer)
    if "eos" not in allowed or options.eos is False:
        eos_id = None
    elif eos_id is None:
        eos_id = _own_id("eos", options, tokenizer)
    return bos_id, eos_id


def _own_id(role: str, options: TokenizeOptions, tokenizer: Description) -> int:
    """The tokenizer's own BOS or EOS. What it puts before a text counts for more than what it calls its BOS."""
    if role == "bos" and tokenizer.prefix:
        found = tokenizer.prefix[0] if len(tokenizer.prefix) == 1 else None
    else:
        found = tokenizer.role_id(f"{role}_token")
    if found is None:
        raise LmshardError(
            f"Cannot tell which token is the {role.upper()} of {options.tokenizer}. Pass --{role}-token, "
            f"or --no-{role}."
        )
    return found


# Decide what kind of record a run's inputs hold: by its flags, or else by their first records.


def _decide_kind(options: TokenizeOptions, inputs: list[Input], observer: Observer) -> RecordKind:
    named = options.implied_kind(options.kind, {kind.name: kind.own_options for kind in KINDS.values()})
    return KINDS[named or _guessed_kind(options, inputs, observer)]


def _have_masks(inputs: list[Input], reading: Reading, ids_field: str | None) -> bool:
    """Whether the first records of token ids say which are trained."""
    not_empty = [item for item in inputs if item.size != 0]
    records = _first_kept_records(not_empty[:_FILES_TO_GUESS_BY], reading)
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
            source = Records(item, reading, peek=True)
            if records := source.first_records():
                is_schema = source.format in ("parquet", "arrow")
                break
        except Unreachable as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except BrokenFile:  # plain text, or a fault that the run will report with its line
            break
    if options.where and records and (not is_schema or fits_several_kinds(records[0], choice_fields)):
        kept_reading = replace(reading, where=options.where, other_columns=True)
        records = _first_kept_records(inputs[:_FILES_TO_GUESS_BY], kept_reading) or records
    kind = guess_kind(records, choice_fields)
    if kind == "text" and records:
        _warn_of_other_reading(records[0], choice_fields, observer)
        if source.format == "jsonl" or len(records) > 1:  # the run itself notes a file that is one object
            _warn_of_nested_texts(records, observer)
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


def _warn_of_nested_texts(records: list[dict[str, Any]], observer: Observer) -> None:
    """As the replies in a tree of messages are: a list of records like their parent, with prose that it lacks."""
    for record in records:
        name = "text" if "text" in record else "content"
        for key, items in record.items() if isinstance(own := record.get(name), str) else ():
            texts = [item.get(name) for item in items if isinstance(item, dict)] if isinstance(items, list) else []
            if any(isinstance(text, str) and len(text) >= _PROSE_CHARACTERS and text not in str(own) for text in texts):
                return observer.warn(
                    f"The records have a {name}, and more under {key!r:.60}, which is not read. If that belongs to the "
                    "corpus, join it to the text or save it as records of its own. Pass --kind text if this is meant."
                )


# Read the questions once at planning time, so that every worker and every resume reads their answers alike.


def _with_answers_decided(
    recipe: TokenizeRecipe, inputs: list[Input], reading: Reading, observer: Observer
) -> TokenizeRecipe:
    if recipe.answer_as:
        return recipe
    inferred = _infer_answers(recipe, inputs, reading).result()
    for warning in inferred.warnings:
        observer.warn(warning)
    return dataclasses.replace(recipe, answer_as=inferred.answer_as)


def require_same_answers(recipe: TokenizeRecipe, inputs: list[Input], reading: Reading) -> None:
    """An append reads answers as the dataset did, which would go wrong in silence if the new files count otherwise."""
    if conflict := _infer_answers(recipe, inputs, reading).conflict(recipe.answer_as):
        insist = f", or pass --answer-as {recipe.answer_as} if that reading is right" if recipe.answer_as else ""
        raise LmshardError(
            f"The new files do not write their answers as the dataset's did. {conflict}. Rewrite the answers, or "
            f"tokenize these files into another -o{insist}."
        )


def _infer_answers(recipe: TokenizeRecipe, inputs: list[Input], reading: Reading) -> AnswerInference:
    inference = AnswerInference(ChoiceFields.named_by(recipe))
    is_limited = recipe.max_docs is not None or recipe.max_tokens is not None  # the input may then have no end
    kept_records = _records(inputs, replace(reading, where=recipe.where))  # the others' answers are never read
    for count, (item, row, record) in enumerate(kept_records, 1):
        inference.add(record, item.name, row)
        if count % _ENOUGH_RECORDS == 0 and (is_limited or not inference.result().warnings):
            break
    return inference


def require_context_field(field: str, inputs: list[Input], reading: Reading) -> None:
    """A misspelled name would drop every passage."""
    count = 0
    for count, (_, _, record) in enumerate(_records(inputs, reading), 1):
        if lookup(record, field) is not MISSING:
            return
        if count == _ENOUGH_RECORDS:
            break
    if count:
        raise LmshardError(f"None of the first {count:,} records has the field {field!r}. Check --context-field.")


def _records(inputs: list[Input], reading: Reading) -> Iterator[tuple[Input, int, dict[str, Any]]]:
    for item in inputs:
        try:
            for batch in Records(item, reading, replay=True):
                for row, record in zip(batch.rows, batch.values):
                    yield item, row, record
        except Unreachable as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except BrokenFile:  # the run reports it, with its line
            continue
