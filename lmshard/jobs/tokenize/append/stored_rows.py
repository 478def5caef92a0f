"""Find a few of the documents that a dataset has of one input, at a cost that does not grow with the dataset.

Each run, the first or an append, has a stretch of the training split. Unshuffled, it is sorted by file and row, and
binary search finds any input. Shuffled, the start of its index is a fair sample of all its inputs.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np

from lmshard.format.layout import Array
from lmshard.format.recipe import TokenizeRecipe
from lmshard.read.dataset import Dataset, Document, Documents
from lmshard.read.split import Split

_SHORT_LOOK = 1 << 12  # entries of a shuffled run's index: 128 kB for text
_LONG_LOOK = 1 << 18
_ENOUGH_IN_A_SHORT_LOOK = 32  # documents of one input, so that the lowest rows lie near its start
_LOOKS_KEPT = 64
_SAMPLES_KEPT = 1024


class StoredSample(NamedTuple):
    documents: list[Document]  # by row
    knows_all: bool  # whether it was drawn from all the documents that the input gave
    is_all: bool  # whether it holds every one of them


class _Found(NamedTuple):
    """The documents of one input in one split, as their numbers there, by row."""

    documents: Documents
    numbers: Sequence[int]


class _Look:
    """Some entries of an index, sorted by file and row."""

    def __init__(self, split: Split, numbers: range) -> None:
        entries = split.entries(numbers.start, numbers.stop)
        order = np.lexsort((entries["row"], entries["file"]))
        self._files = entries["file"][order]
        self._numbers = order + numbers.start

    def numbers_of(self, place: int) -> list[int]:
        start, stop = self._files.searchsorted([place, place + 1])
        return list(self._numbers[start:stop].tolist())


class StoredRows:
    """An input is given by its place in the manifest."""

    def __init__(self, dataset: Dataset, recipe: TokenizeRecipe) -> None:
        manifest = dataset.require_manifest("appending")
        self._recipe = recipe
        self._train = dataset.open_split("train", scattered=True)
        self._val = dataset.open_split("val", scattered=True)
        self._train_documents = Documents(self._train, dataset.sources)
        self._val_documents = Documents(self._val, dataset.sources)
        earlier = manifest.get("earlier", [])
        self._input_ends = [version["inputs"] for version in earlier]
        shard_edges = self._train.index.edges
        run_ends = [shard_edges[version["shards"] - len(self._val.shards)] for version in earlier]
        self._run_edges = [0, *run_ends, shard_edges[-1]]
        self._look = lru_cache(_LOOKS_KEPT)(partial(_Look, self._train))
        self.first = lru_cache(_SAMPLES_KEPT)(self._first)

    def _first(self, place: int, count: int) -> StoredSample:
        """The documents of the lowest rows that can be found."""
        found, knows_all = self._find(place, is_short=True)
        documents = [each.documents[number] for each in found for number in each.numbers[:count]]
        return _sample(sorted(documents, key=_row)[:count], found, knows_all)

    def spread(self, place: int, count: int) -> StoredSample:
        """About so many from each split, evenly spaced from the first to the last that can be found."""
        found, knows_all = self._find(place, is_short=False)
        documents = []
        for each in found:
            steps = np.linspace(0, len(each.numbers) - 1, min(count, len(each.numbers))).round().astype(int)
            documents += [each.documents[each.numbers[step]] for step in steps.tolist()]
        return _sample(sorted(documents, key=_row), found, knows_all)

    def is_in_validation(self, tokens: Array) -> bool:
        alike = np.flatnonzero(self._val_lengths == len(tokens)).tolist()
        return any(np.array_equal(self._val_documents[number].tokens, tokens) for number in alike)

    def _find(self, place: int, is_short: bool) -> tuple[list[_Found], bool]:
        run = bisect_right(self._input_ends, place)
        stretch = range(self._run_edges[run], self._run_edges[run + 1])
        numbers: Sequence[int]
        if self._recipe.shuffle:
            numbers, knows_all = self._look_for(place, stretch, is_short)
        else:
            start = bisect_left(stretch, place, key=self._file_of)
            numbers = stretch[start : bisect_right(stretch, place, start, key=self._file_of)]
            knows_all = True
        found = [_Found(self._train_documents, numbers)]
        if run == 0:
            found.append(_Found(self._val_documents, self._val_look.numbers_of(place)))
            recipe = self._recipe
            if recipe.skip_docs or recipe.max_docs is not None or recipe.max_tokens is not None:
                knows_all = False
        return found, knows_all

    def _file_of(self, number: int) -> int:
        ((shard, at, _),) = self._train.index.spans(number, number + 1)
        return int(self._train.index.part(shard, at, at + 1)["file"][0])

    def _look_for(self, place: int, stretch: range, is_short: bool) -> tuple[list[int], bool]:
        """The input's documents in a shuffled stretch, and whether all of that was looked at."""
        seen = stretch[:_SHORT_LOOK]
        if not is_short or len(self._look(seen).numbers_of(place)) < _ENOUGH_IN_A_SHORT_LOOK:
            seen = stretch[:_LONG_LOOK]
        return self._look(seen).numbers_of(place), len(seen) == len(stretch)

    @cached_property
    def _val_look(self) -> _Look:
        """All of shard 0, which every append reads anyway."""
        return _Look(self._val, range(len(self._val.index)))

    @cached_property
    def _val_lengths(self) -> Array:
        entries = self._val.entries(0, len(self._val.index))
        return np.asarray(entries["end"] - entries["start"])


def _sample(documents: list[Document], found: list[_Found], knows_all: bool) -> StoredSample:
    is_all = knows_all and len(documents) == sum(len(each.numbers) for each in found)
    return StoredSample(documents, knows_all, is_all)


def _row(document: Document) -> int:
    return document.row
