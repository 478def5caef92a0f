"""Encode chosen rows of an input as a finished dataset would, to compare them with what it stores."""

import itertools
import json
from collections.abc import Collection, Iterator
from functools import cached_property

import numpy as np

from lmshard.encode.documents import Encoded, Encoder
from lmshard.encode.engine import AuditedEngine
from lmshard.encode.kinds import new_encoder, settings_of
from lmshard.encode.pieces import TooLong
from lmshard.format import layout
from lmshard.format.recipe import TokenizeRecipe
from lmshard.jobs.tokenize.plan import filtered_reading_of
from lmshard.read.dataset import Dataset
from lmshard.sources.batches import RecordBatch
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.records import Records


class Reencoder:
    """Uses the reference engine. In a driver that starts no thread, so it may still fork its workers."""

    def __init__(self, dataset: Dataset, recipe: TokenizeRecipe) -> None:
        self._root = dataset.location
        self._recipe = recipe

    @cached_property
    def _encoder(self) -> Encoder:
        templates = self._root / layout.CHAT_TEMPLATES
        settings = settings_of(self._recipe, json.loads(templates.read()) if templates.exists() else {})
        return new_encoder((self._root / layout.TOKENIZER).read().decode(), settings, fast=False)

    def batches(self, item: Input) -> Iterator[RecordBatch]:
        reading = filtered_reading_of(self._recipe)
        return iter(Records(item, Unit([item]), reading, replay=True))

    def encode(self, row: int, value: object) -> Encoded:
        return self._encoder.encode([row], [value], AuditedEngine(self._encoder.engine))

    def encode_rows(self, item: Input, rows: Collection[int]) -> dict[int, Encoded | None]:
        """Those of the rows that the input has, with None where one holds no record. It is read no further."""
        wanted = set(rows)
        last = max(wanted)
        found: dict[int, Encoded | None] = {}
        reached = 0
        for batch in self.batches(item):
            for row, value in zip(batch.rows, batch.values):
                if row in wanted:
                    found[row] = self.encode(row, value)
            reached = max(reached, batch.last_row)
            if reached >= last:
                break
        return {row: found.get(row) for row in sorted(wanted) if row <= reached}


def document_spans(encoded: Encoded) -> list[slice]:
    """Where each document lies in the tokens. With --per-turn, a record has several."""
    return [slice(start, end) for start, end in itertools.pairwise([0, *np.cumsum(encoded.lengths).tolist()])]


def is_too_long(encoded: Encoded | None) -> bool:
    """The fast engine may have encoded a document that is too long for the reference."""
    return encoded is not None and any(event.reason == TooLong.REASON for event in encoded.events)
