"""Leave out documents that repeat another: all of them with --dedup, and in an append those that repeat validation.

A document is known by a 128-bit hash of its tokens, which is all that every dataset stores of it. The hash is XXH3,
which is not cryptographic. Among a trillion documents, the chance that two are taken for one is about 1 in 10^15.

Documents are keyed in groups, and each group partitions its keys by range of digest. One task compares each range, and
partitions its verdicts by group. The result does not depend on how the groups are cut. The driver handles slices and
counts, and nothing for each document.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from lmshard.encode.documents import Encoded
from lmshard.format import layout
from lmshard.format.arrays import map_array
from lmshard.format.events import NOTES, Event
from lmshard.format.layout import Array, KindName, is_among
from lmshard.format.manifest import Accounting, Manifest, ShardEntry, add_accounting
from lmshard.format.writing import check_shard, write_array
from lmshard.jobs.copying import load_documents
from lmshard.jobs.tokenize.parts import KeptFlags, Part, PartStore, Slice, record_starts, total_tokens
from lmshard.options.commands import Sizes
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.workspace import Report
from lmshard.storage import Location, locate
from lmshard.storage.arrays import Items

_DIGEST = np.dtype("S16")
_DOCUMENTS_AT_ONCE = 1 << 16
_FEW_TOKENS = 1 << 27  # are read by the driver, sooner than a cluster would start a worker

# A document's key: the two halves of its tokens' digest, half of its mask's, and its number within its group.
_KEY = np.dtype([("high", "<u8"), ("low", "<u8"), ("mask", "<u8"), ("document", "<i8")])
_OF_TOKENS = ("high", "low")
_OF_DOCUMENT = (*_OF_TOKENS, "mask")  # the same tokens under another mask teach something else
_EDGE = np.dtype("<i8")
_HALF = np.uint64(32)  # of a column's bits

# What becomes of a document. Where a record's documents differ, the highest names the reason.
_KEPT, _DUPLICATE, _IN_VALIDATION = range(3)
_SKIPPED_AS = {_DUPLICATE: "duplicate", _IN_VALIDATION: "in_validation"}
_NOTED_AS = {_DUPLICATE: "repeated_turn", _IN_VALIDATION: "turn_in_validation"}
_VERDICT = np.dtype([("document", "<i8"), ("fate", "<i8")])
_FIRST = np.dtype("<i8")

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
    ingested = list(_grouped(old.shards, _of_shard, most))
    train = list(_grouped(corpus.train, _of_slice, most))
    search = Round(store, name, len(val) + len(ingested) + len(train), len(val))
    new = [*enumerate(val), *enumerate(train, len(val) + len(ingested))]

    here = tokens <= _FEWEST_TOKENS
    token_bytes = np.dtype(store.dtype).itemsize
    keying = [Assignment(KeySlices(search, n, some), total_tokens(some) * token_bytes, here=here) for n, some in new]
    for number, shards in enumerate(ingested, len(val)):
        weight = sum(shard["tokens"] for shard in shards) * token_bytes
        keying.append(Assignment(KeyShards(search, number, old.root, shards), weight, here=here))
    list(stages.run(f"{name}-hash", keying, type(None)))

    weight = 1 + corpus.accounting["documents"] * _KEY.itemsize // search.groups
    comparing = [Assignment(CompareShare(search, share), weight, here=here) for share in range(search.groups)]
    list(stages.run(f"{name}-compare", comparing, type(None)))
    stages.workspace.free(map(search.keys_file, range(search.groups)))

    filtering = [Assignment(FilterSlices(search, number, slices), weight, here=here) for number, slices in new]
    result = Deduplicated([], [], corpus.accounting)
    for filtered, (number, _) in zip(stages.run(f"{name}-filter", filtering, Filtered), new):
        (result.val if number < len(val) else result.train).extend(filtered.slices)
        result.accounting = add_accounting(result.accounting, filtered.change)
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


# Documents' digests, and the table of them by which an append leaves out copies of validation.


def digests_of(tokens: Array, starts: Array, ends: Array) -> Array:
    view = tokens.data
    digests = [xxhash.xxh3_128_digest(view[start:end]) for start, end in zip(starts.tolist(), ends.tolist())]
    return np.frombuffer(b"".join(digests), _DIGEST)


class DigestTable(Struct, frozen=True):
    """A sorted array of documents' digests in the work folder, which each worker maps."""

    file: str
    count: int

    def holds(self, digests: Array) -> Array:
        return is_among(digests, _mapped(self))


