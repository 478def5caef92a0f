"""Other trainers' formats. Each writer takes one split, a shard at a time. Everything is little-endian."""

import csv
import gzip
import io
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array
from lmshard.format.writing import check_shard
from lmshard.jobs.copying import laid_end_to_end
from lmshard.jobs.export.folder import NewFiles
from lmshard.jobs.export.kept import KeptShard
from lmshard.options.commands import ExportFormat
from lmshard.read.dataset import Dataset
from lmshard.read.split import Split

_CHUNK_TOKENS = 1 << 22
_INT32_END = 1 << 31
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_UINT16, _MEGATRON_INT32 = 8, 4  # its codes for the types; it has none for uint32
_LLMC_MAGIC = 20240520


class SplitExport(NamedTuple):
    dataset: Dataset
    split: Split
    kept: list[KeptShard]
    files: NewFiles
    add_tokens: Callable[[int], None]  # to the progress shown

    def shards(self) -> Iterator[KeptShard]:
        """Each one once its files are checked. It counts as done when the next is asked for."""
        for shard in self.kept:
            self._check(shard.number)
            yield shard
            self.add_tokens(shard.tokens)

    def _check(self, number: int) -> None:
        if manifest := self.dataset.manifest:
            entry = manifest["shards"][number - manifest["shards"][0]["number"]]
            check_shard(self.dataset.location, entry)

    def name(self, shard: KeptShard, suffix: str, joiner: str = "_") -> str:
        return f"{self.split.name}{joiner}{shard.number:06}{suffix}"


def _write_tokens(file: BinaryIO, shard: KeptShard, dtype: Any = None) -> None:
    for chunk in shard.chunks():
        file.write(chunk.astype(dtype or chunk.dtype, copy=False).data)


def write_megatron(export: SplitExport) -> None:
    if export.dataset.require_manifest("this format")["tokenizer"]["vocab_size"] > _INT32_END:
        raise LmshardError("Megatron's ids are int32, and this vocabulary is larger. Export as parquet.")
    dtype = np.dtype("<u2" if export.dataset.dtype == np.uint16 else "<i4")
    with export.files.writing(f"{export.split.name}.bin") as file:
        for shard in export.shards():
            _write_tokens(file, shard, dtype)
    with export.files.writing(f"{export.split.name}.idx") as file:
        _write_megatron_index(file, export.kept, dtype)


def _write_megatron_index(file: BinaryIO, shards: list[KeptShard], dtype: np.dtype[Any]) -> None:
    """A header, then each sequence's length, each one's byte offset, and each document's first sequence."""
    documents = sum(len(shard.entries()) for shard in shards)
    code = _MEGATRON_UINT16 if dtype == np.uint16 else _MEGATRON_INT32
    file.write(_MEGATRON_MAGIC + struct.pack("<QBQQ", 1, code, documents, documents + 1))
    for shard in shards:
        lengths = shard.lengths()
        if lengths.max() >= _INT32_END:
            raise LmshardError("Megatron cannot hold a document of 2**31 tokens. Export as datatrove.")
        file.write(lengths.astype("<i4").data)
    tokens_before = 0
    for shard in shards:
        lengths = shard.lengths()
        starts = tokens_before + np.cumsum(lengths) - lengths
        file.write((starts * dtype.itemsize).data)
        tokens_before += shard.tokens
    for first in range(0, documents + 1, _CHUNK_TOKENS):
        file.write(np.arange(first, min(first + _CHUNK_TOKENS, documents + 1), dtype="<i8").data)


def write_llmc(export: SplitExport) -> None:
    if export.dataset.dtype != np.uint16:
        raise LmshardError(
            f"llm.c's tokens are uint16, and these are {export.dataset.dtype}. Export as megatron or datatrove."
        )
    for shard in export.shards():
        if shard.tokens >= _INT32_END:
            raise LmshardError("An llm.c file holds under 2**31 tokens. Tokenize again with a smaller --shard-tokens.")
        header = np.zeros(256, "<i4")
        header[:3] = _LLMC_MAGIC, 1, shard.tokens
        with export.files.writing(export.name(shard, ".bin")) as file:
            file.write(header.data)
            _write_tokens(file, shard)


