"""The tokenize job: encode, split, shuffle, assemble, commit."""

import json
import os
import time
from datetime import datetime
from pathlib import Path

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.manifest import Contents, Manifest, TokenizerEntry
from lmshard.jobs.commit import commit
from lmshard.jobs.tokenize.assemble import assemble
from lmshard.jobs.tokenize.encode_corpus import Corpus, encode_corpus, free_unused_parts
from lmshard.jobs.tokenize.parts import Store, part_names, total_tokens
from lmshard.jobs.tokenize.plan import Plan, encoding_of, make_plan
from lmshard.jobs.tokenize.shuffle import shuffle
from lmshard.jobs.tokenize.validation import Splits, split_head, split_sample
from lmshard.options.jobs import RunOptions, TokenizeOptions
from lmshard.runner.driver import Outcome, check_run, drive
from lmshard.runner.observer import Observer
from lmshard.runner.stages import Stages

_SHORT_RUN_BYTES = 1 << 30


def tokenize(options: TokenizeOptions, run: RunOptions, observer: Observer) -> Outcome:
    check_run(run)
    plan = make_plan(options, observer)
    if run.detach and not plan.request.repeatable:
        raise LmshardError("A run on standard input or a pipe cannot detach. Save the input to a file first.")
    return run_plan(plan, run, observer)


def run_plan(plan: Plan, run: RunOptions, observer: Observer, successor: bool = False) -> Outcome:
    return drive(Path(plan.options.out), plan.request, plan, build_dataset, run, observer, successor)


def build_dataset(plan: Plan, stages: Stages) -> Manifest:
    options, workspace, recipe = plan.options, stages.workspace, dict(plan.recipe)
    if any("strftime_now" in source for source in plan.templates.values()):
        now = datetime.fromtimestamp(int(os.environ.get("SOURCE_DATE_EPOCH") or time.time()))
        recipe["template_time"] = workspace.settle("template_time", now.isoformat())
    encoding, store = encoding_of(recipe, plan.templates), _store(plan, stages)

    corpus = stages.once("corpus", Corpus, lambda: encode_corpus(plan, encoding, store, stages))
    free_unused_parts(corpus, stages)
    splits = stages.once("splits", Splits, lambda: _split(plan, corpus, store, stages))
    train, val = splits.train, splits.val
    workspace.free(part_names(corpus.train) - part_names(train, val))
    if options.shuffle and train:
        train = shuffle(store, train, options.seed, options.sizes, part_names(val), stages)
    shards = assemble(store, train, val, options.shard_tokens, stages)

    if corpus.choice:
        corpus.choice["subjects"] = dict(sorted(corpus.choice["subjects"].items(), key=lambda item: item[1]))
    contents: Contents = {
        "kind": store.kind,
        "dtype": store.dtype,
        "options": recipe,
        "tokenizer": _tokenizer_entry(plan),
        "engine": corpus.engine,
        "accounting": corpus.accounting,
        "packing": None,
        "choice": corpus.choice,
        "inputs": plan.request.inputs,
    }
    files = {layout.TOKENIZER: plan.tokenizer.text.encode()}
    if plan.templates:
        files[layout.CHAT_TEMPLATES] = json.dumps(plan.templates, indent=1).encode()
    return commit(workspace, contents, shards, files)


def _store(plan: Plan, stages: Stages) -> Store:
    """A short local run is cheaper to repeat after a power cut than to guard against one. Shards are always flushed."""
    sizes = [item.size for item in (*plan.inputs, *plan.val_inputs)]
    short = stages.executor.shares_memory and None not in sizes and sum(filter(None, sizes)) <= _SHORT_RUN_BYTES
    durable = not (short and stages.workspace.rely_on_memory())
    return Store(str(stages.workspace.folder), plan.recipe["kind"], plan.recipe["dtype"], durable)


def validation_target(options: TokenizeOptions, tokens: int) -> int:
    return max(1, min(tokens // 100, options.shard_tokens)) if options.val_tokens is None else options.val_tokens


def _split(plan: Plan, corpus: Corpus, store: Store, stages: Stages) -> Splits:
    options, tokens = plan.options, total_tokens(corpus.train)
    if plan.val_inputs or options.val_tokens == 0:
        return Splits(corpus.train, corpus.val)
    if store.kind == "choice" and options.val_tokens is None:
        return Splits([], corpus.train)
    target, splits = validation_target(options, tokens), Splits([], [])
    if target < tokens:
        head = options.val_from == "head"
        splits = split_head(store, corpus.train, target) if head else split_sample(store, corpus.train, target, stages)
    if splits.train:
        return splits
    stages.observer.warn(
        f"The corpus ({tokens:,} tokens) is too small to split, so there is no validation shard and all of it is for "
        "training. Lower --val-tokens, or pass --val-tokens 0 to say that this is meant."
    )
    return Splits(corpus.train, [])


def _tokenizer_entry(plan: Plan) -> TokenizerEntry:
    tokenizer, recipe = plan.tokenizer, plan.recipe
    pads = (
        tokenizer.role_id("pad_token"),
        tokenizer.role_id("eos_token"),
        recipe["eos_id"],
        tokenizer.role_id("bos_token"),
    )
    return {
        "name": plan.options.tokenizer,
        "fingerprint": tokenizer.fingerprint,
        "vocab_size": tokenizer.vocab_size,
        "special_tokens": tokenizer.special_tokens,
        "pad_id": next((token for token in pads if token is not None), None),
        "bos_id": recipe["bos_id"],
        "eos_id": recipe["eos_id"],
    }
