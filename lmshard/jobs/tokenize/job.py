"""The tokenize job: encode, split, shuffle, assemble, commit."""

import copy
import dataclasses
import json
import os
import time
from datetime import datetime

from msgspec.structs import replace

from lmshard.display.phrases import counted
from lmshard.encode.choice.encoder import merge_choices, sort_subjects
from lmshard.encode.kinds import settings_of
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.events import UNSTORED_NOTES, count_bad, notice_of
from lmshard.format.manifest import Accounting, Contents, Manifest, TokenizerEntry, read_manifest
from lmshard.format.recipe import TokenizeRecipe
from lmshard.format.totals import add_accounting
from lmshard.jobs.appending import open_base
from lmshard.jobs.commit import commit, commit_append
from lmshard.jobs.run import Outcome, run_plan
from lmshard.jobs.tokenize.append_plan import plan_append
from lmshard.jobs.tokenize.assemble import assemble
from lmshard.jobs.tokenize.digests import digest_validation
from lmshard.jobs.tokenize.encode_corpus import Corpus, encode_corpus, free_unused_parts
from lmshard.jobs.tokenize.parts import PartStore, part_names, total_tokens
from lmshard.jobs.tokenize.plan import CORPUS, TokenizePlan, make_plan
from lmshard.jobs.tokenize.shuffle import shuffle
from lmshard.jobs.tokenize.validation import Division, split_head, split_sample
from lmshard.observer import Observer
from lmshard.options.commands import TokenizeOptions
from lmshard.runner.driver import require_executor
from lmshard.runner.stages import Stages
from lmshard.runner.workspace import Workspace
from lmshard.storage import Location

_SHORT_RUN_BYTES = 1 << 30
_NOTABLE_TOKENS = 10_000  # a small corpus overshoots its validation target by less, with any ordinary document


def tokenize(options: TokenizeOptions, observer: Observer) -> Outcome:
    require_executor(options)
    plan = plan_run(options, observer)
    if options.detach and not plan.request.repeatable:
        raise LmshardError("A run on standard input or a pipe cannot detach. Save the input to a file first.")
    return run_plan(plan, build_dataset, observer)


def plan_run(options: TokenizeOptions, observer: Observer) -> TokenizePlan:
    if dataset := open_base(options, TokenizeRecipe.command):
        return plan_append(options, dataset, observer)
    return make_plan(options, observer)


def build_dataset(plan: TokenizePlan, stages: Stages) -> Manifest:
    options, workspace = plan.options, stages.workspace
    recipe = _with_template_time(plan, workspace)
    settings = settings_of(recipe, plan.templates)
    store = _part_store(plan, stages)

    old = read_manifest(options.target) if plan.base else None
    validation = digest_validation(options.target, old, stages) if old else None
    corpus = stages.once(CORPUS, Corpus, lambda: encode_corpus(plan, settings, store, stages, validation))
    free_unused_parts(corpus, stages)
    division = stages.once("splits", Division, lambda: _divide(plan, corpus, store, stages))
    train, val = division.train, division.val
    workspace.free(part_names(corpus.train) - part_names(train, val))
    if old:  # the index numbers the new inputs after the old ones
        train = [replace(piece, file_base=piece.file_base + len(old["inputs"])) for piece in train]
    train_store = store
    if recipe.shuffle and train:
        train = shuffle(store, train, recipe.seed, options.sizes, part_names(val), stages)
        train_store = store.of_runs()
    shards = assemble(train_store, train, store, val, recipe.shard_tokens, stages)

    if old:
        manifest = commit_append(options.target, workspace, old, _grown_contents(old, plan, corpus), shards)
    else:
        manifest = commit(options.target, workspace, _contents(plan, recipe, corpus), shards, _files(plan))
    _warn_of_records(corpus, options.target / plan.bad_records, stages.observer)
    if not shards:
        stages.observer.warn("No document is left of the new files. They count as held, and will not be read again.")
    return manifest


def _contents(plan: TokenizePlan, recipe: TokenizeRecipe, corpus: Corpus) -> Contents:
    return {
        "kind": recipe.kind,
        "dtype": recipe.dtype,
        "options": recipe.stored(),
        "tokenizer": _tokenizer_entry(plan),
        "engine": corpus.engine,
        "accounting": _stored(corpus.accounting),
        "packing": None,
        "choice": corpus.choice,
        "inputs": plan.request.inputs,
    }


