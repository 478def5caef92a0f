"""Read sampled documents from their sources again, and encode them with the reference tokenizer."""

import itertools
import json
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lmshard.encode.documents import Encoded, Encoder
from lmshard.encode.engine import AuditedEngine
from lmshard.encode.kinds import new_encoder, settings_of
from lmshard.encode.pieces import TooLong
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.manifest import InputEntry
from lmshard.format.recipe import tokenize_recipe
from lmshard.jobs.tokenize.plan import reading_of
from lmshard.read.dataset import Dataset, Document
from lmshard.sources.batches import Reading
from lmshard.sources.inputs import Unit
from lmshard.sources.names import is_url
from lmshard.sources.one_file import find_again
from lmshard.sources.records import Records

_OPEN_FILES = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")  # which name something else in every process


class Comparison(NamedTuple):
    compared: int = 0
    left_out: int = 0  # of the sample
    problems: tuple[str, ...] = ()


def compare_with_source(dataset: Dataset, count: int, seed: int) -> Comparison:
    manifest = dataset.require_manifest("verify")
    recipe = tokenize_recipe(manifest["options"])
    templates = dataset.location / layout.CHAT_TEMPLATES
    settings = settings_of(recipe, json.loads(templates.read()) if templates.exists() else {})
    encoder = new_encoder((dataset.location / layout.TOKENIZER).read().decode(), settings, fast=False)
    train, val = dataset.documents("train"), dataset.documents("val")
    total = len(train) + len(val)
    by_source: dict[str, list[Document]] = defaultdict(list)
    for number in sorted(random.Random(seed).sample(range(total), min(count, total))):
        document = train[number] if number < len(train) else val[number - len(train)]
        by_source[document.source].append(document)

    gone = [entry["name"] for entry in manifest["inputs"] if not _can_be_read_again(entry)]
    left_out = sum(len(by_source.pop(name, ())) for name in gone)

    problems = []
    for source, documents in by_source.items():
        try:
            encoded = dict(_encode_rows(source, {document.row for document in documents}, reading_of(recipe), encoder))
        except LmshardError as error:
            problems.append(f"{source} cannot be read again: {error}")
            continue
        # The fast engine may have encoded a document that is too long for the reference.
        too_long = {event.row for each in encoded.values() for event in each.events if event.reason == TooLong.REASON}
        left_out += sum(document.row in too_long for document in documents)
        documents = [document for document in documents if document.row not in too_long]
        problems += [
            f"{source}, row {document.row}, does not give the stored tokens"
            for document in documents
            if document.row not in encoded or not _matches(document, encoded[document.row], whole=not dataset.seq_len)
        ]
    return Comparison(min(count, total) - left_out, left_out, tuple(problems))


def _can_be_read_again(entry: InputEntry) -> bool:
    """Neither a pipe can, nor a URL whose query said which file was meant: queries are not stored."""
    was_a_pipe = entry["size"] is None and not is_url(entry["name"])
    return not was_a_pipe and not entry["name"].startswith(_OPEN_FILES) and not entry.get("query")


def _encode_rows(source: str, rows: set[int], reading: Reading, encoder: Encoder) -> Iterator[tuple[int, Encoded]]:
    item = find_again(source)
    if item.pipe:
        raise LmshardError("it is a pipe now")
    last = max(rows)
    for batch in Records(item, Unit([item]), reading):
        for row, value in zip(batch.rows, batch.values):
            if row in rows:
                yield row, encoder.encode([row], [value], AuditedEngine(encoder.engine))
        if batch.last_row >= last:
            return


def _matches(document: Document, encoded: Encoded, whole: bool) -> bool:
    """With --per-turn a record has several documents, and this must be one of them."""
    span = slice(None) if whole else slice(document.offset, document.offset + len(document.tokens))
    for start, end in itertools.pairwise([0, *np.cumsum(encoded.lengths).tolist()]):
        same_mask = encoded.mask is None or np.array_equal(encoded.mask[start:end][span], document.loss_mask)
        if same_mask and np.array_equal(encoded.tokens[start:end][span], document.tokens):
            return True
    return False
