"""Check a dataset for damage.

The manifest is checked against its own checksum, then the files against the manifest, then each shard's tokens, mask
and index against each other. `--against-source` also encodes a sample of the documents again from their sources.
"""

import os
import random
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lmshard.display import Observer
from lmshard.encode.documents import Encoded
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.arrays import map_array
from lmshard.format.layout import Array
from lmshard.format.manifest import (
    InputEntry,
    Manifest,
    Packing,
    ShardEntry,
    before_append,
    history,
    manifest_checksum,
    read_manifest,
    read_manifest_unverified,
    shard_checksums,
    shards_fingerprint,
)
from lmshard.format.recipe import tokenize_recipe
from lmshard.format.writing import checksum
from lmshard.inputs.discover import find_again
from lmshard.inputs.input import is_url
from lmshard.inputs.memory import is_from_memory
from lmshard.jobs.dataset import DatasetOutput, is_unfinished_append
from lmshard.jobs.tokenize.append import Reencoder
from lmshard.options.commands import VerifyOptions
from lmshard.read.dataset import Dataset, Document
from lmshard.runner.local import usable_cpus
from lmshard.runner.workspace import read_record
from lmshard.storage import Location, locate
from lmshard.storage.location import Denied, StoreError, waiting_out_outages
from lmshard.tokenizer.patterns import TooLong

_OPEN_FILES = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")  # which name something else in every process
_DOCUMENTS_AT_ONCE = 1 << 20


def verify(options: VerifyOptions, observer: Observer) -> dict[str, Any]:
    """Each problem names its file."""
    root = locate(options.dataset)
    if not (root / layout.MANIFEST).exists():
        Dataset(root.pinned).require_manifest("verify")  # says what is there instead
    # Not opened as a Dataset, which stops at the first missing file.
    manifest = read_manifest_unverified(root)
    unfinished_append = False
    with suppress(Denied):  # which is how a store that may not be listed says that a file is missing
        unfinished_append = is_unfinished_append(read_record(root / layout.WORK), manifest)
    if manifest_checksum(manifest) == manifest["checksum"]:
        root.download(name for name in (*manifest["files"], *_shard_files(manifest)) if (root / name).is_file())
        problems = [
            *_check_listing(root, manifest),
            *_check_earlier(root, manifest),
            *_check_shards(root, manifest, options.workers, observer),
        ]
    else:
        problems = [f"{root / layout.MANIFEST} does not match its own checksum"]
    comparison = _Comparison()
    if options.against_source and not problems:
        comparison = _compare_with_source(Dataset(root.pinned), options.against_source, options.seed)
        problems += comparison.problems
    if comparison.left_out:
        observer.warn(
            f"{comparison.left_out:,} of the sampled documents were not compared with their source. They came from a "
            "pipe, an object or a URL with a query, which cannot be read again, or are too long for the reference."
        )
    return {
        "path": str(root),
        "ok": not problems,
        "shards": len(manifest["shards"]),
        "compared_with_source": comparison.compared,
        "not_compared": comparison.left_out,
        "unfinished_append": unfinished_append,
        "problems": problems,
    }


def _check_file(file: Location, expected: str) -> Iterator[str]:
    try:
        if checksum(file) != expected:
            yield f"{file} does not match its checksum"
    except FileNotFoundError:
        yield f"{file} is missing"
    except OSError as error:
        yield f"{file} cannot be read ({error.strerror})"


def _check_listing(root: Location, manifest: Manifest) -> Iterator[str]:
    for name, expected in manifest["files"].items():
        yield from _check_file(root / name, expected)
    for name in _extra_files(root, manifest):
        yield f"{root / name} is extra: the manifest does not list it"
    if not _accounting_holds(manifest):
        yield f"{root / layout.MANIFEST} has accounting that does not add up"


def _extra_files(root: Location, manifest: Manifest) -> list[str]:
    folders = layout.shard_folders(manifest["kind"])
    try:
        present = {f"{folder}/{name}" for folder in folders for name in (root / folder).names()}
    except Denied:
        return []
    extra = present - _shard_files(manifest)
    if extra:
        # A running append lists a file as pending before writing it, and later in the manifest. Read in that order.
        extra -= DatasetOutput(root, manifest).pending
        extra -= _shard_files(read_manifest(root))
    return sorted(extra)


def _shard_files(manifest: Manifest) -> set[str]:
    return {name for shard in manifest["shards"] for name in shard_checksums(shard)}


