"""From tokenize's options to a plan: the inputs found, the tokenizer resolved and every default decided."""

import dataclasses
import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from lmshard.encode.description import Description
from lmshard.encode.ids import IDS, has_mask
from lmshard.encode.kinds import KINDS, RecordKind, Templates
from lmshard.encode.record import (
    ChoiceFields,
    chat_fields_of,
    choice_fields_of,
    fits_several_kinds,
    guess_kind,
    telling_columns,
)
from lmshard.encode.tokenizer import resolve_tokenizer
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.layout import InputKind, KindName, token_dtype
from lmshard.format.recipe import TokenizeRecipe
from lmshard.jobs.request import Request
from lmshard.jobs.tokenize.choose_inputs import choose_inputs, warn_of_held_out
from lmshard.jobs.tokenize.encode_unit import Limits
from lmshard.jobs.tokenize.first_look import check_where, first_kept_records
from lmshard.jobs.tokenize.survey_questions import require_context_field, with_answers_decided
from lmshard.observer import Observer
from lmshard.options.commands import TokenizeOptions
from lmshard.options.declare import flag_of
from lmshard.sources.batches import BrokenFile, Reading, Unreachable
from lmshard.sources.identity import entry_of
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.records import Records

CORPUS = "corpus"  # the name under which a run keeps the result of encoding
_FILES_TO_GUESS_BY = 8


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
    base: Base | None = None  # with one, `inputs` are the new ones alone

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
        return replace(reading_of(self.recipe), where=self.recipe.where)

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

    def validation_target(self, tokens: int) -> int | None:
        """How many of so many input tokens should go to shard 0. None if every document should."""
        if self.val_inputs or self.base:
            return 0
        if self.options.val_tokens is not None:
            return self.options.val_tokens
        if self.kind.all_for_validation:
            return None
        return max(1, min(tokens // 100, self.options.shard_tokens))


def reading_of(recipe: TokenizeRecipe) -> Reading:
    """Of every record. The plan adds --where, which concerns only the run's own inputs."""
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


def make_plan(options: TokenizeOptions, observer: Observer) -> TokenizePlan:
    if options.out:  # a detached run goes on in another working folder
        options = dataclasses.replace(options, out=str(options.target))
    inputs, val_inputs = choose_inputs(options, observer)
    kind = KINDS[_named_kind(options) or _guessed_kind(options, inputs, observer)]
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
    bos_id, eos_id = _framing(options, kind.framed_by(options, templates), tokenizer)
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
        val_tokens=options.val_tokens,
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
        dedup=options.dedup,
        min_shard_tokens=options.min_shard_tokens,
    )
    recipe = kind.completed(recipe, options, tokenizer, templates)
    if recipe.where:
        check_where(inputs, replace(reading_of(recipe), where=recipe.where), observer)
    if kind.name == "choice":
        if recipe.context_field:
            require_context_field(recipe.context_field, inputs + val_inputs, reading_of(recipe))
        recipe = with_answers_decided(recipe, inputs + val_inputs, reading_of(recipe), observer)
    if kind.name == "tokens":
        recipe = dataclasses.replace(recipe, masked=_have_masks(inputs, recipe))
        if not options.is_set("tokenizer") and "tokenizer" not in options.given:
            observer.warn(f"The ids are taken to be those of {options.tokenizer}. Name their own with --tokenizer.")
    return TokenizePlan(options, inputs, val_inputs, tokenizer, templates, recipe)


def _have_masks(inputs: list[Input], recipe: TokenizeRecipe) -> bool:
    """Whether the first records of token ids say which are trained."""
    not_empty = [item for item in inputs if item.size != 0]
    records = first_kept_records(not_empty[:_FILES_TO_GUESS_BY], replace(reading_of(recipe), where=recipe.where))
    return any(has_mask(record, recipe.ids_field or IDS) for record in records)


def _named_kind(options: TokenizeOptions) -> InputKind | None:
    """What --kind says, or what a flag implies that only one kind takes."""
    named = options.kind
    for kind in KINDS.values():
        for name in filter(options.is_set, kind.own_options):
            named = named or kind.name
            if named != kind.name:
                raise LmshardError(f"{flag_of(name)} is for {kind.name} records, and these are {named}. Leave it out.")
    return named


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


def _framing(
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
