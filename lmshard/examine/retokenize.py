"""Read sampled documents from their sources again, and encode them with the reference tokenizer."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from lmshard.encode.documents import Encoded, Encoder
from lmshard.encode.engine import AuditedEngine
from lmshard.encode.kinds import new_encoder, settings_of
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.recipe import tokenize_recipe
from lmshard.jobs.tokenize.plan import reading_of
from lmshard.read.dataset import Dataset, Document
from lmshard.sources.batches import Reading
from lmshard.sources.find import find_again
from lmshard.sources.inputs import Unit
from lmshard.sources.records import Records


def compare_with_source(dataset: Dataset, count: int, seed: int) -> tuple[int, list[str]]:
    """How many documents were compared, and what differed."""
    recipe = tokenize_recipe(dataset.require_manifest("verify")["options"])
    templates = dataset.location / layout.CHAT_TEMPLATES
    settings = settings_of(recipe, json.loads(templates.read()) if templates.exists() else {})
    encoder = new_encoder((dataset.location / layout.TOKENIZER).read().decode(), settings, fast=False)
    train, val = dataset.documents("train"), dataset.documents("val")
    total = len(train) + len(val)
    by_source: dict[str, list[Document]] = defaultdict(list)
    for number in sorted(random.Random(seed).sample(range(total), min(count, total))):
        document = train[number] if number < len(train) else val[number - len(train)]
        by_source[document.source].append(document)

    problems = []
    for source, documents in by_source.items():
        try:
            encoded = dict(_encode_rows(source, {document.row for document in documents}, reading_of(recipe), encoder))
        except LmshardError as error:
            problems.append(f"{source} cannot be read again: {error}")
            continue
        problems += [
            f"{source}, row {document.row}, does not give the stored tokens"
            for document in documents
            if document.row not in encoded or not _matches(document, encoded[document.row], whole=not dataset.seq_len)
        ]
    return min(count, total), problems


def _encode_rows(source: str, rows: set[int], reading: Reading, encoder: Encoder) -> Iterator[tuple[int, Encoded]]:
    if source == "-" or (item := find_again(source)).pipe:
        raise LmshardError("it was a pipe")
    last = max(rows)
    for batch in Records(item, Unit([item]), reading):
        for row, value in zip(batch.rows, batch.values):
            if row in rows:
                yield row, encoder.encode([row], [value], AuditedEngine(encoder.engine))
        if batch.last_row >= last:
            return


def _matches(document: Document, encoded: Encoded, whole: bool) -> bool:
    span = slice(None) if whole else slice(document.offset, document.offset + len(document.tokens))
    same_mask = encoded.mask is None or np.array_equal(encoded.mask[span], document.loss_mask)
    return same_mask and np.array_equal(encoded.tokens[span], document.tokens)
