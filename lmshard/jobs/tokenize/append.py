"""An append: it takes the dataset's own recipe and tokenizer, and adds the inputs that the dataset does not have yet.

Planning passes over each input that the manifest lists with the same name, size and version, and reads nothing for
that. The run compares the others with the manifest's digests, before it encodes any.
"""

import dataclasses
import filecmp
import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from os.path import basename
from typing import NamedTuple

from lmshard.display import Observer
from lmshard.encode.documents import Encoded, Encoder
from lmshard.encode.kinds import KINDS, Templates, new_encoder, settings_of
from lmshard.errors import LmshardError, counted
from lmshard.format import layout
from lmshard.format.layout import InputKind
from lmshard.format.manifest import (
    DIFFERENT_RULES,
    InputEntry,
    Manifest,
    matching_rules,
    val_input_numbers,
)
from lmshard.format.recipe import TokenizeRecipe, means_the_same
from lmshard.inputs.batches import BrokenFile, RecordBatch, Unreachable
from lmshard.inputs.discover import is_in_repository
from lmshard.inputs.input import Input, entry_of, is_same, is_url
from lmshard.inputs.records import Records
from lmshard.inputs.stream import local_version
from lmshard.jobs.resume import Conflict, refuse_conflicts, stored_recipe
from lmshard.jobs.tokenize.encode import Limits
from lmshard.jobs.tokenize.identify import match_inputs, stored_digests
from lmshard.jobs.tokenize.plan import (
    Base,
    TokenizePlan,
    filtered_reading_of,
    find_inputs,
    reading_of,
    require_context_field,
    require_same_answers,
    warn_of_held_out,
    warn_of_names,
)
from lmshard.options.commands import TokenizeOptions
from lmshard.options.declare import flag_of
from lmshard.read.dataset import Dataset
from lmshard.runner.stages import Stages
from lmshard.tokenizer.description import Description, unknown_id
from lmshard.tokenizer.engine import REFERENCE, AuditedEngine
from lmshard.tokenizer.load import resolve_tokenizer

# Never --overwrite: the command may name only the new files, and the old ones may be gone.
_REBUILD = "tokenize all the dataset's inputs, old and new, into another -o"
_HUB_REVISION = re.compile(r"@(refs/(convert|pr)/)?[^/#]+")
_FILE_COUNT = re.compile(r"-of-\d+")  # in a hub file's name, which changes when its split grows
# The fields that each kind looks for when no option names one.
_DEFAULTS: dict[InputKind, dict[str, tuple[str, ...]]] = {
    "text": {"text_field": ("text", "content")},
    "chat": {
        "messages_field": ("messages", "conversations"),
        "prompt_field": ("prompt", "instruction"),
        "completion_field": ("completion", "output", "response"),
        "context_field": ("context",),
    },
    "choice": {"context_field": ("context",)},
    "tokens": {"ids_field": ("input_ids",)},
}
_ROWS_COMPARED = range(1, 9)  # of each new file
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
    inputs, val_inputs = _unlisted_inputs(options, manifest, recipe, observer)
    refuse_conflicts(dataset.location, _field_conflicts(options, dataset, recipe, inputs))
    if inputs and recipe.kind == "choice":
        _require_fitting_questions(options, recipe, inputs)
    warn_of_names(inputs, [], observer)
    warn_of_held_out(inputs, options, observer)
    base = Base(manifest["checksum"], len(manifest.get("earlier", [])), _limits(manifest, recipe))
    return TokenizePlan(options, inputs, val_inputs, tokenizer, tokenizer.chat_templates, recipe, base)


