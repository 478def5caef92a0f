"""Read a dataset as a search needs it: whole documents, in batches.

The index lists pieces, since packing may cut a document. Usually a document's pieces follow each other, and a task
takes a `TokenRange`. But `best-fit` scatters them, and --per-turn or a selection may give one record several documents.
Then the index is first sorted by origin, in parts, and a task takes one `OriginRange` from every part.

--where is tested as the index is read, since the fields lie in its order. Each piece carries the outcome.

A `Matcher` turns each batch into hits. There is one for --text and one for --overlap.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format.columns import PART, TOKENS, TRAINED_TOKENS
from lmshard.format.layout import Array, differs_from_previous, origins_of
from lmshard.format.manifest import Manifest, state_with_checksum
from lmshard.format.recipe import tokenize_recipe
from lmshard.format.writing import own_array, write_array
from lmshard.jobs.copying import copy_ranges
from lmshard.jobs.find.decoder import BatchDecoder
from lmshard.read.dataset import Dataset
from lmshard.read.split import Split
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.workspace import PARTS, Report
from lmshard.storage import Location, locate
from lmshard.storage.arrays import sorted_between

# A document, or a piece of one. `start` and `end` count from the split's start. `passes` is 0 if --where fails.
_PIECE = np.dtype([(name, "<i8") for name in ("origin", "start", "end", "offset", "passes")])
_ENTRIES_AT_ONCE = 1 << 16
_BATCH_TOKENS = 1 << 18  # with its text, a batch stays in the CPU's cache
_PART_ENTRIES = 1 << 22
_SAMPLES_A_TASK = 16
_ENTRY_TOKENS = 64  # counted for each entry, so that a task of tiny documents holds few enough of them
_ORIGIN_END = (1 << 63) - 1
_TRIAL_ENTRIES = 1000
CONTEXT_CHARACTERS = 50
_MATCH_CHARACTERS = 200

Matched = dict[str, int | list[int]]  # the keys of a hit's line that say what matched


class Searched(Struct, frozen=True):
    """How a task finds the dataset. Each process opens it, and builds its decoder, once."""

    path: str
    checksum: str  # of the manifest
    run: str  # so that a worker which outlives a search, as Ray's do, keeps no maps for the next
    where: str | None = None

    @property
    def dataset(self) -> Dataset:
        return _open(self)

    @property
    def manifest(self) -> Manifest:
        return self.dataset.require_manifest("searching")

    @property
    def decoder(self) -> BatchDecoder:
        return _decoder(self)


@functools.lru_cache(maxsize=1)
def _open(searched: Searched) -> Dataset:
    """As it was when the search began. An append since then does no harm."""
    dataset = Dataset(searched.path)
    planned = state_with_checksum(dataset.require_manifest("searching"), searched.checksum)
    if planned is None:
        raise LmshardError(f"{dataset.location} changed while it was being searched. Run the command again.")
    return dataset.as_it_was(planned["fingerprint"])


def require_testable(dataset: Dataset, where: str) -> None:
    """Raises before any work if the dataset lacks a field, or its first documents show that a test does not fit."""
    named = {found.path[0] for found in dataset.fields.require_condition(where).values()}
    if (sizes := named & {TOKENS, TRAINED_TOKENS}) and dataset.packing and dataset.packing["split_documents"]:
        raise LmshardError(
            f"Packing has split documents of {dataset.location}, so there {min(sizes)} counts a piece, and not its "
            "document. Search the dataset that was packed: its list serves for both."
        )
    split = dataset.split(dataset.splits[0])
    dataset.fields.passing(split, 0, min(_TRIAL_ENTRIES, len(split.index)), where)


@functools.lru_cache(maxsize=1)
def _decoder(searched: Searched) -> BatchDecoder:
    return BatchDecoder(searched.dataset.tokenizer, searched.manifest["tokenizer"]["vocab_size"])


class DocumentBatch(NamedTuple):
    """Documents laid end to end. With --per-turn several have one origin, and those are in one batch."""

    tokens: Array
    edges: Array  # where each document begins, and where the last one ends
    origins: Array  # distinct; each is a file's number and a row, in one integer
    origin_indices: Array  # for each document, its index in `origins`

    def document(self, number: int) -> Array:
        return self.tokens[self.edges[number] : self.edges[number + 1]]


class Excerpt(Struct, frozen=True):
    before: str
    match: str
    after: str

    @classmethod
    def of(cls, text: str, start: int, end: int) -> "Excerpt":
        if end - start > _MATCH_CHARACTERS:  # what follows the part that is shown is no context
            end = start + _MATCH_CHARACTERS
            after = ""
        else:
            after = text[end : end + CONTEXT_CHARACTERS]
        return cls(text[max(0, start - CONTEXT_CHARACTERS) : start], text[start:end], after)


class FirstPiece(Struct, frozen=True):
    """Where a document's first piece lies in its split, for an excerpt that may never be wanted."""

    start: int
    end: int