@functools.lru_cache(maxsize=1)
def _mapped(table: DigestTable) -> Array:
    return map_array(locate(table.file), _DIGEST, table.count, scattered=True)


def _map_shard_file(root: Location, shard: ShardEntry, folder: str, dtype: np.dtype[Any]) -> Array:
    items = shard["documents"] if folder == layout.INDEX else shard["tokens"]
    return map_array(root / layout.shard_file(folder, shard["number"], shard["tokens"]), dtype, items)


class DigestShard(Struct, frozen=True):
    root: str
    kind: KindName
    dtype: str
    shard: ShardEntry
    target: str

    def run(self, report: Report) -> int:
        """How many distinct documents there are."""
        root, shard = locate(self.root), self.shard
        check_shard(root, shard)  # a damaged document would not know its copy
        tokens = _map_shard_file(root, shard, layout.SHARDS, np.dtype(self.dtype))
        index = _map_shard_file(root, shard, layout.INDEX, layout.index_dtype(self.kind))
        digests = np.empty(len(index), _DIGEST)
        for first in range(0, len(index), _DOCUMENTS_AT_ONCE):
            some = slice(first, first + _DOCUMENTS_AT_ONCE)
            digests[some] = digests_of(tokens, index["start"][some], index["end"][some])
        table = np.unique(digests)
        write_array(locate(self.target), _DIGEST, table.shape, [table])
        report(0, shard["tokens"])
        return len(table)


def digest_validation(root: Location, manifest: Manifest, stages: Stages) -> DigestTable | None:
    """None if the dataset has no shard 0."""
    shard = manifest["shards"][0]
    if shard["number"]:
        return None
    file = str(stages.workspace.folder / "validation-digests.npy")
    work = DigestShard(str(root), manifest["kind"], manifest["dtype"], shard, file)
    weight = shard["tokens"] * np.dtype(manifest["dtype"]).itemsize
    (count,) = stages.run("digest", [Assignment(work, weight, here=shard["tokens"] <= _FEW_TOKENS)], int)
    return DigestTable(file, count)


def without_validation(encoded: Encoded, validation: DigestTable) -> Encoded:
    """A record that loses all its documents is skipped. One that loses only some turns is noted."""
    ends = np.cumsum(encoded.lengths)
    is_copy = validation.holds(digests_of(encoded.tokens, ends - encoded.lengths, ends))
    if not is_copy.any():
        return encoded
    kept = encoded.keeping(~is_copy)
    rows_left = set(kept.rows.tolist())
    for row in np.unique(encoded.rows[is_copy]).tolist():
        kept.events.append(Event(row, "turn_in_validation" if row in rows_left else "in_validation"))
    return kept


# The key that stands for a document, and the files in which tasks pass keys on.


def _keys_of(tokens: Items, mask: Items | None, index: Array) -> Array:
    keys = np.zeros(len(index), _KEY)
    for first in range(0, len(index), _DOCUMENTS_AT_ONCE):
        some = slice(first, first + _DOCUMENTS_AT_ONCE)
        keys["high"][some], keys["low"][some] = (
            digests_of(*load_documents(tokens, index[some])).view("<u8").reshape(-1, 2).T
        )
        if mask is not None:
            keys["mask"][some] = digests_of(*load_documents(mask, index[some])).view("<u8")[::2]
    return keys


def _keys_of_shard(root: Location, kind: KindName, dtype: str, shard: ShardEntry) -> Array:
    tokens = _map_shard_file(root, shard, layout.SHARDS, np.dtype(dtype))
    mask = _map_shard_file(root, shard, layout.MASKS, np.dtype(bool)) if layout.has_masks(kind) else None
    return _keys_of(tokens, mask, _map_shard_file(root, shard, layout.INDEX, layout.index_dtype(kind)))


def first_equals(keys: Array, columns: tuple[str, ...]) -> Array:
    """For each key, the index of the first that has the same values in these columns."""
    # One quick sort rules out most keys. Only the others need the slow sort by every column.
    # It sorts 32 bits of the digest with the key's index below them, which is several times faster than argsort.
    tagged = np.sort((keys["low"] << _HALF) | np.arange(len(keys), dtype=np.uint64))
    order = tagged.astype(np.uint32)
    repeats = np.diff(tagged >> _HALF) == 0
    is_suspect = np.zeros(len(keys), bool)
    is_suspect[order[1:][repeats]] = is_suspect[order[:-1][repeats]] = True
    suspects = np.flatnonzero(is_suspect)
    suspects = suspects[np.lexsort([keys[column][suspects] for column in columns])]  # stable, so the first stays first
    opens_run = np.arange(len(suspects)) == 0
    for column in columns:
        opens_run[1:] |= np.diff(keys[column][suspects]) != 0
    firsts = np.arange(len(keys))
    firsts[suspects] = suspects[opens_run][np.cumsum(opens_run) - 1]
    return firsts