def recognize_inputs(plan: TokenizePlan, old: Manifest, stages: Stages) -> dict[int, int]:
    """The plan's inputs whose records the dataset has, each with its original's number in the manifest.

    Refuses an input that has changed or grown since it was ingested, and a --val-input that is not the dataset's own.
    """
    entries, inputs, out = old["inputs"], plan.all_inputs, plan.options.target
    files = {number: item for number, item in enumerate(inputs) if not item.pipe}
    known = stored_digests(entries)
    matches = match_inputs(files, known, plan.reading, stages)
    duplicates = {number: match.same for number, match in matches.items() if match.same is not None}

    by_name = _InputsByName(entries)
    changes = []
    for number, item in files.items():
        if number in duplicates:
            continue
        prefix = matches[number].prefix if number in matches else None
        if prefix is not None and (by_name.same_name(item) or not plan.recipe.dedup):  # --dedup drops the old records
            changes.append(_Change(item, entries[prefix], f"it has more records after row {known[prefix].rows:,}"))
        elif earlier := by_name.same_name(item):
            changes.append(_Change(item, earlier[0], "it has other records"))
    if changes:
        raise LmshardError(_refusal(changes, str(out)))
    for number in range(len(plan.inputs), len(inputs)):
        if duplicates.get(number) not in val_input_numbers(old):
            raise LmshardError(_not_in_validation(inputs[number], str(out)))

    if duplicates:
        number, original = next(iter(duplicates.items()))
        stages.observer.warn(
            f"Leaving out {counted(len(duplicates), 'file')} that {out} has already: {inputs[number].name} has the "
            f"same records as {entries[original]['name']} had."
        )
    if alike := [number for number, match in matches.items() if match.same is None and match.prefix is None]:
        stages.observer.warn(
            f"Adding {counted(len(alike), 'file')} that began like one of {out} and then differed: "
            f"{inputs[alike[0]].name} has the first record of {entries[matches[alike[0]].same_first]['name']}. Any "
            "records that they share are now there twice."
        )
    return duplicates


class _Change(NamedTuple):
    item: Input
    entry: InputEntry
    what: str


class _InputsByName:
    """The manifest's inputs. A hub file's name is the same at every commit, and a pipe has none."""

    def __init__(self, entries: list[InputEntry]) -> None:
        self._entries = entries
        self._numbers: dict[str, list[int]] = defaultdict(list)
        for number, entry in enumerate(entries):
            if entry["size"] is not None or is_url(entry["name"]):
                self._numbers[_lasting_name(entry["name"])].append(number)

    def unchanged(self, item: Input) -> list[int]:
        """The numbers of those with its name, size and version or, on the hub, its name and hash."""
        now = entry_of(item)
        entries = {number: self._entries[number] for number in self._numbers_of(item)}
        return [
            number
            for number, entry in entries.items()
            if is_same(entry, now) or (item.blob and entry.get("blob") == item.blob)
        ]

    def same_name(self, item: Input) -> list[InputEntry]:
        """Except those that had no records: such a file is new once it is filled."""
        entries = (self._entries[number] for number in self._numbers_of(item))
        return [entry for entry in entries if (entry["digest"]["rows"] if "digest" in entry else entry["size"]) != 0]

    def _numbers_of(self, item: Input) -> list[int]:
        numbers = [] if item.pipe else self._numbers.get(_lasting_name(item.name), [])
        # The first release stored no query, so its entries stand for any.
        return [number for number in numbers if self._entries[number].get("query", item.query) == item.query]


def _lasting_name(name: str) -> str:
    if not is_in_repository(name):
        return name
    return _FILE_COUNT.sub("", _HUB_REVISION.sub("", name, count=1))


def _has_no_digest(entry: InputEntry) -> bool:
    return "digest" not in entry and "same_as" not in entry


