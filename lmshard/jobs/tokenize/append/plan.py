"""The plan of an append: the dataset's own recipe and tokenizer, and the inputs that it does not hold yet."""

import dataclasses
import json
from collections.abc import Iterator

from lmshard.display.phrases import counted
from lmshard.encode.description import Description
from lmshard.encode.engine import REFERENCE
from lmshard.encode.kinds import KINDS, Templates
from lmshard.encode.tokenizer import resolve_tokenizer
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.added_tokens import DIFFERENT_RULES, matching_rules
from lmshard.format.manifest import Manifest, val_input_places
from lmshard.format.recipe import TokenizeRecipe, means_the_same
from lmshard.jobs.appending import Conflict, refuse_conflicts, stored_recipe
from lmshard.jobs.tokenize.append.changed import REBUILD
from lmshard.jobs.tokenize.append.held import HeldInputs
from lmshard.jobs.tokenize.append.named_fields import field_conflicts, named_defaults
from lmshard.jobs.tokenize.append.same_records import RecordCheck
from lmshard.jobs.tokenize.choose_inputs import find_inputs, warn_of_doubts, warn_of_held_out
from lmshard.jobs.tokenize.encode_unit import Limits
from lmshard.jobs.tokenize.plan import Base, TokenizePlan, reading_of
from lmshard.jobs.tokenize.survey_questions import require_context_field, require_same_answers
from lmshard.observer import Observer
from lmshard.options.commands import TokenizeOptions
from lmshard.options.declare import flag_of
from lmshard.read.dataset import Dataset
from lmshard.sources.inputs import Input
from lmshard.sources.names import is_url

# The options that a recipe stores under their own names, as they were given.
_STORED_AS_GIVEN = [
    field.name
    for field in dataclasses.fields(TokenizeRecipe)
    if field.name in TokenizeOptions.declared() and field.name not in ("tokenizer", "chat_template")
]


def plan_append(options: TokenizeOptions, dataset: Dataset, observer: Observer) -> TokenizePlan:
    manifest = dataset.require_manifest("appending")
    recipe = stored_recipe(TokenizeRecipe, dataset)
    tokenizer = _stored_tokenizer(dataset, manifest)
    refuse_conflicts(dataset.location, list(_conflicts(options, manifest, recipe, tokenizer)))
    options = dataclasses.replace(options, out=str(options.target))  # a detached run goes on in another working folder
    if manifest["engine"]["name"] == REFERENCE and "engine" not in options.given:  # the fast one may have been wrong
        options = dataclasses.replace(options, engine="reference")
    inputs = _new_inputs(options, dataset, recipe, observer)
    refuse_conflicts(dataset.location, field_conflicts(options, dataset, recipe, inputs))
    if inputs and recipe.kind == "choice":
        _require_fitting_questions(options, recipe, inputs)
    warn_of_doubts(inputs, [], observer)
    warn_of_held_out(inputs, options, observer)
    base = Base(manifest["checksum"], len(manifest.get("earlier", [])), _limits(manifest, recipe))
    return TokenizePlan(options, inputs, [], tokenizer, tokenizer.chat_templates, recipe, base)


def _stored_tokenizer(dataset: Dataset, manifest: Manifest) -> Description:
    """As much of a description as an append needs. It takes no loading, and the original need not exist."""
    text = dataset.read_file(layout.TOKENIZER).decode()
    templates: Templates = {}
    if layout.CHAT_TEMPLATES in manifest["files"]:
        templates = json.loads(dataset.read_file(layout.CHAT_TEMPLATES))
    source, entry = json.loads(text), manifest["tokenizer"]
    return Description(
        text=text,
        fingerprint=entry["fingerprint"],
        matching_rules=matching_rules(source),
        vocab_size=entry["vocab_size"],
        special_tokens=entry["special_tokens"],
        known_ids={token["content"]: token["id"] for token in source["added_tokens"]},
        prefix=[],
        chat_templates=templates,
    )


