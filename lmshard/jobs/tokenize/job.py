"""The tokenize job: encode, split, shuffle, assemble, commit.

Documents are encoded once, into parts. The later steps pass lists of slices of those parts along, and only the shuffle
and the assembly of shards copy tokens. Each step is a stage of tasks that a resumed run does not repeat.
"""

import copy
import dataclasses
import json
import os
import time
from datetime import datetime, timezone

from msgspec.structs import replace

from lmshard.display import Observer
from lmshard.encode.choice import merge_choices, sort_subjects
from lmshard.encode.kinds import settings_of
from lmshard.errors import LmshardError, PipeInterrupted, counted
from lmshard.format import layout
from lmshard.format.events import count_bad, notice_of
from lmshard.format.manifest import Contents, InputEntry, Manifest, TokenizerEntry, add_accounting, read_manifest
from lmshard.format.recipe import TokenizeRecipe
from lmshard.jobs.dataset import DatasetOutput, commit, commit_append
from lmshard.jobs.resume import Outcome, open_base, run_plan
from lmshard.jobs.tokenize.accounting import Corpus, Ingested, encode_corpus, free_unused_parts
from lmshard.jobs.tokenize.append import plan_append, recognize_inputs
from lmshard.jobs.tokenize.assemble import Extras, write_shards
from lmshard.jobs.tokenize.dedup import digest_validation
from lmshard.jobs.tokenize.parts import PartStore, part_names, part_store
from lmshard.jobs.tokenize.plan import CORPUS, TokenizePlan, make_plan
from lmshard.jobs.tokenize.split import Splits, copy_share, make_splits, warn_of_copies
from lmshard.options.commands import TokenizeOptions
from lmshard.runner.stages import Stages, require_executor
from lmshard.runner.workspace import Workspace
from lmshard.storage import Location

_NOTABLE_UNKNOWN_SHARE = 0.001


def tokenize(options: TokenizeOptions, observer: Observer) -> Outcome:
    require_executor(options)
    plan = plan_run(options, observer)
    if options.detach and not plan.request.repeatable:
        raise LmshardError("A run on standard input or a pipe cannot detach. Save the input to a file first.")
    try:
        return run_plan(plan, build_dataset, observer)
    except KeyboardInterrupt:
        if plan.request.repeatable:
            raise
        raise PipeInterrupted from None


def plan_run(options: TokenizeOptions, observer: Observer) -> TokenizePlan:
    if dataset := open_base(options, TokenizeRecipe.command):
        return plan_append(options, dataset, observer)
    return make_plan(options, observer)


def build_dataset(plan: TokenizePlan, stages: Stages) -> Manifest:
    recipe, sizes = plan.recipe, [item.size for item in plan.all_inputs]
    size = None if None in sizes else sum(size or 0 for size in sizes)
    with part_store(recipe.stored_kind, recipe.dtype, plan.reading.keep, size, stages) as store:
        return _build(plan, store, stages)


def _build(plan: TokenizePlan, store: PartStore, stages: Stages) -> Manifest:
    options, workspace = plan.options, stages.workspace
    recipe = _with_template_time(plan, workspace)
    settings = settings_of(recipe, plan.templates, plan.tokenizer.special_tokens)

    old = read_manifest(options.target) if plan.base else None
    ingested = Ingested()
    if old:
        duplicates = _recognized(plan, old, stages)
        if len(duplicates) == len(plan.all_inputs):
            DatasetOutput(options.target, old).discard_pending()
            return old
        validation = digest_validation(options.target, old, stages)
        ingested = Ingested(old["inputs"], duplicates, validation, old.get("fields", {}))
    corpus = stages.once(CORPUS, Corpus, lambda: encode_corpus(plan, settings, store, stages, ingested))
    free_unused_parts(corpus, stages)
    splits = stages.once("splits", Splits, lambda: make_splits(plan, corpus, old, store, stages))
    train, val = splits.train, splits.val
    workspace.free(part_names(corpus.train, corpus.val) - part_names(train, val))
    corpus = replace(corpus, train=[], val=[], accounting=splits.accounting)
    if old:  # the index numbers the new inputs after the old ones
        train = [replace(piece, file_base=piece.file_base + len(old["inputs"])) for piece in train]
    contents = _grown_contents(old, plan, corpus) if old else _contents(plan, recipe, corpus)
    extras = Extras.of(plan.tokenizer.unknown_id, corpus.types, contents["inputs"], stages)
    shards = write_shards(store, train, val, recipe, options.sizes, extras, stages)

    if recipe.joins_turns:
        before, new = old.get("turn_tokens") if old else None, corpus.turn_tokens
        contents["turn_tokens"] = (
            {"all": before["all"] + new["all"], "last": before["last"] + new["last"]} if before else new
        )
    if corpus.types:
        contents["fields"] = corpus.types
    if (share := copy_share(old, splits.copies)) is not None:
        contents["copy_share"] = share
    if unchecked := old.get("unchecked_input") if old else corpus.unchecked_input:  # no append ends at a limit
        contents["unchecked_input"] = unchecked
    new_unknown = sum(shard.unknown_tokens for shard in shards)
    if unknown := new_unknown + (old.get("unknown_tokens", 0) if old else 0):
        contents["unknown_tokens"] = unknown
    if old:
        manifest = commit_append(options.target, workspace, old, contents, shards)
    else:
        manifest = commit(options.target, workspace, contents, shards, _files(plan))
    if splits.copies:
        warn_of_copies(splits.copies, plan, stages.observer)
    _warn_of_records(corpus, options.target / plan.bad_records, recipe.per_turn, stages.observer)
    if (share := new_unknown / max(1, corpus.accounting["tokens"])) > _NOTABLE_UNKNOWN_SHARE:
        stages.observer.warn(
            f"{share:.1%} of the tokens are the unknown token, and each stands for text that is lost. Choose a "
            "--tokenizer that covers the corpus's languages."
        )
    if shards and shards[-1].task and shards[-1].tokens < recipe.min_shard_tokens:
        cause = "an append changes no earlier shard" if old else "there is no other training shard"
        stages.observer.warn(
            f"The last shard has {shards[-1].tokens:,} tokens, under --min-shard-tokens, since {cause}."
        )
    if not shards:
        stages.observer.warn("No document is left of the new files. They are recorded, and will not be read again.")
    return manifest