def _unlisted_inputs(
    options: TokenizeOptions, manifest: Manifest, recipe: TokenizeRecipe, observer: Observer
) -> tuple[list[Input], list[Input]]:
    """Those of INPUT, and of --val-input, that the manifest does not list as they are now."""
    entries, out = manifest["inputs"], str(options.target)
    local_files = [entry["name"] for entry in entries if entry["size"] is not None and not is_url(entry["name"])]
    inputs, val_inputs = find_inputs(options, observer, local_files)
    by_name = _InputsByName(entries)
    val_numbers = val_input_numbers(manifest)
    for item in val_inputs:
        originals = [entries[number].get("same_as", number) for number in by_name.unchanged(item)]
        if item.pipe or (originals and item.size != 0 and not any(number in val_numbers for number in originals)):
            raise LmshardError(_not_in_validation(item, out))
    inputs = [item for item in inputs if not by_name.unchanged(item)]
    val_inputs = [item for item in val_inputs if not by_name.unchanged(item) and item.size != 0]

    changes = []
    for item in [*inputs, *val_inputs]:
        earlier = by_name.same_name(item)
        if earlier and item.size == 0:
            changes.append(_Change(item, earlier[0], "it is empty"))
        elif earlier and all(map(_has_no_digest, earlier)):
            changes.append(_Change(item, earlier[0], f"{_difference(item, earlier[0])}, and no digest to compare with"))
    if changes:
        raise LmshardError(_refusal(changes, out))

    if empty := [item.name for item in inputs if item.size == 0]:
        observer.warn(f"Leaving out {counted(len(empty), 'empty file')} for now, such as {empty[0]}.")
    inputs = [item for item in inputs if item.size != 0]
    inputs = _without_moved(inputs, entries, out, observer)
    if pipes := [item.name for item in inputs if item.pipe]:
        observer.warn(f"{pipes[0]} is a pipe, so it is added whether or not {out} has its records.")
    if not inputs and (recipe.max_docs is not None or recipe.max_tokens is not None):
        observer.warn(
            f"{out} was made with --max-docs or --max-tokens. An append does not go back for what a limit left out."
        )
    return inputs, val_inputs


def _without_moved(inputs: list[Input], entries: list[InputEntry], out: str, observer: Observer) -> list[Input]:
    """Without the inputs that are ingested files of which the dataset has no digest, moved or copied."""
    by_size: dict[int | None, list[InputEntry]] = defaultdict(list)
    for entry in filter(_has_no_digest, entries):
        by_size[entry["size"]].append(entry)
    new: list[Input] = []
    moved: list[Input] = []
    for item in inputs:
        # The likeliest first, so that another file of the same size and time does not stop the append.
        alike = sorted(by_size[item.size], key=lambda entry: basename(entry["name"]) != basename(item.name))
        (moved if item.size and any(_is_copy(item, entry, out) for entry in alike) else new).append(item)
    if moved:
        observer.warn(
            f"Leaving out {counted(len(moved), 'file')} that {out} has under another path, such as {moved[0].name}."
        )
    return new


def _is_copy(item: Input, entry: InputEntry, out: str) -> bool:
    """Of an entry of the same size: by its bytes if its file is still in place, and else by file name and version."""
    with suppress(OSError):  # also for a URL
        if local_version(os.stat(entry["name"])) == entry["version"]:
            return filecmp.cmp(entry["name"], item.name, shallow=False)
    same_name = basename(entry["name"]) == basename(item.name)
    if same_name != (entry["version"] == item.version != ""):
        raise LmshardError(
            f"{item.name} has the size of {entry['name']}, and its file name or its time, and {out} has no digest to "
            "compare with. If it is that file, name only the new ones. If it is new, give it another name and time."
        )
    return same_name


def _difference(item: Input, entry: InputEntry) -> str:
    if entry["size"] != item.size and entry["size"] and item.size:
        return f"it has {item.size:,} bytes in place of {entry['size']:,}"
    return "it has another time or version"


def _refusal(changes: list[_Change], out: str) -> str:
    item, entry, what = changes[0]
    old_name = "" if entry["name"] == item.name else f" as {entry['name']}"
    count = f"In all, {len(changes):,} files have changed. " if len(changes) > 1 else ""
    return (
        f"{item.name} has changed since {out} took it{old_name}: {what}. {count}Name only the new files, and give any "
        f"new records as an input of their own. To take a change in, {_REBUILD}."
    )


