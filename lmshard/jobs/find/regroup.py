"""Bring together what one record became, where that may lie anywhere in its split.

`best-fit` scatters the pieces of a long document, and --per-turn makes several documents of a record. So the index is
sorted by origin, in parts, and each search task takes one range of origins from every part.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from msgspec import Struct

from lmshard.format.arrays import own_array
from lmshard.format.keys import differs_from_previous
from lmshard.format.layout import Array
from lmshard.format.manifest import Manifest
from lmshard.format.writing import write_array
from lmshard.jobs.find.documents import PIECE, read_pieces
from lmshard.jobs.find.searched import Searched
from lmshard.read.dataset import Dataset
from lmshard.read.split import Split
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.task import Report
from lmshard.runner.workspace import PARTS
from lmshard.storage import Location, locate
from lmshard.storage.remote.array import sorted_between

_PART_ENTRIES = 1 << 22
_SAMPLES_A_TASK = 16
_ENTRY_TOKENS = 64  # counted for each entry, so that a task of tiny documents holds few enough of them
_ORIGIN_END = (1 << 63) - 1


def is_scattered(manifest: Manifest) -> bool:
    return _has_scattered_pieces(manifest) or has_turns(manifest)


def has_unknown_joins(manifest: Manifest) -> bool:
    """Whether the index may fail to say which of a record's documents a piece continues."""
    return _has_scattered_pieces(manifest) and has_turns(manifest)


def has_turns(manifest: Manifest) -> bool:
    return bool(manifest["accounting"].get("extra_documents"))


def _has_scattered_pieces(manifest: Manifest) -> bool:
    packing = manifest["packing"]
    return packing is not None and packing["strategy"] == "best-fit" and packing["split_documents"] > 0


class SortIndex(Struct, frozen=True):
    searched: Searched
    folder: str
    split: str
    first: int  # entry
    last: int
    sample_tokens: int

    def run(self, report: Report) -> list[int]:
        """Writes the part, and returns the origin of every so many tokens."""
        dataset = self.searched.dataset
        pieces = read_pieces(dataset, dataset.split(self.split), self.first, self.last)
        weights = np.cumsum(pieces["end"] - pieces["start"] + _ENTRY_TOKENS)
        sampled = weights.searchsorted(np.arange(0, weights[-1], self.sample_tokens))
        in_order = pieces[np.argsort(pieces["origin"], kind="stable")]
        write_array(_part(self.folder, self.split, self.first), PIECE, in_order.shape, [in_order])
        return list(pieces["origin"][sampled].tolist())


class OriginRange(Struct, frozen=True, tag=True):
    """The documents of a split whose origins lie in [start, stop)."""

    split: str
    start: int
    stop: int
    folder: str
    part_entries: int

    def pieces(self, dataset: Dataset) -> Iterator[Array]:
        """As `TokenRange.pieces`."""
        split = dataset.split(self.split)
        chosen = []
        for first, last in _part_edges(split, self.part_entries):
            part = own_array(_part(self.folder, self.split, first), PIECE, last - first)
            _, some = sorted_between(part, "origin", self.start, self.stop)
            if len(some):
                chosen.append(some.copy())
        if not chosen:
            return
        pieces = np.concatenate(chosen)
        manifest = dataset.require_manifest("searching")
        order = "offset" if _has_scattered_pieces(manifest) else "start"
        pieces = pieces[np.lexsort((pieces[order], pieces["origin"]))]
        if not has_unknown_joins(manifest):
            yield pieces
            return
        records = np.split(pieces, np.flatnonzero(differs_from_previous(pieces["origin"]))[1:])
        yield np.concatenate([_every_join(split, record) for record in records])


def origin_ranges(searched: Searched, task_tokens: int, stages: Stages) -> list[tuple[OriginRange, int]]:
    """Sort the index. Each range comes with about how many tokens it holds."""
    dataset, folder = searched.dataset, str(stages.workspace.folder)
    sample_tokens = max(1, task_tokens // _SAMPLES_A_TASK)
    part_entries = min(_PART_ENTRIES, task_tokens)
    works = [
        SortIndex(searched, folder, name, first, last, sample_tokens)
        for name in dataset.splits
        for first, last in _part_edges(dataset.split(name), part_entries)
    ]
    is_little = sum(work.last - work.first for work in works) <= _PART_ENTRIES  # done sooner than a worker would start
    assignments = [Assignment(work, (work.last - work.first) * PIECE.itemsize, here=is_little) for work in works]
    samples: dict[str, list[int]] = defaultdict(list)
    for number, sample in enumerate(stages.run("sort", assignments, list[int])):
        samples[works[number].split] += sample

    ranges = []
    for name, sample in samples.items():
        edges = sorted({0, *sorted(sample)[_SAMPLES_A_TASK::_SAMPLES_A_TASK], _ORIGIN_END})
        tokens = len(dataset.tokens(name)) // (len(edges) - 1)
        ranges += [(OriginRange(name, start, stop, folder, part_entries), tokens) for start, stop in pairwise(edges)]
    return ranges


def _part_edges(split: Split, part_entries: int) -> Iterator[tuple[int, int]]:
    return pairwise([*range(0, len(split.index), part_entries), len(split.index)])


def _part(folder: str, split: str, first: int) -> Location:
    return locate(folder) / PARTS / f"index-{split}-{first}"


def _every_join(split: Split, pieces: Array) -> Array:
    """Documents in which each piece of one record follows each piece that it might follow.

    A conversation's documents mostly begin alike, and then these are its true documents.
    """
    if not pieces["offset"].any():
        return pieces
    ending_at: dict[int, list[int]] = defaultdict(list)  # the pieces' numbers, by their place in a document
    starting_at: dict[int, list[int]] = defaultdict(list)
    seen = set()
    for number, (_, start, end, offset) in enumerate(pieces.tolist()):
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
