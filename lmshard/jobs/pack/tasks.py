"""The tasks of packing: plan the rows of a group of documents, and write a shard of rows.

A group's plan is a file of pieces, each with its offset in the rows and in the source. A shard's task reads the plans
of the groups that reach into it.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format.columns import TOKENS, Types
from lmshard.format.layout import FIELDS, PACKED_INDEX, Array
from lmshard.format.manifest import NO_TOKENIZER, Manifest, state_with_checksum
from lmshard.format.recipe import PackRecipe, TokenizeRecipe
from lmshard.format.writing import own_array, write_array
from lmshard.jobs.copying import ExcludedFile, copy_ranges
from lmshard.jobs.dataset import Chunked, Written, finished_file, write_shard
from lmshard.jobs.pack.placement import Placement, RowShape, kept_lengths, place
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import Excluded
from lmshard.read.foreign import require_token_ids
from lmshard.read.order import derive_key
from lmshard.read.split import Split
from lmshard.read.stream import Stream
from lmshard.runner.workspace import PARTS, Report
from lmshard.storage import locate
from lmshard.storage.arrays import Items, sorted_between

_COPY_PIECES = 1 << 16
# A piece's index entry, where it begins in the token stream that it is copied from, and its document's number there.
_PIECE = np.dtype([*PACKED_INDEX.descr, ("source", "<i8"), ("document", "<i8")])


class SplitReference(Struct, frozen=True):
    """How a task finds the documents to pack."""

    path: str
    checksum: str  # of the manifest
    split: str

    def open(self) -> Split:
        return _open(self.path, self.checksum).split(self.split)


@functools.lru_cache(maxsize=1)
def _open(path: str, checksum: str) -> Dataset:
    dataset = Dataset(path)
    source_as_planned(dataset, checksum)
    return dataset


def source_as_planned(dataset: Dataset, checksum: str) -> Manifest:
    """An append to the source does no harm: its documents keep their numbers."""
    source = state_with_checksum(source_manifest(dataset), checksum)
    if source is None:
        raise LmshardError(f"{dataset.location} changed while it was being packed. Pack again with --overwrite.")
    return source


class Group(Struct):
    """What planning made of some documents. The pieces themselves are in the part of this name."""

    name: str
    pieces: int
    size: int
    packed_tokens: int
    losses: dict[str, int]


class TrainedLoss(NamedTuple):
    """Of some documents."""

    lost: int  # trained tokens that are cut or dropped for their document's length
    excluded: int  # trained tokens
    longest: int  # document that is not excluded


class PlanGroup(Struct, frozen=True):
    source: SplitReference
    first: int  # document
    last: int
    recipe: PackRecipe
    folder: str
    origin: int = 0  # how many of the split's tokens before this group are in none of this run's rows
    excluded: ExcludedFile | None = None

    def preview(self, excluded: Excluded | None) -> Group:
        """The result of `run`, with nothing written."""
        return self._group(self._place(self._entries(), excluded))

    def excluded_tokens(self, excluded: Excluded) -> int:
        entries = self._entries()
        return int((entries["end"] - entries["start"])[excluded.holds(entries)].sum())

    def trained_loss(self, excluded: Excluded | None) -> TrainedLoss:
        """Without the cost of placing the documents."""
        entries = self._entries()
        return self._trained_loss(entries, _are_excluded(entries, excluded))

    def run(self, report: Report) -> Group:
        entries = self._entries()
        placement = self._place(entries, self.excluded.read() if self.excluded else None)
        group = self._group(placement)
        pieces = np.empty(group.pieces, _PIECE)
        pieces["start"] = placement.starts
        pieces["end"] = placement.starts + placement.lengths
        pieces["file"] = entries["file"][placement.documents]
        pieces["row"] = entries["row"][placement.documents]
        pieces["offset"] = placement.offsets
        pieces["source"] = entries["start"][placement.documents] + placement.offsets
        pieces["document"] = self.first + placement.documents
        write_array(locate(self.folder) / PARTS / group.name, _PIECE, pieces.shape, [pieces])
        report(0, group.packed_tokens)
        return group

    def _entries(self) -> Array:
        split = self.source.open()
        entries = split.entries(self.first, self.last)
        for number, _, _ in split.index.spans(self.first, self.last):
            split.index.release(number)  # or the index of every group so far would stay resident
        return entries

    def _trained_loss(self, entries: Array, is_excluded: Array) -> TrainedLoss:
        """The mask is read only where tokens are left out."""
        starts, ends = entries["start"], entries["end"]
        kept = kept_lengths(ends - starts, _first_trained(entries), self.recipe.seq_len, self.recipe.overlong)
        loses = (starts + kept < ends) & ~is_excluded
        mask = self.source.open().mask
        return TrainedLoss(
            lost=_count_trained(mask, starts[loses] + kept[loses], ends[loses]),
            excluded=_count_trained(mask, starts[is_excluded], ends[is_excluded]),
            longest=int((ends - starts).max(where=~is_excluded, initial=0)),
        )

    def _place(self, entries: Array, excluded: Excluded | None) -> Placement:
        recipe = self.recipe
        lengths = entries["end"] - entries["start"]
        key = derive_key(recipe.seed, self.source.split, self.first)
        before = int(entries["start"][0]) - self.origin
        is_excluded = _are_excluded(entries, excluded)
        kept = np.where(is_excluded, 0, lengths)  # a document of no tokens gets no piece
        shape = RowShape(recipe.seq_len, recipe.align, recipe.max_docs_per_row)
        placement = place(kept, _first_trained(entries), shape, recipe.strategy, recipe.overlong, key, before)
        trained = self._trained_loss(entries, is_excluded)
        placement.losses.update(
            trained_tokens=trained.lost + trained.excluded,
            excluded_documents=int(np.count_nonzero(lengths[is_excluded])),
            excluded_tokens=int(lengths[is_excluded].sum()),
            empty_documents=int(np.count_nonzero(lengths == 0)),
        )
        return placement

    def _group(self, placement: Placement) -> Group:
        return Group(
            name=f"plan-{self.source.split}-{self.first}",
            pieces=len(placement.starts),
            size=placement.size,
            packed_tokens=int(placement.lengths.sum()),
            losses=dict(placement.losses),
        )


def _first_trained(entries: Array) -> Array | None:
    return entries["first_trained"] if "first_trained" in (entries.dtype.names or ()) else None


def _are_excluded(entries: Array, excluded: Excluded | None) -> Array:
    return excluded.holds(entries) if excluded else np.zeros(len(entries), bool)


def _count_trained(mask: Stream | None, starts: Array, ends: Array) -> int:
    """In these ranges of a split, each of which lies within a document."""
    if mask is None or not len(starts):
        return int((ends - starts).sum())
    chunks = _padded(mask, starts, ends - starts, gaps=np.zeros_like(starts), padding=0)
    return sum(int(np.count_nonzero(chunk)) for chunk in chunks)


class CountExcluded(Struct, frozen=True):
    group: PlanGroup

    def run(self, report: Report) -> int:
        assert self.group.excluded
        return self.group.excluded_tokens(self.group.excluded.read())


class GroupInShard(NamedTuple):
    name: str
    pieces: int
    start: int  # of its rows, counted from the shard's start; negative if it began in an earlier shard


class WriteRows(Struct, frozen=True):
    source: SplitReference
    folder: str
    task: int
    groups: list[GroupInShard]
    rows: int
    seq_len: int
    pad_id: int
    dtype: str
    types: Types  # of the source's fields

    def run(self, report: Report) -> Written:
        """A shard may hold tens of millions of pieces, so each of its files is written group by group."""
        split = self.source.open()
        size = self.rows * self.seq_len
        pieces_of = functools.lru_cache(maxsize=2)(self._pieces)  # most shards have one or two groups, read once
        group_ends = [*(group.start for group in self.groups[1:]), size]

        def batches() -> Iterator[tuple[Array, Array]]:
            """Some pieces, placed within the shard, and the padding that follows each."""
            for group, end in zip(self.groups, group_ends):
                pieces = pieces_of(group)
                for at in range(0, len(pieces), _COPY_PIECES):
                    some = pieces[at : at + _COPY_PIECES + 1].copy()  # with the first of the next batch
                    some["start"] += group.start
                    some["end"] += group.start
                    gaps = np.append(some["start"][1:], end) - some["end"]
                    yield some[:_COPY_PIECES], gaps[:_COPY_PIECES]

        def copy(stream: Stream, padding: int) -> Iterator[Array]:
            for pieces, gaps in batches():
                yield from _padded(stream, pieces["source"], pieces["end"] - pieces["start"], gaps, padding)

        dtype = np.dtype(self.dtype)
        tokens = (self._converted(chunk, dtype) for chunk in copy(split.tokens, self.pad_id))
        entries = (pieces[list(PACKED_INDEX.names or ())].astype(PACKED_INDEX) for pieces, _ in batches())
        written = write_shard(
            locate(self.folder),
            self.task,
            tokens=Chunked(dtype, (self.rows, self.seq_len), tokens),
            index=Chunked(PACKED_INDEX, (sum(len(pieces_of(group)) for group in self.groups),), entries),
            masks=None if split.mask is None else copy(split.mask, 0),
        )
        if self.types:
            written.fields = self._write_fields(map(pieces_of, self.groups))
        report(0, size)
        return written

    def _write_fields(self, groups: Iterator[Array]) -> str:
        from lmshard.format.tables import integers, schema_of
        from lmshard.jobs.fields import columns_of, write_fields

        dataset, split = _open(self.source.path, self.source.checksum), self.source.open()
        columns = columns_of(self.types)

        def tables() -> Iterator[Any]:
            for pieces in groups:
                lengths = pieces["end"] - pieces["start"]
                for table in dataset.fields.take(split, pieces["document"], list(columns)):
                    tokens, lengths = integers(lengths[: len(table)]), lengths[len(table) :]
                    yield table.set_column(list(columns).index(TOKENS), TOKENS, tokens).cast(schema_of(columns))

        return write_fields(finished_file(locate(self.folder), FIELDS, self.task), self.types, tables())

    def _converted(self, tokens: Array, dtype: np.dtype[Any]) -> Array:
        """Another trainer's files may have another type."""
        if tokens.dtype != dtype:
            require_token_ids(tokens, self.source.path)
        return tokens.astype(dtype, copy=False)

    def _pieces(self, group: GroupInShard) -> Array:
        """Those of a group that lie in this shard."""
        pieces = own_array(locate(self.folder) / PARTS / group.name, _PIECE, group.pieces)
        return sorted_between(pieces, "start", -group.start, self.rows * self.seq_len - group.start)[1]