def _not_in_validation(item: Input, out: str) -> str:
    return (
        f"{item.name} is not in the validation split of {out}, which an append never changes. Leave it out of "
        f"--val-input, or {_REBUILD}."
    )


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
        unknown_id=unknown_id(source),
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
        if name == "val_tokens":
            stored_value = recipe.val_share or stored_value
        if name == "keep":
            value = list(value) or None
        if name not in options.given or means_the_same(name, stored_value, value):
            continue
        if name in _named_defaults(options, recipe):  # checked against the new files
            continue
        is_unset = value in ("", None, TokenizeOptions.declared()[name].default)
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


def _named_defaults(options: TokenizeOptions, recipe: TokenizeRecipe) -> list[str]:
    """The options that name a default field, where the recipe names none."""
    defaults = _DEFAULTS[recipe.kind]
    return [name for name in defaults if getattr(recipe, name) is None and getattr(options, name) in defaults[name]]


def _field_conflicts(
    options: TokenizeOptions, dataset: Dataset, recipe: TokenizeRecipe, inputs: list[Input]
) -> list[Conflict]:
    """A flag such as --text-field text, which OUT was made without, is accepted if it changes nothing."""
    named = {name: getattr(options, name) for name in _named_defaults(options, recipe)}
    if not named:
        return []
    as_stored = Reencoder(dataset, recipe)
    as_named = Reencoder(dataset, dataclasses.replace(recipe, **named))
    for item in inputs:
        if _first_tokens(item, as_stored) != _first_tokens(item, as_named):
            effect = f"which reads {item.name} otherwise"
            return [Conflict(flag_of(name), "not set", f"{field!r}, {effect}") for name, field in named.items()]
    return []


def _first_tokens(item: Input, reencoder: "Reencoder") -> list[list[int]] | None:
    try:
        return [_tokens(encoded) for encoded in reencoder.encode_rows(item, _ROWS_COMPARED).values()]
    except Unreachable as error:
        raise LmshardError(f"{item.name}: {error}.") from None
    except BrokenFile:  # if it is so either way, the run reports it
        return None


def _tokens(encoded: Encoded | None) -> list[int]:
    return [] if encoded is None else list(encoded.tokens.tolist())


def _require_fitting_questions(options: TokenizeOptions, recipe: TokenizeRecipe, inputs: list[Input]) -> None:
    if recipe.val_tokens is None and not recipe.val_share and not recipe.val_inputs:
        raise LmshardError(
            f"The questions of {options.target} are all for validation, which an append never changes. Tokenize the "
            f"new files into a dataset of their own, or {_REBUILD}."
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


class Reencoder:
    """Encodes chosen rows of an input as a finished dataset would.

    It uses the reference engine, which starts no thread, so the driver may still fork its workers.
    """

    def __init__(self, dataset: Dataset, recipe: TokenizeRecipe) -> None:
        self._root = dataset.location
        self._roles = dataset.require_manifest("encoding")["tokenizer"]["special_tokens"]
        self._recipe = recipe

    @cached_property
    def _encoder(self) -> Encoder:
        templates = self._root / layout.CHAT_TEMPLATES
        settings = settings_of(self._recipe, json.loads(templates.read()) if templates.exists() else {}, self._roles)
        return new_encoder((self._root / layout.TOKENIZER).read().decode(), settings, fast=False)

    def batches(self, item: Input) -> Iterator[RecordBatch]:
        reading = filtered_reading_of(self._recipe)
        return iter(Records(item, reading, replay=True))

    def encode(self, row: int, value: object) -> Encoded:
        return self._encoder.encode([row], [value], AuditedEngine(self._encoder.engine))

    def encode_rows(self, item: Input, rows: Collection[int]) -> dict[int, Encoded | None]:
        """Those of the rows that the input has, with None where one holds no record. It is read no further."""
        wanted = set(rows)
        last = max(wanted)
        found: dict[int, Encoded | None] = {}
        reached = 0
        for batch in self.batches(item):
            for row, value in zip(batch.rows, batch.values):
                if row in wanted:
                    found[row] = self.encode(row, value)
            reached = max(reached, batch.last_row)
            if reached >= last:
                break
        return {row: found.get(row) for row in sorted(wanted) if row <= reached}