def _share_of(keys: Array, shares: int) -> Array:
    """Which of so many equal ranges of digests each key lies in."""
    return np.asarray(((keys["high"] >> _HALF) * np.uint64(shares)) >> _HALF)


def _write_partitioned(store: PartStore, name: str, items: Array, readers: Array, reader_count: int) -> None:
    """One file for many readers: where each one's items begin, and then the items, in their order."""
    readers = readers.astype(np.min_scalar_type(reader_count))  # the narrowest type is the fastest to sort
    counts = np.bincount(readers, minlength=reader_count)
    edges = (reader_count + 1) * _EDGE.itemsize + np.append(0, np.cumsum(counts)) * items.itemsize
    with store.writing(name) as file:
        file.write(edges.astype(_EDGE).data)
        file.write(items.take(np.argsort(readers, kind="stable")).view(np.uint8).data)


def _read_partition(store: PartStore, names: Iterable[str], reader: int, dtype: np.dtype[np.void]) -> list[Array]:
    """One reader's items in each of these files."""

    def read(name: str) -> Array:
        file = store.file(name)
        start, stop = np.frombuffer(file.read(reader * _EDGE.itemsize, (reader + 2) * _EDGE.itemsize), _EDGE).tolist()
        return np.frombuffer(file.read(start, stop) if stop > start else b"", dtype)

    return locate(store.folder).map_concurrently(read, names)


# The three tasks: key a group of documents, compare a share of all keys, and filter a group.


class Round(Struct, frozen=True):
    """One search for copies. Groups are numbered from those that keep a document to those that lose it."""

    store: PartStore
    name: str
    groups: int  # and as many shares of the keys
    val_groups: int  # the first ones

    def keys_file(self, group: int) -> str:
        return f"{self.name}-keys-{group}"

    def firsts_file(self, group: int) -> str:
        return f"{self.name}-firsts-{group}"

    def verdicts_file(self, share: int) -> str:
        return f"{self.name}-verdicts-{share}"

    def flags_file(self, group: int) -> str:
        return f"{self.name}-kept-{group}"

    def write_keys(self, group: int, found: Array) -> Array:
        """Only a group's first of each document is passed on, so that no share swells with one that is everywhere."""
        found["document"] = np.arange(len(found))
        firsts = first_equals(found, _OF_DOCUMENT)
        distinct = found.compress(firsts == found["document"])
        _write_partitioned(self.store, self.keys_file(group), distinct, _share_of(distinct, self.groups), self.groups)
        return firsts


class KeySlices(Struct, frozen=True):
    round: Round
    group: int
    slices: list[Slice]

    def run(self, report: Report) -> None:
        store = self.round.store
        found = []
        tokens = 0
        for piece in self.slices:
            part = Part(store, piece.part)
            mask = part.mask if layout.has_masks(store.kind) else None
            found.append(_keys_of(part.tokens, mask, part.index[piece.first : piece.last]))
            tokens += piece.tokens
            report(tokens * part.tokens.dtype.itemsize, tokens)
        firsts = self.round.write_keys(self.group, np.concatenate(found))
        with store.writing(self.round.firsts_file(self.group)) as file:
            file.write(firsts.astype(_FIRST).data)


class KeyShards(Struct, frozen=True):
    """Those of the dataset that an append adds to."""

    round: Round
    group: int
    root: str
    shards: list[ShardEntry]

    def run(self, report: Report) -> None:
        root, store = locate(self.root), self.round.store
        found = []
        for shard in self.shards:
            check_shard(root, shard)  # a damaged document would not know its copy
            found.append(_keys_of_shard(root, store.kind, store.dtype, shard))
        self.round.write_keys(self.group, np.concatenate(found))
        report(0, sum(shard["tokens"] for shard in self.shards))


