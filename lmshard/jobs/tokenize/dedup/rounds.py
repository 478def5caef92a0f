"""The driver's side of deduplication. It handles slices and counts, and nothing for each document.

Documents are keyed in groups, and each group deals its keys out by range of digest. Each range is judged by one task,
which deals its verdicts back to the groups. The result does not depend on how the groups are cut.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import Struct

from lmshard.format.manifest import Accounting, ShardEntry
from lmshard.format.totals import add_accounting
from lmshard.jobs.tokenize.dedup.keys import KEY
from lmshard.jobs.tokenize.dedup.tasks import JudgeShare, KeyShards, KeySlices, Round, Sifted, SiftSlices
from lmshard.jobs.tokenize.parts import PartStore, Slice, total_tokens
from lmshard.options.commands import Sizes
from lmshard.runner.stages import Assignment, Stages

T = TypeVar("T")

_FEWEST_TOKENS, _MOST_TOKENS = 1 << 24, 1 << 33  # in a group
_MOST_WORKERS = 256  # to cut smaller groups for, since reads grow with the square of their number


class OldShards(NamedTuple):
    """The training shards of the dataset that an append adds to."""

    root: str
    shards: list[ShardEntry]


class Deduplicated(Struct):
    train: list[Slice]
    val: list[Slice]
    accounting: Accounting


class _Amount(NamedTuple):
    tokens: int
    documents: int


def deduplicate(
    name: str, corpus: Deduplicated, old: OldShards, store: PartStore, sizes: Sizes, stages: Stages
) -> Deduplicated:
    """Validation keeps a document before the old shards do, and those before the new training documents."""
    if not corpus.train:
        return corpus
    workers = stages.workspace.settle("dedup_workers", min(stages.workers, _MOST_WORKERS))
    tokens = total_tokens([*corpus.train, *corpus.val]) + sum(shard["tokens"] for shard in old.shards)
    most = _Amount(min(_MOST_TOKENS, max(_FEWEST_TOKENS, -(-tokens // workers))), sizes.group_documents)
    val = list(_grouped(corpus.val, _of_slice, most))
    held = list(_grouped(old.shards, _of_shard, most))
    train = list(_grouped(corpus.train, _of_slice, most))
    search = Round(store, name, len(val) + len(held) + len(train), len(val))
    new = [*enumerate(val), *enumerate(train, len(val) + len(held))]

    here = tokens <= _FEWEST_TOKENS  # sooner than a worker would start
    token_bytes = np.dtype(store.dtype).itemsize
    keying = [Assignment(KeySlices(search, n, some), total_tokens(some) * token_bytes, here=here) for n, some in new]
    for number, shards in enumerate(held, len(val)):
        weight = sum(shard["tokens"] for shard in shards) * token_bytes
        keying.append(Assignment(KeyShards(search, number, old.root, shards), weight, here=here))
    list(stages.run(f"{name}-hash", keying, type(None)))

    weight = 1 + corpus.accounting["documents"] * KEY.itemsize // search.groups
    judging = [Assignment(JudgeShare(search, share), weight, here=here) for share in range(search.groups)]
    list(stages.run(f"{name}-compare", judging, type(None)))
    stages.workspace.free(map(search.keys_file, range(search.groups)))

    sifting = [Assignment(SiftSlices(search, number, slices), weight, here=here) for number, slices in new]
    result = Deduplicated([], [], corpus.accounting)
    for sifted, (number, _) in zip(stages.run(f"{name}-sift", sifting, Sifted), new):
        (result.val if number < len(val) else result.train).extend(sifted.slices)
        result.accounting = add_accounting(result.accounting, sifted.change)
    for file in (search.firsts_file, search.verdicts_file):
        stages.workspace.free(map(file, range(search.groups)))
    return result


def _of_slice(piece: Slice) -> _Amount:
    return _Amount(piece.tokens, piece.documents)


def _of_shard(shard: ShardEntry) -> _Amount:
    return _Amount(shard["tokens"], shard["documents"])


def _grouped(items: Iterable[T], amount_of: Callable[[T], _Amount], most: _Amount) -> Iterator[list[T]]:
    """Runs of items, each ended by the item that reaches either bound."""
    group: list[T] = []
    tokens = documents = 0
    for item in items:
        group.append(item)
        amount = amount_of(item)
        tokens += amount.tokens
        documents += amount.documents
        if tokens >= most.tokens or documents >= most.documents:
            yield group
            group, tokens, documents = [], 0, 0
    if group:
        yield group
