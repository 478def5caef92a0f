"""From the encoded corpus to its two splits: copies are removed or counted, and validation is chosen.

Validation is --val-input, the head of the corpus, or by default the documents with the lowest content hashes. No token
of training is copied for that: a slice just names the range of hashes that it keeps. Where whole documents cannot
give it, tail.py cuts one.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from lmshard.display import Observer
from lmshard.encode.documents import HASH_END
from lmshard.errors import LmshardError, counted
from lmshard.format.layout import Array, is_among
from lmshard.format.manifest import Accounting, Manifest
from lmshard.inputs.input import suggested_format
from lmshard.jobs.tokenize.accounting import Corpus
from lmshard.jobs.tokenize.dedup import Deduplicated, OldShards, deduplicate, digests_of
from lmshard.jobs.tokenize.parts import (
    Gathered,
    Part,
    PartStore,
    Slice,
    count_records,
    in_groups,
    part_names,
    total_documents,
    total_tokens,
)
from lmshard.jobs.tokenize.plan import TokenizePlan
from lmshard.jobs.tokenize.tail import cut_tail
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.workspace import Report
from lmshard.storage import locate

_SHORT_TOKENS = 1 << 29  # so few are sampled sooner than workers would start
_LEAST_GROUPS = 64  # of a longer corpus, whose parts may have to come from the disk

# Copies are counted in about so many documents, to within about 2 percentage points. A smaller corpus is counted whole.
_SAMPLE = 1 << 15
_FEW_GROUPS = 4  # are read by the driver, sooner than a cluster would start a worker

_NOTABLE_TOKENS = 10_000  # a small corpus overshoots its validation target by less, with any ordinary document
_BOOK_TOKENS = 2000
_NOTABLE_COPY_SHARE = 0.1
_NOTABLE_DOCUMENTS = 100  # fewer are a trial, whose summary gives the share all the same


class _Division(Struct):
    train: list[Slice]
    val: list[Slice]
    is_cut: bool = False  # whether validation is the tail of a training document


class Origin(NamedTuple):
    file: int
    row: int


class Copies(Struct):
    documents: int
    share: float
    in_validation: int  # training documents that equal one there
    first_in_validation: Origin | None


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
        copies = _count_copies(store, division, by_hash, plan.recipe.per_turn, stages)
        return Splits(division.train, division.val, _with_cut(corpus.accounting, division), copies)

    old_shards = [shard for shard in old["shards"] if shard["number"]] if old else []
    ingested = OldShards(str(plan.options.target), old_shards)

    def without_copies(name: str, division: _Division) -> Deduplicated:
        whole = Deduplicated(division.train, division.val, corpus.accounting)
        return deduplicate(name, whole, ingested, store, plan.options.sizes, stages)

    kept = without_copies("dedup", _Division(corpus.train, corpus.val))
    if not kept.train and not old:
        raise LmshardError(
            "Every training document equals one of --val-input, so --dedup leaves nothing to train on. Name other "
            "files, and pass --overwrite."
        )
    division = _divide(plan, kept, store, stages)
    if is_from_head and division.train and division.val and not division.is_cut:
        # Only now is it known which copies are of validation.
        kept = without_copies("dedup-head", _head_with_copies(store, corpus.train, division.val))
        division = _Division(kept.train, kept.val)
    return Splits(division.train, division.val, _with_cut(kept.accounting, division), None)


def _with_cut(accounting: Accounting, division: _Division) -> Accounting:
    if not division.is_cut:
        return accounting
    tokens = total_tokens([*division.train, *division.val])
    return {**accounting, "tokens": tokens, "documents": accounting["documents"] + 1, "extra_documents": 1}


def copy_share(old: Manifest | None, copies: Copies | None) -> float | None:
    """Of the whole dataset, if it is known. Copies from one append to another are not seen."""
    if copies is None:
        return None
    if old is None:
        return round(copies.share, 4)
    if "copy_share" not in old:
        return None
    before = old["accounting"]["documents"]
    return round((old["copy_share"] * before + copies.share * copies.documents) / (before + copies.documents), 4)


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


def _divide(plan: TokenizePlan, corpus: Corpus | Deduplicated, store: PartStore, stages: Stages) -> _Division:
    tokens = total_tokens(corpus.train)
    target = plan.validation_target(tokens)
    if target is None:
        return _Division(train=[], val=corpus.train)
    if target == 0:
        return _Division(corpus.train, corpus.val)
    is_from_head = plan.options.val_from == "head"
    division = _Division([], [])
    if target < tokens and is_from_head:
        division = _split_head(store, corpus.train, target)
    elif target < tokens:
        division = _split_sample(store, corpus.train, target, stages)
    is_split, taken = bool(division.train and division.val), total_tokens(division.val)
    is_far_over = _is_far_over(target, taken, tokens)
    if all((plan.recipe.format or suggested_format(item.name)) == "text" for item in plan.inputs):
        is_far_over |= taken - target > max(target, tokens // 100, _BOOK_TOKENS)  # where a file ends means little
    wants_tail = not is_split or (is_far_over and not is_from_head)
    if wants_tail and store.kind == "text" and target > 1:  # one token alone predicts nothing
        cut = cut_tail(store, corpus.train, target, plan.recipe, plan.tokenizer.text)
        if cut:
            return _Division(*cut, is_cut=True)
    if is_split:
        _warn_if_far_from(target, taken, tokens, stages.observer)
        return division
    lower = "Lower --val-tokens, name" if target >= tokens > 1 else "Name"
    stages.observer.warn(
        f"The corpus ({tokens:,} tokens) is too small to split, so there is no validation shard and all of it is for "
        f"training. {lower} other data as --val-input, or pass --val-tokens 0 to say that this is meant."
    )
    return _Division(corpus.train, val=[])


def _is_far_over(target: int, taken: int, tokens: int) -> bool:
    return taken - target > max(target, tokens // 10, _NOTABLE_TOKENS)


def _warn_if_far_from(target: int, taken: int, tokens: int, observer: Observer) -> None:
    if taken < target:
        observer.warn(
            f"Validation has {taken:,} tokens, not {target:,}: one huge or much repeated document would have taken "
            "most of the corpus, and stays in training. Pass --val-input to choose for yourself."
        )
    elif _is_far_over(target, taken, tokens):
        observer.warn(
            f"Validation has {taken:,} of the {tokens:,} tokens, not {target:,}, because it holds one huge or much "
            "repeated document. Choose other documents with --val-from sample and a --seed, or --val-input."
        )


# Choose the documents of shard 0.


class Candidates(Struct):
    """A part of the documents whose hashes are low enough to be considered."""

    piece: Slice
    counts: list[int]  # how many came from each slice


class FindCandidates(Struct, frozen=True):
    store: PartStore
    slices: list[Slice]
    bound: int
    name: str

    def run(self, report: Report) -> Candidates:
        found = Gathered.from_slices(self.store, [replace(piece, hash_high=self.bound) for piece in self.slices])
        counts = np.bincount(found.which, minlength=len(self.slices))
        return Candidates(found.write_part(self.store, self.name), counts.tolist())


def _split_head(store: PartStore, slices: list[Slice], target: int) -> _Division:
    """The first documents, up to the one that meets the target."""
    before = 0
    for number, piece in enumerate(slices):
        if before + piece.tokens >= target:
            head, rest = _cut_after(Part(store, piece.part), piece, target - before)
            later = slices[number + 1 :]
            return _Division(train=[rest, *later] if rest.documents else later, val=[*slices[:number], head])
        before += piece.tokens
    return _Division([], slices)


def _cut_after(part: Part, piece: Slice, tokens: int) -> tuple[Slice, Slice]:
    """A slice's records up to the one that reaches so many tokens, and the rest."""
    index, chosen = part.index[piece.first : piece.last], part.chosen(piece)
    ends = np.cumsum((index["end"] - index["start"]) * chosen)
    count = int(ends.searchsorted(tokens)) + 1
    while count < len(index) and count_records(index[count - 1 : count + 1]) == 1:
        count += 1  # the turns of one conversation stay together
    taken, documents, cut = int(ends[count - 1]), int(chosen[:count].sum()), piece.first + count
    head = replace(piece, tokens=taken, documents=documents, last=cut)
    return head, replace(piece, tokens=piece.tokens - taken, documents=piece.documents - documents, first=cut)


