"""The first tasks of selecting: choose among a shard's documents, and list them in a part that borrows their tokens.

Only the tokens of documents that pass --exclude and --where are read, to hash them. None is copied.
"""

import functools
import json
from collections import Counter

import numpy as np
from msgspec import Struct

from lmshard.errors import ConditionError, LmshardError
from lmshard.format import layout
from lmshard.format.columns import PART
from lmshard.format.layout import Array
from lmshard.format.manifest import Manifest, shard_entry, state_with_checksum
from lmshard.format.writing import require_checksum, write_array
from lmshard.inputs.keep import pack_values
from lmshard.jobs.copying import ExcludedFile, load_documents
from lmshard.jobs.tokenize.dedup import DigestTable, digests_of
from lmshard.jobs.tokenize.parts import Borrowed, Part, PartStore, Slice, finish_part
from lmshard.read.dataset import Dataset
from lmshard.read.order import derive_key, scramble
from lmshard.runner.workspace import Report
from lmshard.storage import locate

_POSITION_BITS = 20  # of a document's hash. They set copies in an order, so that a sample can end among them


class Parent(Struct, frozen=True):
    """A dataset that is selected from, as it was planned for."""

    path: str
    checksum: str  # of its manifest

    def open(self) -> Dataset:
        return _open(self.path, self.checksum)

    def as_planned(self, manifest: Manifest) -> Manifest:
        """An append does no harm: the documents keep their numbers."""
        planned = state_with_checksum(manifest, self.checksum)
        if planned is None:
            raise LmshardError(f"{self.path} changed while it was being selected from. Select again with --overwrite.")
        return planned


@functools.lru_cache(maxsize=1)
def _open(path: str, checksum: str) -> Dataset:
    dataset = Dataset(path)
    Parent(path, checksum).as_planned(dataset.require_manifest("select"))
    return dataset


class Scanned(Struct):
    piece: Slice | None = None
    skipped: dict[str, int] = {}  # documents, by reason
    fault: str | None = None  # of the condition


class ScanDocuments(Struct, frozen=True):
    store: PartStore
    name: str  # of the part to write
    parent: Parent
    shard: int  # its number
    first: int  # document, within the shard
    last: int
    label: str  # the value of _part
    inputs_file: str  # the selection's number for each of the parent's inputs
    seed: int
    where: str | None = None
    excluded: ExcludedFile | None = None
    validation: DigestTable | None = None

    def run(self, report: Report) -> Scanned:
        dataset = self.parent.open()
        shard = shard_entry(dataset.require_manifest("select"), self.shard)
        if not self.first:
            index_file = layout.shard_file(layout.INDEX, self.shard, shard["tokens"])
            require_checksum(dataset.location / index_file, shard["checksums"][layout.INDEX])
        split, at = dataset.split("train" if self.shard else "val"), max(0, self.shard - 1)
        first, last = split.index.edges[at] + self.first, split.index.edges[at] + self.last
        entries = split.entries(first, last)
        dataset.require_listed(entries)
        entries["start"] -= split.tokens.edges[at]
        entries["end"] -= split.tokens.edges[at]

        chosen = np.arange(len(entries))
        skipped: Counter[str] = Counter()

        def leave_out(reason: str, lost: Array) -> None:
            nonlocal chosen
            skipped[reason] = int(np.count_nonzero(lost))
            chosen = chosen[~lost]

        if self.excluded:
            leave_out("excluded", self.excluded.read().holds(entries))
        if self.where:
            try:
                leave_out("filtered", ~dataset.fields.passing(split, first, last, self.where)[chosen])
            except ConditionError as error:
                return Scanned(fault=str(error))
        digests = digests_of(*load_documents(split.tokens.unread(at), entries[chosen]))
        if self.validation:
            is_copy = self.validation.holds(digests)
            leave_out("in_validation", is_copy)
            digests = digests[~is_copy]
        report(0, int((entries["end"] - entries["start"])[chosen].sum()))
        if not len(chosen):
            return Scanned(None, +skipped)

        index = self._index(entries[chosen], digests, first + chosen)
        fields = self._fields(dataset, split.name, first + chosen)
        index["fields_end"] = list(map(len, fields))
        borrowed = Borrowed(self.parent.path, self.shard, shard["tokens"], split.mask is not None)
        with self.store.writing(self.name) as file:
            finish_part(file, index, (), fields, borrowed)
        return Scanned(
            Slice(self.name, int((index["end"] - index["start"]).sum()), len(index), has_gaps=True), +skipped
        )

    def _index(self, entries: Array, digests: Array, positions: Array) -> Array:
        index = np.zeros(len(entries), self.store.columns)
        if layout.has_masks(self.store.kind):
            index["first_trained"] = 1  # of a text
        for column in entries.dtype.names or ():
            index[column] = entries[column]
        index["file"] = _input_numbers(self.inputs_file)[entries["file"]]
        hashes = scramble(digests.view("<u8")[::2], derive_key(self.seed, "select")) >> np.uint64(2 + _POSITION_BITS)
        index["content_hash"] = (hashes.astype(np.int64) << _POSITION_BITS) + positions % (1 << _POSITION_BITS)
        return index

    def _fields(self, dataset: Dataset, split: str, documents: Array) -> list[bytes]:
        values: dict[str, list[object]] = {PART: [self.label] * len(documents)}
        stored = dataset.require_manifest("select").get("fields", {})
        if names := [name for name in self.store.fields if name in stored and name != PART]:
            values |= dataset.fields.values(dataset.split(split), documents, names)
        nulls = [None] * len(documents)
        return list(map(pack_values, zip(*(values.get(name, nulls) for name in self.store.fields))))


@functools.lru_cache(maxsize=1)
def _input_numbers(file: str) -> Array:
    return np.array(json.loads(locate(file).read()), np.int64)


class DigestSlices(Struct, frozen=True):
    """Write the table of these documents' digests, and return how many distinct ones there are."""

    store: PartStore
    slices: list[Slice]
    target: str

    def run(self, report: Report) -> int:
        parts = ((Part(self.store, piece.part), piece) for piece in self.slices)
        table = np.unique(
            np.concatenate([digests_of(*load_documents(part.tokens, part.entries(it))) for part, it in parts])
        )
        write_array(locate(self.target), table.dtype, table.shape, [table])
        return len(table)