def _padded(stream: Stream, starts: Array, lengths: Array, gaps: Array, padding: int) -> Iterator[Array]:
    """Each piece of the stream, followed by its gap, which is copied from an array of padding."""
    edges = np.array(stream.edges)
    shards = edges.searchsorted(starts, "right") - 1
    used, which = np.unique(shards, return_inverse=True)
    arrays: list[Items] = [*map(stream.unread, used.tolist()), np.full(gaps.max(), padding, stream.dtype)]
    within_shard = starts - edges[shards]
    ranges = np.empty((2 * len(starts), 3), np.int64)  # array, start and end
    ranges[0::2] = np.column_stack([which, within_shard, within_shard + lengths])
    ranges[1::2] = np.column_stack([np.full_like(gaps, len(used)), np.zeros_like(gaps), gaps])
    not_empty = ranges[ranges[:, 2] > ranges[:, 1]]
    return copy_ranges(arrays, *not_empty.T)


# The dataset that is packed, as a manifest. One that has none, but has documents, is described as if it had.


def source_manifest(dataset: Dataset) -> Manifest:
    if dataset.manifest:
        return dataset.manifest
    split = dataset.split("train")
    split.require_index("packing")
    tokens, documents = len(split.tokens), len(split.index)
    is_narrow = dataset.dtype.itemsize <= 2
    dtype = "uint16" if is_narrow else "uint32"
    return {
        "format": "lmshard",
        "format_version": 1,
        "written_by": "",
        "fingerprint": dataset.fingerprint,
        "checksum": dataset.fingerprint,
        "kind": "text",
        "dtype": dtype,
        "options": _as_token_records(dtype, tokens).stored(),
        "tokenizer": {
            "name": NO_TOKENIZER,
            "fingerprint": NO_TOKENIZER,
            "vocab_size": int(np.iinfo(np.uint16 if is_narrow else np.int32).max) + 1,
            "special_tokens": {},
            "pad_id": 0,
            "bos_id": None,
            "eos_id": None,
        },
        "engine": {"name": NO_TOKENIZER, "fallback": None},
        "inputs": dataset.inputs,
        "accounting": {"records": documents, "documents": documents, "tokens": tokens, "skipped": {}, "notes": {}},
        "packing": None,
        "choice": None,
        "files": {},
        "shards": [
            {"number": 1, "tokens": tokens, "padding": 0, "trained": tokens, "documents": documents, "checksums": {}}
        ],
    }


def named_pad_id(token: str, dataset: Dataset) -> int:
    """The id of --pad-token. Where there is no tokenizer, it is given as a number."""
    if dataset.has_tokenizer:
        found: int | None = dataset.tokenizer.token_to_id(token)
        if found is None:
            raise LmshardError(f"{token!r} is no token of this tokenizer. Name one of its tokens with --pad-token.")
        return found
    most = min(np.iinfo(dataset.dtype).max, np.iinfo(np.int32).max)
    if not (token.isdecimal() and int(token) <= most):
        raise LmshardError(f"{dataset.location} names no tokenizer. Give --pad-token as an id, from 0 to {most}.")
    return int(token)


def _as_token_records(dtype: str, tokens: int) -> TokenizeRecipe:
    return TokenizeRecipe(
        kind="tokens",
        tokenizer=NO_TOKENIZER,
        dtype=dtype,
        text_field=None,
        format=None,
        encoding=None,
        separator=None,
        special_tokens="text",
        shard_tokens=tokens,
        val_tokens=0,
        val_from="sample",
        skip_docs=0,
        max_docs=None,
        max_tokens=None,
        shuffle=False,
        seed=0,
        val_inputs=0,
        bos_id=None,
        eos_id=None,
    )