def _head_with_copies(store: PartStore, slices: list[Slice], head: list[Slice]) -> _Division:
    """Divide `slices` where `head` ends, which was taken from what deduplication left of them."""
    number = [piece.part for piece in slices].index(head[-1].part)
    index = Part(store, head[-1].part).index[slices[number].first : head[-1].last]
    return _split_head(store, slices, total_tokens(slices[:number]) + int(index["end"][-1] - index["start"][0]))


def _split_sample(store: PartStore, slices: list[Slice], target: int, stages: Stages) -> _Division:
    """Every document whose hash is under the lowest threshold that meets the target.

    Hashes are uniform, so the threshold is known roughly in advance. Tasks copy out the documents under a generous
    bound, and the driver looks at those alone.
    """
    is_short = total_tokens(slices) <= _SHORT_TOKENS
    groups = list(in_groups(slices) if is_short else in_groups(slices, math.ceil(len(slices) / _LEAST_GROUPS)))
    found = _find_candidates(store, groups, target, stages)
    hashed = locate(store.folder).map_concurrently(lambda candidates: _Hashed.read(store, candidates), found)
    every = _Hashed(*map(np.concatenate, zip(*hashed)))
    threshold, exception = _threshold(every, target, total_tokens(slices))
    division = _Division([], [])
    for group, candidates, (hashes, lengths) in zip(groups, found, hashed):
        chosen = (hashes < threshold) & (hashes != exception)
        origins = np.repeat(np.arange(len(group)), candidates.counts)[chosen]
        tokens_taken = np.bincount(origins, lengths[chosen], len(group)).astype(np.int64).tolist()
        documents_taken = np.bincount(origins, minlength=len(group)).tolist()
        if chosen.any():
            taken = Slice(
                candidates.piece.part, sum(tokens_taken), sum(documents_taken), hash_high=threshold, exception=exception
            )
            division.val.append(taken)
        for piece, tokens, documents in zip(group, tokens_taken, documents_taken):
            if left := piece.documents - documents:
                rest = replace(piece, tokens=piece.tokens - tokens, documents=left)
                division.train.append(replace(rest, hash_low=threshold, exception=exception))
    return division