def write_datatrove(export: SplitExport) -> None:
    tokenizer = export.dataset.require_manifest("this format")["tokenizer"]["name"]
    for shard in export.shards():
        with export.files.writing(export.name(shard, ".ds")) as file:
            _write_tokens(file, shard)
        export.files.write(export.name(shard, ".ds.index"), np.cumsum(shard.lengths()).astype("<u8").tobytes())
        metadata = f"{tokenizer}|{export.dataset.dtype.itemsize}\n{shard.tokens}\n{_with_metric_prefix(shard.tokens)}T"
        export.files.write(export.name(shard, ".ds.metadata"), metadata.encode())


def _with_metric_prefix(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    prefix = ("", "k", "M", "G", "T")[power]
    return f"{count / 1000**power:.3g} {prefix}"


def write_olmo(export: SplitExport) -> None:
    sources = [source.replace("\n", " ").replace("\r", " ") for source in export.dataset.sources]
    documents_before = 0
    for shard in export.shards():
        with export.files.writing(export.name(shard, ".npy")) as file:  # with no header, despite the name
            _write_tokens(file, shard)
        entries = enumerate(map(np.void.item, laid_end_to_end(shard.entries())), documents_before)
        rows = ((start, end, document, sources[file], row) for document, (start, end, file, row) in entries)
        documents_before += len(shard.entries())
        name = export.name(shard, ".csv.gz")
        with export.files.writing(name) as file:
            compressed = gzip.GzipFile(name, "wb", compresslevel=1, fileobj=file, mtime=0)  # or each run would differ
            with io.TextIOWrapper(compressed, encoding="utf-8", newline="") as table:
                csv.writer(table, lineterminator="\n").writerows(rows)


def write_parquet(export: SplitExport) -> None:
    import pyarrow.parquet as pq

    for shard in export.shards():
        tables = _tables(export, shard)
        first = next(tables)
        name = export.name(shard, ".parquet", joiner="-")
        with export.files.writing(name) as file, pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def _tables(export: SplitExport, shard: KeptShard) -> Iterator[Any]:
    """One shard, in tables of a few million tokens that never divide a packed row."""
    import pyarrow as pa

    index = shard.entries()
    row_tokens = export.dataset.seq_len or 1
    table_tokens = max(1, _CHUNK_TOKENS // row_tokens) * row_tokens
    sources = pa.array(export.dataset.sources, pa.string())
    cuts = np.flatnonzero(np.diff(index["start"] // table_tokens)) + 1
    for entries in np.split(index, cuts):
        yield pa.table(_columns(export, shard.at, entries, sources))


def _columns(export: SplitExport, at: int, entries: Array, sources: Any) -> dict[str, Any]:
    """A table row is a document or, padding left out, a packed row."""
    import pyarrow as pa

    def lists(edges: Array, values: Any) -> Any:
        return pa.ListArray.from_arrays(pa.array(edges, pa.int32()), values)

    dataset, split = export.dataset, export.split
    lengths = entries["end"] - entries["start"]
    edges = np.append(0, np.cumsum(lengths))
    places = np.repeat(entries["start"] - edges[:-1], lengths) + np.arange(edges[-1])  # of the tokens, in the shard
    about = {"source": sources.take(entries["file"].copy()), "row": pa.array(entries["row"].copy())}
    if dataset.seq_len:
        opens_row = np.diff(entries["start"] // dataset.seq_len, prepend=-1) != 0
        first_pieces = np.append(np.flatnonzero(opens_row), len(entries))
        of_pieces = {"seq_lengths": pa.array(lengths), **about}
        about = {name: lists(first_pieces, values) for name, values in of_pieces.items()}
        edges = edges[first_pieces]
    if choice := dataset.require_manifest("this format")["choice"]:
        about["subject"] = [choice["subjects"][str(code)] for code in entries["subject"].tolist()]
        about["choice_token_ids"] = [choice["letter_ids"][:count] for count in entries["choices"].tolist()]
    columns = {"input_ids": lists(edges, pa.array(split.tokens.file(at)[places]).cast(pa.int32()))}
    if split.mask is not None:
        columns["loss_mask"] = lists(edges, pa.array(split.mask.file(at)[places]))
    return columns | about


WRITERS: dict[ExportFormat, Callable[[SplitExport], None]] = {
    "megatron": write_megatron,
    "llmc": write_llmc,
    "datatrove": write_datatrove,
    "olmo": write_olmo,
    "parquet": write_parquet,
}
