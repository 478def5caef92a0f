"""From the encoded corpus to its two splits: copies are removed or estimated, and validation is chosen."""

from msgspec import Struct

from lmshard.display.phrases import counted
from lmshard.errors import LmshardError
from lmshard.format.manifest import Accounting, Manifest
from lmshard.jobs.tokenize.copies import Copies, survey_copies
from lmshard.jobs.tokenize.dedup.rounds import Deduplicated, OldShards, deduplicate
from lmshard.jobs.tokenize.encode_corpus import Corpus
from lmshard.jobs.tokenize.parts import PartStore, Slice, total_tokens
from lmshard.jobs.tokenize.plan import TokenizePlan
from lmshard.jobs.tokenize.validation import Division, head_with_copies, split_head, split_sample
from lmshard.observer import Observer
from lmshard.runner.stages import Stages

_NOTABLE_TOKENS = 10_000  # a small corpus overshoots its validation target by less, with any ordinary document
_NOTABLE_COPY_SHARE = 0.1
_NOTABLE_DOCUMENTS = 100  # fewer are a trial, whose summary gives the share all the same


class Splits(Struct):
    train: list[Slice]
    val: list[Slice]
    accounting: Accounting
    copies: Copies | None  # None if they were removed


def make_splits(plan: TokenizePlan, corpus: Corpus, old: Manifest | None, store: PartStore, stages: Stages) -> Splits:
    """`old` is the dataset that an append adds to."""
    is_from_head = plan.recipe.val_from == "head"
    if not plan.recipe.dedup:
        division = _divide(plan, corpus, store, stages)
        by_hash = not plan.val_inputs and not is_from_head
        copies = survey_copies(store, division, by_hash, plan.recipe.per_turn, stages)
        return Splits(division.train, division.val, corpus.accounting, copies)

    old_shards = [shard for shard in old["shards"] if shard["number"]] if old else []
    held = OldShards(str(plan.options.target), old_shards)

    def without_copies(name: str, division: Division) -> Deduplicated:
        whole = Deduplicated(division.train, division.val, corpus.accounting)
        return deduplicate(name, whole, held, store, plan.options.sizes, stages)

    kept = without_copies("dedup", Division(corpus.train, corpus.val))
    if not kept.train and not old:
        raise LmshardError(
            "Every training document equals one of --val-input, so --dedup leaves nothing to train on. Name other "
            "files, and pass --overwrite."
        )
    division = _divide(plan, kept, store, stages)
    if is_from_head and division.train and division.val:  # only now is it known which copies are of validation
        kept = without_copies("dedup-head", head_with_copies(store, corpus.train, division.val))
        division = Division(kept.train, kept.val)
    return Splits(division.train, division.val, kept.accounting, None)


def warn_of_copies(copies: Copies, plan: TokenizePlan, observer: Observer) -> None:
    if copies.share > _NOTABLE_COPY_SHARE and copies.documents >= _NOTABLE_DOCUMENTS:
        whose = "new documents" if plan.base else "documents"
        remedy = "build the dataset again from all its inputs, with --dedup" if plan.base else "pass --dedup"
        observer.warn(f"About {copies.share:.0%} of the {whose} are copies of others. To keep one of each, {remedy}.")
    if first := copies.first_in_validation:
        flag = "--val-input" if plan.val_inputs else "validation"
        observer.warn(
            f"Training has {counted(copies.in_validation, 'document')} that {flag} has too, so the validation loss "
            f"will look better than it is. The first is {plan.all_inputs[first.file].name}, row {first.row}. Pass "
            "--dedup to leave them out."
        )


def _divide(plan: TokenizePlan, corpus: Corpus | Deduplicated, store: PartStore, stages: Stages) -> Division:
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
        "training. Lower --val-tokens, add distinct documents, or pass --val-tokens 0 to say that this is meant."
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