def _recognized(plan: TokenizePlan, old: Manifest, stages: Stages) -> dict[int, int]:
    """A refusal leaves no unfinished append, unless that has work to keep or must tell `lmshard status` the error."""
    try:
        return recognize_inputs(plan, old, stages)
    except LmshardError:
        if not plan.options.detach and not stages.workspace.parts.names():
            DatasetOutput(plan.options.target, old).discard_pending()
        raise


def _contents(plan: TokenizePlan, recipe: TokenizeRecipe, corpus: Corpus) -> Contents:
    return {
        "kind": recipe.stored_kind,
        "dtype": recipe.dtype,
        "options": recipe.stored(),
        "tokenizer": _tokenizer_entry(plan),
        "engine": corpus.engine,
        "accounting": corpus.accounting,
        "packing": None,
        "choice": corpus.choice,
        "inputs": _input_entries(plan, corpus),
    }


def _grown_contents(old: Manifest, plan: TokenizePlan, corpus: Corpus) -> Contents:
    choice = merge_choices(copy.deepcopy(old["choice"]), corpus.choice)
    if choice:
        sort_subjects(choice)
    engine = corpus.engine  # the last run's, so that the next append avoids a fast engine that failed its audit
    if engine["name"] == old["engine"]["name"] and not engine["fallback"]:
        engine = old["engine"]
    return {
        "kind": old["kind"],
        "dtype": old["dtype"],
        "options": old["options"],
        "tokenizer": old["tokenizer"],
        "engine": engine,
        "accounting": add_accounting(old["accounting"], corpus.accounting),
        "packing": None,
        "choice": choice,
        "inputs": [*old["inputs"], *_input_entries(plan, corpus)],
    }


def _files(plan: TokenizePlan) -> dict[str, bytes]:
    files = {layout.TOKENIZER: plan.tokenizer.text.encode()}
    if plan.templates:
        files[layout.CHAT_TEMPLATES] = json.dumps(plan.templates, indent=1).encode()
    return files


def _with_template_time(plan: TokenizePlan, workspace: Workspace) -> TokenizeRecipe:
    """A template that prints the date gets the same one on every worker, on every resume and in every append."""
    if plan.recipe.template_time or not any("strftime_now" in source for source in plan.templates.values()):
        return plan.recipe
    return dataclasses.replace(plan.recipe, template_time=workspace.settle("template_time", _utc_now().isoformat()))


def _utc_now() -> datetime:
    """Without its zone, as transformers gives the time to a template."""
    seconds = os.environ.get("SOURCE_DATE_EPOCH") or time.time()
    try:
        return datetime.fromtimestamp(int(seconds), timezone.utc).replace(tzinfo=None)
    except (ValueError, OverflowError, OSError):
        raise LmshardError(f"SOURCE_DATE_EPOCH is {seconds!r:.40}. Set it to whole seconds since 1970.") from None


def _input_entries(plan: TokenizePlan, corpus: Corpus) -> list[InputEntry]:
    entries = [entry.copy() for entry in plan.request.inputs]
    for number, digest in corpus.digests.items():
        entries[number]["digest"] = digest.stored()
    for number, original in corpus.duplicates.items():
        entries[number]["same_as"] = original
    return entries


def _tokenizer_entry(plan: TokenizePlan) -> TokenizerEntry:
    tokenizer, recipe = plan.tokenizer, plan.recipe
    pads = (
        tokenizer.role_id("pad_token"),
        tokenizer.role_id("eos_token"),
        recipe.eos_id,
        tokenizer.role_id("bos_token"),
    )
    return {
        "name": plan.options.tokenizer,
        "fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "special_tokens": tokenizer.special_tokens,
        "pad_id": next((token for token in pads if token is not None), None),
        "bos_id": recipe.bos_id,
        "eos_id": recipe.eos_id,
    }


def _warn_of_records(corpus: Corpus, listing: Location, per_turn: bool, observer: Observer) -> None:
    skipped, notes = corpus.accounting["skipped"], corpus.accounting["notes"]
    noted = "record" if per_turn else "document"  # notes count records
    for reason, count in (skipped | notes).items():
        if notice := notice_of(reason):
            subject = counted(count, noted) if reason in notes else f"Skipped {counted(count, 'record')} that"
            sentences = [f"{subject} {notice.what}", notice.remedy]
            if reason in corpus.examples:
                sentences.insert(1, f"The first is {corpus.examples[reason]}")
            observer.warn(". ".join(filter(None, sentences)) + ".")
    if bad := count_bad(skipped):
        observer.warn(f"Skipped {counted(bad, 'bad record')}, listed in {listing}.")
