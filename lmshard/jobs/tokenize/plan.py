"""From tokenize's options to a plan: the inputs found, the tokenizer resolved and every default decided."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from lmshard.encode.description import Description
from lmshard.encode.kinds import KINDS, RecordKind, Templates
from lmshard.encode.tokenizer import resolve_tokenizer
from lmshard.format import layout
from lmshard.format.layout import token_dtype
from lmshard.format.recipe import TokenizeRecipe
from lmshard.jobs.request import Request
from lmshard.jobs.tokenize.choose_inputs import choose_inputs, warn_of_held_out
from lmshard.jobs.tokenize.encode_unit import Limits
from lmshard.jobs.tokenize.first_look import check_where
from lmshard.jobs.tokenize.framing import framing_ids
from lmshard.jobs.tokenize.record_kind import decide_kind, have_masks
from lmshard.jobs.tokenize.survey_questions import require_context_field, with_answers_decided
from lmshard.observer import Observer
from lmshard.options.commands import TokenizeOptions
from lmshard.sources.batches import Reading
from lmshard.sources.identity import entry_of
from lmshard.sources.inputs import Input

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
        return filtered_reading_of(self.recipe)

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


def make_plan(options: TokenizeOptions, observer: Observer) -> TokenizePlan:
    if options.out:  # a detached run goes on in another working folder
        options = dataclasses.replace(options, out=str(options.target))
    inputs, val_inputs = choose_inputs(options, observer)
    kind = decide_kind(options, inputs, observer)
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
    bos_id, eos_id = framing_ids(options, kind.framed_by(options, templates), tokenizer)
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
        check_where(inputs, filtered_reading_of(recipe), observer)
    if kind.name == "choice":
        if recipe.context_field:
            require_context_field(recipe.context_field, inputs + val_inputs, reading_of(recipe))
        recipe = with_answers_decided(recipe, inputs + val_inputs, reading_of(recipe), observer)
    if kind.name == "tokens":
        recipe = dataclasses.replace(recipe, masked=have_masks(inputs, filtered_reading_of(recipe), recipe.ids_field))
        if not options.is_set("tokenizer") and "tokenizer" not in options.given:
            observer.warn(f"The ids are taken to be those of {options.tokenizer}. Name their own with --tokenizer.")
    return TokenizePlan(options, inputs, val_inputs, tokenizer, templates, recipe)
