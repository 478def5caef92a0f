"""The three tasks of deduplication: key a group of documents, judge a share of all keys, and sift a group."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from lmshard.format import layout
from lmshard.format.events import NOTES
from lmshard.format.layout import Array
from lmshard.format.manifest import Accounting, ShardEntry
from lmshard.format.writing import check_shard
from lmshard.jobs.tokenize.dedup import keys
from lmshard.jobs.tokenize.parts import KeptFlags, Part, PartStore, Slice, record_starts
from lmshard.runner.task import Report
from lmshard.storage import locate

# What becomes of a document. Where a record's documents differ, the highest names the reason.
_KEPT, _DUPLICATE, _IN_VALIDATION = range(3)
_SKIPPED_AS = {_DUPLICATE: "duplicate", _IN_VALIDATION: "in_validation"}
_NOTED_AS = {_DUPLICATE: "repeated_turn", _IN_VALIDATION: "turn_in_validation"}
_VERDICT = np.dtype([("document", "<i8"), ("fate", "<i8")])
_FIRST = np.dtype("<i8")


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

    def deal_keys(self, group: int, found: Array) -> Array:
        """Only a group's first of each document is passed on, so that no share swells with one that is everywhere."""
        found["document"] = np.arange(len(found))
        firsts = keys.first_equals(found, keys.OF_DOCUMENT)
        distinct = found.compress(firsts == found["document"])
        keys.write_dealt(self.store, self.keys_file(group), distinct, keys.share_of(distinct, self.groups), self.groups)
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
            mask = part.mask[:] if layout.has_masks(store.kind) else None
            found.append(keys.keys_of(part.tokens[:], mask, part.index[piece.first : piece.last]))
            tokens += piece.tokens
            report(tokens * part.tokens.dtype.itemsize, tokens)
        firsts = self.round.deal_keys(self.group, np.concatenate(found))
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
            found.append(keys.keys_of_shard(root, store.kind, store.dtype, shard))
        self.round.deal_keys(self.group, np.concatenate(found))
        report(0, sum(shard["tokens"] for shard in self.shards))


class JudgeShare(Struct, frozen=True):
    """Compare one range of digests across all groups, and tell each group which of its documents must go."""

    round: Round
    share: int

    def run(self, report: Report) -> None:
        search = self.round
        dealt = keys.read_dealt(search.store, map(search.keys_file, range(search.groups)), self.share, keys.KEY)
        groups = np.repeat(np.arange(search.groups), list(map(len, dealt)))
        found = np.frombuffer(b"".join(some.data for some in dealt), keys.KEY)
        fates = np.where(keys.first_equals(found, keys.OF_DOCUMENT) == np.arange(len(found)), _KEPT, _DUPLICATE)
        if search.val_groups:
            is_val = groups < search.val_groups
            fates[is_val[keys.first_equals(found, keys.OF_TOKENS)] & ~is_val] = _IN_VALIDATION
        lost = np.flatnonzero(fates != _KEPT)
        verdicts = np.empty(len(lost), _VERDICT)
        verdicts["document"], verdicts["fate"] = found["document"][lost], fates[lost]
        keys.write_dealt(search.store, search.verdicts_file(self.share), verdicts, groups[lost], search.groups)


class Sifted(Struct):
    slices: list[Slice]  # those that keep a document
    change: Accounting  # to add to the corpus's


class SiftSlices(Struct, frozen=True):
    """No token is copied: a slice that loses documents gets a flag for each."""

    round: Round
    group: int
    slices: list[Slice]

    def run(self, report: Report) -> Sifted:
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
        return Sifted([piece for piece in kept if piece.documents], losses.change())

    def _fates(self) -> Array:
        search = self.round
        firsts = np.frombuffer(search.store.file(search.firsts_file(self.group)).read(), _FIRST)
        judged = np.full(len(firsts), _KEPT, np.uint8)
        files = map(search.verdicts_file, range(search.groups))
        for verdicts in keys.read_dealt(search.store, files, self.group, _VERDICT):
            judged[verdicts["document"]] = verdicts["fate"]
        # A copy within the group was never passed on. It goes, and for the same reason as its first if that goes.
        return np.asarray(np.maximum(judged[firsts], np.where(firsts == np.arange(len(firsts)), _KEPT, _DUPLICATE)))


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
        is_gone = np.minimum.reduceat(fates, starts) != _KEPT
        for fate in _SKIPPED_AS:
            self._skipped[_SKIPPED_AS[fate]] += int(np.count_nonzero(is_gone & (reasons == fate)))
            self._notes[_NOTED_AS[fate]] += int(np.count_nonzero(~is_gone & (reasons == fate)))
        self._notes.subtract(_notes_on(part, index[starts[is_gone]]))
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