def _check_earlier(root: Location, manifest: Manifest) -> Iterator[str]:
    """Check what the manifest says of the dataset before each append. Loaders and `pack --append` resume by that."""
    for number, (earlier, later) in enumerate(pairwise(history(manifest))):
        before = before_append(manifest, number)
        grew = earlier["shards"] <= later["shards"] and earlier["inputs"] <= later["inputs"]
        if not grew or shards_fingerprint(before["shards"]) != earlier["fingerprint"] or not _accounting_holds(before):
            yield f"{root / layout.MANIFEST} describes a dataset before append {number + 1} that its shards do not fit"


def _accounting_holds(manifest: Manifest) -> bool:
    shards, accounting, packing = manifest["shards"], manifest["accounting"], manifest["packing"]
    tokens = sum(shard["tokens"] - shard["padding"] for shard in shards)
    written = accounting["documents"] - accounting.get("extra_documents", 0)
    if accounting["records"] != written + sum(accounting["skipped"].values()):
        return False
    if packing:
        lost = packing["cut_tokens"] + packing["dropped_tokens"]
        trained = sum(shard["trained"] for shard in shards)
        trained_holds = packing.get("packed_trained_tokens", trained) == trained
        return trained_holds and packing["packed_tokens"] == tokens == packing["input_tokens"] - lost
    return accounting["tokens"] == tokens and accounting["documents"] == sum(shard["documents"] for shard in shards)


def _check_shards(root: Location, manifest: Manifest, workers: int | None, observer: Observer) -> Iterator[str]:
    shards = manifest["shards"]
    pool = ThreadPoolExecutor(workers or usable_cpus())  # hashing and numpy release the interpreter's lock
    try:
        with observer.stage("verify", len(shards), sum(shard["tokens"] for shard in shards)) as add_tokens:
            for shard, problems in zip(shards, pool.map(lambda shard: _check_shard(root, manifest, shard), shards)):
                yield from problems
                add_tokens(shard["tokens"])
    finally:
        pool.shutdown(cancel_futures=True)


@waiting_out_outages()
def _check_shard(root: Location, manifest: Manifest, shard: ShardEntry) -> list[str]:
    files = {
        folder: root / layout.shard_file(folder, shard["number"], shard["tokens"]) for folder in shard["checksums"]
    }
    damage = [problem for folder, file in files.items() for problem in _check_file(file, shard["checksums"][folder])]
    try:
        return damage or list(_check_contents(files, manifest, shard))
    except StoreError:
        raise
    except LmshardError as error:
        return [str(error)]


def _check_contents(files: dict[str, Location], manifest: Manifest, shard: ShardEntry) -> Iterator[str]:
    packing, tokenizer = manifest["packing"], manifest["tokenizer"]
    tokens = map_array(files[layout.SHARDS], np.dtype(manifest["dtype"]), shard["tokens"])
    index = map_array(files[layout.INDEX], layout.index_dtype(manifest["kind"], bool(packing)), shard["documents"])
    if (largest := tokens.max()) >= tokenizer["vocab_size"]:
        yield f"{files[layout.SHARDS]} holds the id {largest}, which is outside the vocabulary"
    if layout.MASKS in files:
        mask = map_array(files[layout.MASKS], np.dtype(bool), shard["tokens"])
        if np.count_nonzero(mask) != shard["trained"]:
            yield f"{files[layout.MASKS]} does not mark the {shard['trained']} tokens that the manifest counts"
    if not _boundaries_hold(index, shard, packing, len(manifest["inputs"])):
        yield f"{files[layout.INDEX]} has boundaries or sources that do not fit its shard"
    elif not packing:
        framing = [("BOS", tokenizer["bos_id"], "start", 0), ("EOS", tokenizer["eos_id"], "end", -1)]
        for role, token, column, shift in framing:
            if token is not None and any((tokens[some[column] + shift] != token).any() for some in _batches(index)):
                yield f"{files[layout.SHARDS]} has a document without its {role}"


def _batches(index: Array) -> Iterator[Array]:
    """A shard may hold tens of millions of documents."""
    return (index[at : at + _DOCUMENTS_AT_ONCE] for at in range(0, len(index), _DOCUMENTS_AT_ONCE))