def _conflicts(
    options: TokenizeOptions, manifest: Manifest, recipe: TokenizeRecipe, tokenizer: Description
) -> Iterator[Conflict]:
    if "tokenizer" in options.given:
        given = resolve_tokenizer(options.tokenizer, options.trust_remote_code)
        stored_name = manifest["tokenizer"]["name"]
        if given.fingerprint != tokenizer.fingerprint:
            yield Conflict("--tokenizer", stored_name, f"{options.tokenizer}, which gives other ids")
        elif given.matching_rules != tokenizer.matching_rules:
            yield Conflict("--tokenizer", stored_name, f"{options.tokenizer}, in which {DIFFERENT_RULES}")
    if options.chat_template and KINDS["chat"].templates(options, tokenizer) != tokenizer.chat_templates:
        stored = f"what {layout.CHAT_TEMPLATES} holds" if tokenizer.chat_templates else "not set"
        yield Conflict("--chat-template", stored, options.chat_template)
    for name in _STORED_AS_GIVEN:
        stored_value, value = getattr(recipe, name), getattr(options, name)
        if name not in options.given or means_the_same(name, stored_value, value):
            continue
        if name in named_defaults(options, recipe):  # judged by the new files
            continue
        is_unset = value in ("", TokenizeOptions.declared()[name].default)
        if stored_value is None and is_unset:  # a recipe has no value for the options of other kinds
            continue
        if name in ("shuffle", "dedup"):
            yield Conflict.of_switch(name, value)
        else:
            yield Conflict.of(flag_of(name), stored_value, value)
    yield from _framing_conflicts("bos", options.bos, options.bos_token, recipe, tokenizer)
    yield from _framing_conflicts("eos", options.eos, options.eos_token, recipe, tokenizer)


def _framing_conflicts(
    role: str, wanted: bool | None, token: str | None, recipe: TokenizeRecipe, tokenizer: Description
) -> Iterator[Conflict]:
    stored_id = recipe.bos_id if role == "bos" else recipe.eos_id
    if wanted is not None and wanted != (stored_id is not None):
        yield Conflict.of_switch(role, wanted)
    if token is None:
        return
    flag = f"--{role}-token"
    if tokenizer.chat_templates:  # which write the token themselves
        stored_token = (recipe.template_variables or {}).get(f"{role}_token")
        if token != stored_token:
            yield Conflict.of(flag, stored_token, token)
    elif tokenizer.token_id(token, flag) != stored_id:
        yield Conflict(flag, "not set" if stored_id is None else f"the id {stored_id}", repr(token))


def _new_inputs(options: TokenizeOptions, dataset: Dataset, recipe: TokenizeRecipe, observer: Observer) -> list[Input]:
    manifest = dataset.require_manifest("appending")
    entries = manifest["inputs"]
    local_files = [entry["name"] for entry in entries if entry["size"] is not None and not is_url(entry["name"])]
    inputs, val_inputs = find_inputs(options, observer, local_files)
    held = HeldInputs(str(options.target), entries, RecordCheck(dataset, recipe).compare, observer.warn)
    places = held.places([*inputs, *val_inputs])
    val_places = val_input_places(manifest)
    for item, place in zip(val_inputs, places[len(inputs) :]):
        if place not in val_places and item.size != 0:
            raise LmshardError(
                f"{item.name} is not in the validation split of {options.target}, which an append never changes. "
                f"Leave it out of --val-input, or {REBUILD}."
            )
    new = [item for item, place in zip(inputs, places) if place is None]
    if empty := [item.name for item in new if item.size == 0]:
        observer.warn(f"Leaving out {counted(len(empty), 'empty file')} for now, such as {empty[0]}.")
    new = [item for item in new if item.size != 0]
    if not new and (recipe.max_docs is not None or recipe.max_tokens is not None):
        observer.warn(
            f"{options.target} was made with --max-docs or --max-tokens. An append does not go back for what a limit "
            "left out."
        )
    return new


def _require_fitting_questions(options: TokenizeOptions, recipe: TokenizeRecipe, inputs: list[Input]) -> None:
    if recipe.val_tokens is None and not recipe.val_inputs:
        raise LmshardError(
            f"The questions of {options.target} are all for validation, which an append never changes. Tokenize the "
            f"new files into a dataset of their own, or {REBUILD}."
        )
    if recipe.context_field:
        require_context_field(recipe.context_field, inputs, reading_of(recipe))
    if "answer_as" not in options.given:
        require_same_answers(recipe, inputs, reading_of(recipe))


def _limits(manifest: Manifest, recipe: TokenizeRecipe) -> Limits:
    """One more than the dataset has room for. --skip-docs is spent, and --val-input was never limited."""
    shards = [shard for shard in manifest["shards"] if shard["number"] or not recipe.val_inputs]
    documents = tokens = None
    if recipe.max_docs is not None:
        documents = recipe.max_docs - sum(shard["documents"] for shard in shards) + 1
    if recipe.max_tokens is not None:
        tokens = recipe.max_tokens - sum(shard["tokens"] for shard in shards) + 1
    return Limits(0, documents, tokens)