class Hit(NamedTuple):
    origin: int
    matched: Matched
    excerpt: Excerpt | FirstPiece | None


def all_as_hits(pieces: Array, excerpts: int) -> list[Hit]:
    """A hit for each origin, without reading a token."""
    firsts = pieces[differs_from_previous(pieces["origin"])][["origin", "start", "end"]].tolist()
    return [
        Hit(origin, {}, FirstPiece(start, end) if number < excerpts else None)
        for number, (origin, start, end) in enumerate(firsts)
    ]


class Matcher(Protocol):
    """Serves one task."""

    def find(self, batch: DocumentBatch, excerpts: int) -> list[Hit]:
        """A hit for each origin that matches, in order. The first so many have an excerpt."""

    def save_tally(self, file: Location) -> None:
        """Write how often each thing that is looked for was found."""


def batches_of(searched: Searched, split: Split, pieces: Array) -> Iterator[DocumentBatch]:
    """`pieces` hold whole documents, each in order, and those of one origin are neighbours."""
    if not len(pieces):
        return
    if has_unknown_joins(searched.manifest):
        records = np.split(pieces, np.flatnonzero(differs_from_previous(pieces["origin"]))[1:])
        pieces = np.concatenate([_every_join(split, record) for record in records])
    lengths = pieces["end"] - pieces["start"]
    origin_starts = np.flatnonzero(differs_from_previous(pieces["origin"]))
    tokens_before = (np.cumsum(lengths) - lengths)[origin_starts]
    batch_starts = origin_starts[differs_from_previous(tokens_before // _BATCH_TOKENS)]
    shard_edges = np.array(split.tokens.edges)
    for first, last in pairwise([*batch_starts.tolist(), len(pieces)]):
        split.require_unchanged()
        yield _batch(split, shard_edges, pieces[first:last])


def _batch(split: Split, shard_edges: Array, pieces: Array) -> DocumentBatch:
    lengths = pieces["end"] - pieces["start"]
    begins_document = pieces["offset"] == 0
    edges = np.append((np.cumsum(lengths) - lengths)[begins_document], lengths.sum())
    origins = pieces["origin"][begins_document]
    is_new = differs_from_previous(origins)
    return DocumentBatch(_tokens_of(split, shard_edges, pieces), edges, origins[is_new], np.cumsum(is_new) - 1)


def _tokens_of(split: Split, shard_edges: Array, pieces: Array) -> Array:
    shards = shard_edges.searchsorted(pieces["start"], "right") - 1
    used, which = np.unique(shards, return_inverse=True)
    shifts = shard_edges[shards]
    starts, ends = pieces["start"] - shifts, pieces["end"] - shifts
    if len(used) == 1 and (starts[1:] == ends[:-1]).all():  # as is usual, and needs no copy
        return split.tokens.part(int(used[0]), int(starts[0]), int(ends[-1]))
    arrays = [split.tokens.unread(shard) for shard in used.tolist()]
    return np.concatenate(list(copy_ranges(arrays, which, starts, ends)))


class TokenRange(Struct, frozen=True, tag=True):
    """The documents that begin among tokens [start, stop) of a split in which each one's pieces follow each other."""

    split: str
    start: int
    stop: int

    def pieces(self, searched: Searched) -> Iterator[Array]:
        """Each array holds whole documents. The pieces of one origin are neighbours, and all pass or all fail."""
        split = searched.dataset.split(self.split)
        first = _next_document(split, first_entry_from(split, self.start))
        last = _next_document(split, first_entry_from(split, self.stop))
        while first < last:
            end = _next_document(split, min(last, first + _ENTRIES_AT_ONCE))
            yield _passing_together(_read_pieces(searched, split, first, end))
            first = end


def first_entry_from(split: Split, token: int) -> int:
    """The number of the first entry that begins at this token or later."""
    for shard, within, _ in split.tokens.spans(token, token + 1):
        return split.index.edges[shard] + sorted_between(split.index.unread(shard), "start", within, within)[0]
    return len(split.index)


def _next_document(split: Split, entry: int) -> int:
    """The first entry from this one on that is not the rest of an earlier document."""
    if "offset" not in (split.index.dtype.names or ()):
        return entry
    while entry < len(split.index) and split.index[entry : entry + 1]["offset"][0]:
        entry += 1
    return entry


def _read_pieces(searched: Searched, split: Split, first: int, last: int) -> Array:
    dataset, entries = searched.dataset, split.entries(first, last)
    pieces = np.zeros(len(entries), _PIECE)
    dataset.require_listed(entries)
    pieces["origin"] = origins_of(entries)
    pieces["start"] = entries["start"]
    pieces["end"] = entries["end"]
    if dataset.packing:
        pieces["offset"] = entries["offset"]
    pieces["passes"] = dataset.fields.passing(split, first, last, searched.where) if searched.where else True
    return pieces


def _passing_together(pieces: Array) -> Array:
    """A record is excluded whole, so it meets the condition if any of its documents does."""
    if not pieces["passes"].all():
        starts = np.flatnonzero(differs_from_previous(pieces["origin"]))
        any_passes = np.maximum.reduceat(pieces["passes"], starts)
        pieces["passes"] = np.repeat(any_passes, np.diff(starts, append=len(pieces)))
    return pieces


def is_scattered(manifest: Manifest) -> bool:
    return _has_scattered_pieces(manifest) or _may_share_origins(manifest)


def has_unknown_joins(manifest: Manifest) -> bool:
    """Whether the index may fail to say which of a record's documents a piece continues."""
    return _has_scattered_pieces(manifest) and _may_share_origins(manifest)


def has_turns(manifest: Manifest) -> bool:
    return _may_share_origins(manifest) and tokenize_recipe(manifest["options"]).per_turn


def _may_share_origins(manifest: Manifest) -> bool:
    """A selection counts only its own repeats, and not those of its parents or what two parts have in common."""
    return bool(manifest["accounting"].get("extra_documents")) or PART in manifest.get("fields", {})


def _has_scattered_pieces(manifest: Manifest) -> bool:
    packing = manifest["packing"]
    return packing is not None and packing["strategy"] == "best-fit" and packing["split_documents"] > 0


class OriginRange(Struct, frozen=True, tag=True):
    """The documents of a split whose origins lie in [start, stop)."""

    split: str
    start: int
    stop: int
    folder: str
    part_entries: int

    def pieces(self, searched: Searched) -> Iterator[Array]:
        """As `TokenRange.pieces`."""
        split = searched.dataset.split(self.split)
        chosen = []
        for first, last in _part_edges(split, self.part_entries):
            part = own_array(_part(self.folder, self.split, first), _PIECE, last - first)
            _, some = sorted_between(part, "origin", self.start, self.stop)
            if len(some):
                chosen.append(some.copy())
        if not chosen:
            return
        pieces = np.concatenate(chosen)
        order = "offset" if _has_scattered_pieces(searched.manifest) else "start"
        yield _passing_together(pieces[np.lexsort((pieces[order], pieces["origin"]))])


def origin_ranges(
    searched: Searched, folder: str, task_tokens: int, stages: Stages, stage: str
) -> list[tuple[OriginRange, int]]:
    """Sort the index. Each range comes with about how many tokens it holds."""
    dataset = searched.dataset
    sample_tokens = max(1, task_tokens // _SAMPLES_A_TASK)
    part_entries = min(_PART_ENTRIES, task_tokens)
    sorts = [
        SortIndex(searched, folder, name, first, last, sample_tokens)
        for name in dataset.splits
        for first, last in _part_edges(dataset.split(name), part_entries)
    ]
    is_small = sum(sort.last - sort.first for sort in sorts) <= _PART_ENTRIES  # done sooner than a worker would start
    assignments = [Assignment(sort, (sort.last - sort.first) * _PIECE.itemsize, here=is_small) for sort in sorts]
    samples: dict[str, list[int]] = defaultdict(list)
    for number, sample in enumerate(stages.run(stage, assignments, list[int])):
        samples[sorts[number].split] += sample

    ranges = []
    for name, sample in samples.items():
        edges = sorted({0, *sorted(sample)[_SAMPLES_A_TASK::_SAMPLES_A_TASK], _ORIGIN_END})
        tokens = len(dataset.tokens(name)) // (len(edges) - 1)
        ranges += [(OriginRange(name, start, stop, folder, part_entries), tokens) for start, stop in pairwise(edges)]
    return ranges


class SortIndex(Struct, frozen=True):
    searched: Searched
    folder: str
    split: str
    first: int  # entry
    last: int
    sample_tokens: int

    def run(self, report: Report) -> list[int]:
        """Writes the part, and returns the origin of every so many tokens."""
        pieces = _read_pieces(self.searched, self.searched.dataset.split(self.split), self.first, self.last)
        weights = np.cumsum(pieces["end"] - pieces["start"] + _ENTRY_TOKENS)
        sampled = weights.searchsorted(np.arange(0, weights[-1], self.sample_tokens))
        in_order = pieces[np.argsort(pieces["origin"], kind="stable")]
        write_array(_part(self.folder, self.split, self.first), _PIECE, in_order.shape, [in_order])
        return list(pieces["origin"][sampled].tolist())


def _part_edges(split: Split, part_entries: int) -> Iterator[tuple[int, int]]:
    return pairwise([*range(0, len(split.index), part_entries), len(split.index)])


def _part(folder: str, split: str, first: int) -> Location:
    return locate(folder) / PARTS / f"index-{split}-{first}"


def _every_join(split: Split, pieces: Array) -> Array:
    """Documents in which each piece of one record follows each piece that it might follow.

    A selection's copies are equal, and a conversation's documents mostly begin alike. Then these are the true ones.
    """
    if not pieces["offset"].any():
        return pieces
    ending_at: dict[int, list[int]] = defaultdict(list)  # the pieces' numbers, by their offset in a document
    starting_at: dict[int, list[int]] = defaultdict(list)
    seen = set()
    for number, (_, start, end, offset, _) in enumerate(pieces.tolist()):
        content = (offset, split.tokens[start:end].tobytes())
        if content not in seen:
            seen.add(content)
            starting_at[offset].append(number)
            ending_at[offset + end - start].append(number)
    offsets = pieces["offset"].tolist()
    ends = (pieces["offset"] + pieces["end"] - pieces["start"]).tolist()

    def completed(chain: list[int]) -> tuple[int, ...]:
        while offsets[chain[0]]:
            chain.insert(0, ending_at[offsets[chain[0]]][0])
        while ends[chain[-1]] in starting_at:
            chain.append(starting_at[ends[chain[-1]]][0])
        return tuple(chain)

    chains = {completed([number]) for number in starting_at[0]}
    for offset, following in starting_at.items():
        chains |= {completed([before, after]) for before in ending_at[offset] for after in following}
    return pieces[[number for chain in sorted(chains) for number in chain]]