def _find_candidates(store: PartStore, groups: list[list[Slice]], target: int, stages: Stages) -> list[Candidates]:
    """Enough to meet the target. In the rare case that a bound is too low, one four times as high is tried."""
    tokens = sum(map(total_tokens, groups))
    documents = sum(map(total_documents, groups))
    share = target / tokens
    share += 0.1 * share + 8 * (share / documents) ** 0.5 + 32 / documents  # a margin for chance and uneven lengths
    for attempt in itertools.count():
        stage = f"sample-{attempt}"
        bound = min(HASH_END, int(HASH_END * share * 4**attempt))
        assignments = []
        for number, group in enumerate(groups):
            work = FindCandidates(store, group, bound, f"{stage}-{number}")
            assignments.append(Assignment(work, total_tokens(group) // 100, here=len(groups) == 1))
        found = list(stages.run(stage, assignments, Candidates))
        pieces = [candidates.piece for candidates in found]
        if bound == HASH_END or total_tokens(pieces) >= target:
            break
        stages.workspace.free(part_names(pieces))
    return found


class _Hashed(NamedTuple):
    hashes: Array
    lengths: Array

    @classmethod
    def read(cls, store: PartStore, candidates: Candidates) -> "_Hashed":
        index = Part(store, candidates.piece.part).index
        return cls(index["content_hash"].copy(), index["end"] - index["start"])


def _threshold(candidates: _Hashed, target: int, tokens: int) -> tuple[int, int | None]:
    """Validation is the hashes under the first result, except for the second."""
    distinct, copies = np.unique(candidates.hashes, return_inverse=True)
    sizes = np.bincount(copies, candidates.lengths).astype(np.int64)  # of each text with all its copies
    totals = np.cumsum(sizes)
    last = min(int(totals.searchsorted(target)), len(distinct) - 1)
    # One huge or much repeated document must not take most of a corpus away from training.
    takes_most = 2 * totals[last] > tokens >= 2 * target
    if not takes_most or sizes[last] <= target:
        return int(distinct[last]) + 1, None
    if last > 0:  # stop short of it
        return int(distinct[last]), None
    # It comes first, so pass over it, and take the same share of the other documents.
    smaller_target = max(1, target * (tokens - int(sizes[0])) // tokens)
    last = min(int(totals.searchsorted(sizes[0] + smaller_target)), len(distinct) - 1)
    return int(distinct[last]) + 1, int(distinct[0])


# Without --dedup: how much of the corpus is copies, and how much of training is in validation too. Both come from the
# content hashes in the parts' indexes, so no token is read, except with --per-turn.


class Sampled(Struct):
    documents: int
    sampled: int  # of those, with a hash under the bound
    hashes: list[int]  # the distinct ones of those
    in_validation: int
    first_in_validation: Origin | None

    @classmethod
    def joined(cls, found: list["Sampled"]) -> "Sampled":
        return cls(
            documents=sum(some.documents for some in found),
            sampled=sum(some.sampled for some in found),
            hashes=list(set().union(*(some.hashes for some in found))),
            in_validation=sum(some.in_validation for some in found),
            first_in_validation=next((some.first_in_validation for some in found if some.first_in_validation), None),
        )


class SampleHashes(Struct, frozen=True):
    store: PartStore
    slices: list[Slice]
    bound: int
    val: list[Slice]  # to compare with
    per_turn: bool

    def run(self, report: Report) -> Sampled:
        val_hashes = np.sort(np.concatenate([[-1], *(self._entries(piece)["content_hash"] for piece in self.val)]))

        def sample(piece: Slice) -> Sampled:
            entries = self._entries(piece)
            hashes = entries["content_hash"]
            low = hashes[hashes < self.bound]
            shared = entries[is_among(hashes, val_hashes)] if self.val else entries[:0]
            first = Origin(*shared[["file", "row"]][0].item()) if len(shared) else None
            return Sampled(len(entries), len(low), np.unique(low).tolist(), len(shared), first)

        return Sampled.joined(
            locate(self.store.folder).map_concurrently(sample, self.slices, most=1 if self.per_turn else 8)
        )

    def _entries(self, piece: Slice) -> Array:
        part = Part(self.store, piece.part)
        entries = part.entries(piece)
        if self.per_turn:  # a turn has the hash of its whole conversation, so one of its own is made
            digests = digests_of(part.tokens[:], entries["start"], entries["end"])
            entries["content_hash"] = digests.view("<i8")[::2] % HASH_END
        return entries


def _count_copies(store: PartStore, division: _Division, by_hash: bool, per_turn: bool, stages: Stages) -> Copies:
    """Validation that was chosen `by_hash` shares no record with training, though it may share a turn."""
    documents = total_documents([*division.train, *division.val])
    if not documents:
        return Copies(0, 0, 0, None)
    bound = min(HASH_END, HASH_END * _SAMPLE // documents)
    to_compare = [] if by_hash and not per_turn else division.val
    works = [SampleHashes(store, group, bound, to_compare, per_turn) for group in in_groups(division.train)]
    here = len(works) <= _FEW_GROUPS
    works += [SampleHashes(store, group, bound, [], per_turn) for group in in_groups(division.val)]
    weights = [total_documents(work.slices) * store.columns.itemsize for work in works]
    assignments = [Assignment(work, weight, here=here) for work, weight in zip(works, weights)]
    found = Sampled.joined(list(stages.run("copies", assignments, Sampled)))
    share = estimated_share(found.documents, found.sampled, len(found.hashes), rate=bound / HASH_END)
    return Copies(documents, share, found.in_validation, found.first_in_validation)


def estimated_share(documents: int, sampled: int, distinct: int, rate: float) -> float:
    """A sample by hash takes each text with all its copies, or not at all.

    The share within the sample is exactly 0 for a corpus without copies. But it goes wrong if a few texts make up much
    of the corpus, and the sample is then far from its expected size. The distinct texts are sampled fairly even so.
    """
    expected = documents * rate
    if sampled and abs(sampled - expected) <= 4 * math.sqrt(expected):
        return 1 - distinct / sampled
    return max(0, 1 - max(1, distinct / rate) / documents)