def _grown_contents(old: Manifest, plan: TokenizePlan, corpus: Corpus) -> Contents:
    choice = merge_choices(copy.deepcopy(old["choice"]), corpus.choice)
    if choice:
        sort_subjects(choice)
    engine = corpus.engine  # the last run's, so that the next append avoids a fast engine that was caught out
    if engine["name"] == old["engine"]["name"] and not engine["fallback"]:
        engine = old["engine"]
    return {
        "kind": old["kind"],
        "dtype": old["dtype"],
        "options": old["options"],
        "tokenizer": old["tokenizer"],
        "engine": engine,
        "accounting": add_accounting(old["accounting"], _stored(corpus.accounting)),
        "packing": None,
        "choice": choice,
        "inputs": [*old["inputs"], *plan.request.inputs],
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
    now = datetime.fromtimestamp(int(os.environ.get("SOURCE_DATE_EPOCH") or time.time()))
    return dataclasses.replace(plan.recipe, template_time=workspace.settle("template_time", now.isoformat()))


def _part_store(plan: TokenizePlan, stages: Stages) -> PartStore:
    """A short local run is cheaper to repeat after a power cut than to guard against one. Shards are always flushed."""
    sizes = [item.size for item in plan.all_inputs]
    is_short = None not in sizes and sum(size or 0 for size in sizes) <= _SHORT_RUN_BYTES
    in_memory = is_short and stages.executor.shares_memory and stages.workspace.rely_on_memory()
    if not in_memory:  # the run may have begun as a short local one
        stages.workspace.flush_parts()
    return PartStore(str(stages.workspace.folder), plan.recipe.kind, plan.recipe.dtype, durable=not in_memory)


def _divide(plan: TokenizePlan, corpus: Corpus, store: PartStore, stages: Stages) -> Division:
    tokens = total_tokens(corpus.train)
    target = plan.validation_target(tokens)
    if target is None:
        return Division(train=[], val=corpus.train)
    if target == 0:
        return Division(corpus.train, corpus.val)
    if target < tokens:
        if plan.options.val_from == "head":
            division = split_head(store, corpus.train, target)
        else:
            division = split_sample(store, corpus.train, target, stages)
        if division.train and division.val:
            _warn_if_far_from(target, total_tokens(division.val), tokens, stages.observer)
            return division
    stages.observer.warn(
        f"The corpus ({tokens:,} tokens) is too small to split, so there is no validation shard and all of it is for "
        "training. Lower --val-tokens, or pass --val-tokens 0 to say that this is meant."
    )
    return Division(corpus.train, val=[])


def _warn_if_far_from(target: int, taken: int, tokens: int, observer: Observer) -> None:
    if taken < target:
        observer.warn(
            f"Validation has {taken:,} tokens, not {target:,}: one huge or much repeated document would have taken "
            "most of the corpus, and stays in training. Pass --val-input to choose for yourself."
        )
    elif taken - target > max(target, tokens // 10, _NOTABLE_TOKENS):
        observer.warn(
            f"Validation has {taken:,} of the {tokens:,} tokens, not {target:,}, because it holds one huge or much "
            "repeated document. Choose other documents with --val-from sample and a --seed, or --val-input."
        )


def _stored(accounting: Accounting) -> Accounting:
    notes = {reason: count for reason, count in accounting["notes"].items() if reason not in UNSTORED_NOTES}
    return {**accounting, "notes": notes}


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


def _warn_of_records(corpus: Corpus, listing: Location, observer: Observer) -> None:
    skipped, notes = corpus.accounting["skipped"], corpus.accounting["notes"]
    noted = "record" if "extra_documents" in corpus.accounting else "document"  # notes count records
    for reason, count in (skipped | notes).items():
        if notice := notice_of(reason):
            subject = counted(count, noted) if reason in notes else f"Skipped {counted(count, 'record')} that"
            sentences = [f"{subject} {notice.what}", notice.remedy]
            if reason in corpus.examples:
                sentences.insert(1, f"The first is {corpus.examples[reason]}")
            observer.warn(". ".join(filter(None, sentences)) + ".")
    if bad := count_bad(skipped):
        observer.warn(f"Skipped {counted(bad, 'bad record')}, listed in {listing}.")
