"""Read sampled documents from their sources again, and encode them with the reference tokenizer."""

import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from lmshard.encode.documents import Encoded
from lmshard.errors import LmshardError
from lmshard.format.manifest import InputEntry
from lmshard.format.recipe import tokenize_recipe
from lmshard.jobs.tokenize.reencode import Reencoder, document_spans, is_too_long
from lmshard.read.dataset import Dataset, Document
from lmshard.sources.names import is_url
from lmshard.sources.one_file import find_again

_OPEN_FILES = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")  # which name something else in every process


class Comparison(NamedTuple):
    compared: int = 0
    left_out: int = 0  # of the sample
    problems: tuple[str, ...] = ()


def compare_with_source(dataset: Dataset, count: int, seed: int) -> Comparison:
    manifest = dataset.require_tokenizer("--against-source")
    reencoder = Reencoder(dataset, tokenize_recipe(manifest["options"]))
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
            encoded = _encode_rows(source, {document.row for document in documents}, reencoder)
        except LmshardError as error:
            problems.append(f"{source} cannot be read again: {error}")
            continue
        too_long = {row for row, record in encoded.items() if is_too_long(record)}
        left_out += sum(document.row in too_long for document in documents)
        documents = [document for document in documents if document.row not in too_long]
        problems += [
            f"{source}, row {document.row}, does not give the stored tokens"
            for document in documents
            if not _matches(document, encoded.get(document.row), whole=not dataset.seq_len)
        ]
    return Comparison(min(count, total) - left_out, left_out, tuple(problems))


def _can_be_read_again(entry: InputEntry) -> bool:
    """Neither a pipe can, nor a URL whose query said which file was meant: queries are not stored."""
    was_a_pipe = entry["size"] is None and not is_url(entry["name"])
    return not was_a_pipe and not entry["name"].startswith(_OPEN_FILES) and not entry.get("query")


def _encode_rows(source: str, rows: set[int], reencoder: Reencoder) -> dict[int, Encoded | None]:
    item = find_again(source)
    if item.pipe:
        raise LmshardError("it is a pipe now")
    return reencoder.encode_rows(item, rows)


def _matches(document: Document, encoded: Encoded | None, whole: bool) -> bool:
    """With --per-turn a record has several documents, and this must be one of them."""
    if encoded is None:
        return False
    piece = slice(None) if whole else slice(document.offset, document.offset + len(document.tokens))
    for span in document_spans(encoded):
        same_mask = encoded.mask is None or np.array_equal(encoded.mask[span][piece], document.loss_mask)
        if same_mask and np.array_equal(encoded.tokens[span][piece], document.tokens):
            return True
    return False