def _boundaries_hold(index: Array, shard: ShardEntry, packing: Packing | None, files: int) -> bool:
    seq_len, align = (packing["seq_len"], packing.get("align", 1)) if packing else (None, 1)
    end = covered = 0
    for entries in _batches(index):
        starts, ends = entries["start"], entries["end"]
        ends_before = np.append(end, ends[:-1])
        well_placed = starts == -(-ends_before // align) * align
        if seq_len:
            follows_padding = (starts % seq_len == 0) & (starts > ends_before)
            within_one_row = starts // seq_len == (ends - 1) // seq_len
            well_placed = (well_placed | follows_padding) & within_one_row
        has_source = (entries["file"] >= 0) & (entries["file"] < files) & (entries["row"] >= 1)
        if not (well_placed & has_source & (starts < ends)).all():
            return False
        end, covered = int(ends[-1]), covered + int((ends - starts).sum())
    return end <= shard["tokens"] and covered == shard["tokens"] - shard["padding"]


class _Comparison(NamedTuple):
    compared: int = 0
    left_out: int = 0  # of the sample
    problems: tuple[str, ...] = ()


def _compare_with_source(dataset: Dataset, count: int, seed: int) -> _Comparison:
    """Read sampled documents from their sources again, and encode them with the reference tokenizer."""
    manifest = dataset.require_tokenizer("--against-source")
    if not manifest["options"].get("tokenized_alike", True):
        raise LmshardError(
            f"{dataset.location} was selected from datasets that were tokenized with different options. Pass "
            "--against-source for those instead."
        )
    reencoder = Reencoder(dataset, tokenize_recipe(manifest["options"]))
    train, val = dataset.documents("train"), dataset.documents("val")
    total = len(train) + len(val)
    by_source: dict[str, list[Document]] = defaultdict(list)
    for number in sorted(random.Random(seed).sample(range(total), min(count, total))):
        document = train[number] if number < len(train) else val[number - len(train)]
        by_source[document.source].append(document)

    unreadable = [entry["name"] for entry in manifest["inputs"] if not _can_be_read_again(entry)]
    left_out = sum(len(by_source.pop(name, ())) for name in unreadable)

    inputs = manifest["inputs"]
    moved = {inputs[entry["same_as"]]["name"]: entry["name"] for entry in inputs if "same_as" in entry}
    problems = []
    for source, documents in by_source.items():
        if not is_url(source) and not os.path.exists(source):
            source = moved.get(source, source)
        try:
            encoded = _encode_rows(source, {document.row for document in documents}, reencoder)
        except LmshardError as error:
            problems.append(f"{source} cannot be read again: {error}")
            continue
        too_long = {row for row, record in encoded.items() if _is_too_long(record)}
        left_out += sum(document.row in too_long for document in documents)
        documents = [document for document in documents if document.row not in too_long]
        problems += [
            f"{source}, row {document.row}, does not give the stored tokens"
            for document in documents
            if not _matches(document, encoded.get(document.row), whole=not dataset.seq_len)
            and not _is_of_cut_document(document, encoded.get(document.row), manifest)
        ]
    return _Comparison(min(count, total) - left_out, left_out, tuple(problems))


def _can_be_read_again(entry: InputEntry) -> bool:
    """False for a pipe or an object, and for a URL whose query said which file was meant: queries are not stored."""
    is_gone = is_from_memory(entry["name"]) or (entry["size"] is None and not is_url(entry["name"]))
    return not is_gone and not entry["name"].startswith(_OPEN_FILES) and not entry.get("query")


def _encode_rows(source: str, rows: set[int], reencoder: Reencoder) -> dict[int, Encoded | None]:
    item = find_again(source)
    if item.pipe:
        raise LmshardError("it is a pipe now")
    return reencoder.encode_rows(item, rows)


def _is_too_long(encoded: Encoded | None) -> bool:
    """The fast engine may have encoded a document that is too long for the reference."""
    return encoded is not None and any(event.reason == TooLong.REASON for event in encoded.events)


def _matches(document: Document, encoded: Encoded | None, whole: bool) -> bool:
    """With --per-turn a record has several documents, and this must be one of them."""
    if encoded is None:
        return False
    piece = slice(None) if whole else slice(document.offset, document.offset + len(document.tokens))
    for start, end in pairwise([0, *np.cumsum(encoded.lengths).tolist()]):
        same_mask = encoded.mask is None or np.array_equal(encoded.mask[start:end][piece], document.loss_mask)
        if same_mask and np.array_equal(encoded.tokens[start:end][piece], document.tokens):
            return True
    return False


def _is_of_cut_document(document: Document, encoded: Encoded | None, manifest: Manifest) -> bool:
    """Validation may be the tail of a text, and both pieces then have a BOS and an EOS."""
    if encoded is None or manifest["kind"] != "text" or "extra_documents" not in manifest["accounting"]:
        return False
    tokens, framing = document.tokens, manifest["tokenizer"]
    tokens = tokens[int(tokens[0] == framing["bos_id"]) : len(tokens) - int(tokens[-1] == framing["eos_id"])]
    return tokens.tobytes() in encoded.tokens.tobytes()
