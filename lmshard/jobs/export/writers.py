"""Other trainers' formats. Each writer takes one split, a shard at a time. Everything is little-endian."""

import csv
import gzip
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array
from lmshard.read.dataset import Dataset, Split

_CHUNK_TOKENS = 1 << 22
_INT32_END = 1 << 31


def _write_tokens(file: BinaryIO, tokens: Array, dtype: Any = None) -> None:
    for at in range(0, len(tokens), _CHUNK_TOKENS):
        file.write(tokens[at : at + _CHUNK_TOKENS].astype(dtype or tokens.dtype, copy=False).data)


def _shards(split: Split) -> Iterator[tuple[int, str]]:
    return ((at, f"{shard.number:06}") for at, shard in enumerate(split.shards))


def write_megatron(dataset: Dataset, name: str, folder: Path) -> None:
    split = dataset.split(name)
    dtype, code = (np.dtype("<u2"), 8) if dataset.dtype == np.uint16 else (np.dtype("<i4"), 4)  # it has no uint32
    if dataset.require_manifest("this format")["tokenizer"]["vocab_size"] > _INT32_END:
        raise LmshardError("Megatron's ids are int32, and this vocabulary is larger. Export as parquet.")
    documents, numbers = len(split.index), range(len(split.shards))
    with open(folder / f"{name}.bin", "wb") as file:
        for at in numbers:
            _write_tokens(file, split.tokens.file(at), dtype)
    with open(folder / f"{name}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, documents, documents + 1))
        for index in map(split.index.file, numbers):
            lengths = index["end"] - index["start"]
            if lengths.max() >= _INT32_END:
                raise LmshardError("Megatron cannot hold a document of 2**31 tokens. Export as datatrove.")
            file.write(lengths.astype("<i4").data)
        for at in numbers:
            file.write(((split.index.file(at)["start"] + split.tokens.edges[at]) * dtype.itemsize).data)
        for first in range(0, documents + 1, _CHUNK_TOKENS):
            file.write(np.arange(first, min(first + _CHUNK_TOKENS, documents + 1), dtype="<i8").data)


def write_llmc(dataset: Dataset, name: str, folder: Path) -> None:
    split = dataset.split(name)
    if dataset.dtype != np.uint16:
        raise LmshardError(
            f"llm.c's tokens are uint16, and these are {dataset.dtype}. Export as megatron or datatrove."
        )
    for at, number in _shards(split):
        tokens, header = split.tokens.file(at), np.zeros(256, "<i4")
        if len(tokens) >= _INT32_END:
            raise LmshardError("An llm.c file holds under 2**31 tokens. Tokenize again with a smaller --shard-tokens.")
        header[:3] = 20240520, 1, len(tokens)
        with open(folder / f"{name}_{number}.bin", "wb") as file:
            file.write(header.data)
            _write_tokens(file, tokens)


def write_datatrove(dataset: Dataset, name: str, folder: Path) -> None:
    split, tokenizer = dataset.split(name), dataset.require_manifest("this format")["tokenizer"]["name"]
    for at, number in _shards(split):
        tokens, path = split.tokens.file(at), folder / f"{name}_{number}.ds"
        with open(path, "wb") as file:
            _write_tokens(file, tokens)
        path.with_suffix(".ds.index").write_bytes(split.index.file(at)["end"].astype("<u8").data)
        power = min(4, (len(str(len(tokens))) - 1) // 3)
        readable = f"{len(tokens) / 1000**power:.3g} {('', *'kMGT')[power]}T"
        metadata = f"{tokenizer}|{tokens.itemsize}\n{len(tokens)}\n{readable}"
        path.with_suffix(".ds.metadata").write_text(metadata, encoding="utf-8")


def write_olmo(dataset: Dataset, name: str, folder: Path) -> None:
    split, sources = dataset.split(name), [source.replace("\n", " ").replace("\r", " ") for source in dataset.sources]
    for at, number in _shards(split):
        with open(folder / f"{name}_{number}.npy", "wb") as file:  # with no header, despite the name
            _write_tokens(file, split.tokens.file(at))
        with gzip.open(
            folder / f"{name}_{number}.csv.gz", "wt", compresslevel=1, encoding="utf-8", newline=""
        ) as table:
            entries = enumerate(map(np.void.item, split.index.file(at)), split.index.edges[at])
            rows = ((start, end, document, sources[file], row) for document, (start, end, file, row) in entries)
            csv.writer(table, lineterminator="\n").writerows(rows)


def write_parquet(dataset: Dataset, name: str, folder: Path) -> None:
    import pyarrow.parquet as pq

    for at, number in _shards(dataset.split(name)):
        tables = _tables(dataset, dataset.split(name), at)
        first = next(tables)
        with pq.ParquetWriter(folder / f"{name}-{number}.parquet", first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def _tables(dataset: Dataset, split: Split, at: int) -> Iterator[Any]:
    """A table row is a document or, padding left out, a packed row."""
    import pyarrow as pa

    index, choice = split.index.file(at), dataset.require_manifest("this format")["choice"]
    step = _CHUNK_TOKENS // (dataset.seq_len or 1) * (dataset.seq_len or 1) or dataset.seq_len
    sources = pa.array(dataset.sources, pa.string())

    def lists(edges: Array, values: Any) -> Any:
        return pa.ListArray.from_arrays(pa.array(edges, pa.int32()), values)

    for entries in np.split(index, np.flatnonzero(np.diff(index["start"] // step)) + 1):
        lengths = entries["end"] - entries["start"]
        edges = np.append(0, np.cumsum(lengths))
        places = np.repeat(entries["start"] - edges[:-1], lengths) + np.arange(edges[-1])
        about = {"source": sources.take(entries["file"].copy()), "row": pa.array(entries["row"].copy())}
        if dataset.seq_len:
            firsts = np.append(np.flatnonzero(entries["start"] % dataset.seq_len == 0), len(entries))
            about = {key: lists(firsts, values) for key, values in {"seq_lengths": pa.array(lengths), **about}.items()}
            edges = edges[firsts]
        if choice:
            about["subject"] = [choice["subjects"][str(code)] for code in entries["subject"].tolist()]
            about["choice_token_ids"] = [choice["letter_ids"][:count] for count in entries["choices"].tolist()]
        columns = {"input_ids": lists(edges, pa.array(split.tokens.file(at)[places]).cast(pa.int32()))}
        if split.mask is not None:
            columns["loss_mask"] = lists(edges, pa.array(split.mask.file(at)[places]))
        yield pa.table(columns | about)


WRITERS: dict[str, Callable[[Dataset, str, Path], None]] = {
    "megatron": write_megatron,
    "llmc": write_llmc,
    "datatrove": write_datatrove,
    "olmo": write_olmo,
    "parquet": write_parquet,
}