class CompareShare(Struct, frozen=True):
    """Compare one range of digests across all groups, and tell each group which of its documents must go."""

    round: Round
    share: int

    def run(self, report: Report) -> None:
        search = self.round
        partitions = _read_partition(search.store, map(search.keys_file, range(search.groups)), self.share, _KEY)
        groups = np.repeat(np.arange(search.groups), list(map(len, partitions)))
        found = np.frombuffer(b"".join(some.data for some in partitions), _KEY)
        fates = np.where(first_equals(found, _OF_DOCUMENT) == np.arange(len(found)), _KEPT, _DUPLICATE)
        if search.val_groups:
            is_val = groups < search.val_groups
            fates[is_val[first_equals(found, _OF_TOKENS)] & ~is_val] = _IN_VALIDATION
        lost = np.flatnonzero(fates != _KEPT)
        verdicts = np.empty(len(lost), _VERDICT)
        verdicts["document"], verdicts["fate"] = found["document"][lost], fates[lost]
        _write_partitioned(search.store, search.verdicts_file(self.share), verdicts, groups[lost], search.groups)


class Filtered(Struct):
    slices: list[Slice]  # those that keep a document
    change: Accounting  # to add to the corpus's


class FilterSlices(Struct, frozen=True):
    """No token is copied: a slice that loses documents gets a flag for each."""

    round: Round
    group: int
    slices: list[Slice]

    def run(self, report: Report) -> Filtered:
        store, flags_file = self.round.store, self.round.flags_file(self.group)
        fates = self._fates()
        with store.writing(flags_file) as file:
            file.write((fates == _KEPT).data)
        losses = _Losses()
        kept = []
        before = 0
        for piece in self.slices:
            its_fates = fates[before : before + piece.documents]
            if (its_fates != _KEPT).any():
                tokens, documents = losses.add(Part(store, piece.part), piece, its_fates)
                flags = KeptFlags(flags_file, before - piece.first)
                kept.append(
                    replace(piece, tokens=piece.tokens - tokens, documents=piece.documents - documents, kept=flags)
                )
            else:
                kept.append(piece)
            before += piece.documents
        return Filtered([piece for piece in kept if piece.documents], losses.change())

    def _fates(self) -> Array:
        search = self.round
        firsts = np.frombuffer(search.store.file(search.firsts_file(self.group)).read(), _FIRST)
        outcomes = np.full(len(firsts), _KEPT, np.uint8)
        files = map(search.verdicts_file, range(search.groups))
        for verdicts in _read_partition(search.store, files, self.group, _VERDICT):
            outcomes[verdicts["document"]] = verdicts["fate"]
        # A copy within the group was never passed on. It goes, and for the same reason as its first if that goes.
        return np.asarray(np.maximum(outcomes[firsts], np.where(firsts == np.arange(len(firsts)), _KEPT, _DUPLICATE)))


class _Losses:
    """A record that loses all its documents is skipped. One that loses only some turns is noted."""

    def __init__(self) -> None:
        self._tokens = self._documents = 0
        self._skipped: Counter[str] = Counter()
        self._notes: Counter[str] = Counter()

    def add(self, part: Part, piece: Slice, fates: Array) -> tuple[int, int]:
        """The tokens and documents that the slice loses."""
        index = part.index[piece.first : piece.last]
        starts = record_starts(index)
        reasons = np.maximum.reduceat(fates, starts)
        is_skipped = np.minimum.reduceat(fates, starts) != _KEPT
        for fate in _SKIPPED_AS:
            self._skipped[_SKIPPED_AS[fate]] += int(np.count_nonzero(is_skipped & (reasons == fate)))
            self._notes[_NOTED_AS[fate]] += int(np.count_nonzero(~is_skipped & (reasons == fate)))
        self._notes.subtract(_notes_on(part, index[starts[is_skipped]]))
        lengths = (index["end"] - index["start"])[fates != _KEPT]
        self._tokens += int(lengths.sum())
        self._documents += len(lengths)
        return int(lengths.sum()), len(lengths)

    def change(self) -> Accounting:
        return {
            "records": 0,
            "documents": -self._documents,
            "tokens": -self._tokens,
            "skipped": dict(self._skipped),
            "notes": dict(self._notes),
            "extra_documents": self._skipped.total() - self._documents,
        }


def _notes_on(part: Part, entries: Array) -> Iterator[str]:
    """A note is about a record that became a document, so those of these records no longer count."""
    if notes := [(file, event) for file, event in part.events if event.reason in NOTES]:
        records = set(entries[["file", "row"]].tolist())
        yield from (event.reason for file, event in notes if (file, event.row) in records)
