"""Other trainers' formats. Each writer takes one split, a shard at a time. Everything is little-endian."""

import csv
import gzip
import io
import json
import os
import re
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format import layout, llmc
from lmshard.format.megatron import IdxHeader
from lmshard.jobs.copying import laid_end_to_end
from lmshard.jobs.export.kept import KeptShard
from lmshard.jobs.export.parquet import write_parquet
from lmshard.jobs.export.split_export import SplitExport
from lmshard.options.commands import ExportFormat

_CHUNK_DOCUMENTS = 1 << 22
_INT32_END = 1 << 31
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TOKENIZER_FILE_NAME = re.compile(r".*\.(json|model|tiktoken)(\.v\d\w*)?")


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
    """Each document is one sequence."""
    documents = sum(len(shard.entries()) for shard in shards)
    file.write(IdxHeader.of(dtype, sequences=documents, documents=documents).to_bytes())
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
    for first in range(0, documents + 1, _CHUNK_DOCUMENTS):
        file.write(np.arange(first, min(first + _CHUNK_DOCUMENTS, documents + 1), dtype="<i8").data)


def write_llmc(export: SplitExport) -> None:
    if export.dataset.dtype != np.uint16:
        remedy = "Export as megatron or datatrove" if export.dataset.manifest else "Give the files to a loader instead"
        raise LmshardError(f"llm.c's tokens are uint16, and these are {export.dataset.dtype}. {remedy}.")
    for number, shards in enumerate(_llmc_files(export), 0 if export.split.name == "val" else 1):
        tokens = sum(shard.tokens for shard in shards)
        if tokens > llmc.MOST_TOKENS:
            raise LmshardError("An llm.c file holds under 2**31 tokens. Tokenize again with a smaller --shard-tokens.")
        with export.files.writing(export.name(number, ".bin")) as file:
            file.write(llmc.BinHeader(export.dataset.dtype, tokens).to_bytes())
            for shard in export.shards(shards):
                _write_tokens(file, shard)


def _llmc_files(export: SplitExport) -> list[list[KeptShard]]:
    """The shards of each file. llm.c aborts on a file that is shorter than a step, so none is under half a shard."""
    manifest = export.dataset.manifest
    usual = manifest["options"]["shard_tokens"] if manifest else max(shard.tokens for shard in export.kept)
    files: list[list[KeptShard]] = []
    sizes: list[int] = []
    for shard in export.kept:
        one_is_short = bool(files) and 2 * min(sizes[-1], shard.tokens) < usual
        if one_is_short and sizes[-1] + shard.tokens <= llmc.MOST_TOKENS:
            files[-1].append(shard)
            sizes[-1] += shard.tokens
        else:
            files.append([shard])
            sizes.append(shard.tokens)
    return files


def write_datatrove(export: SplitExport) -> None:
    _write_ds_files(export, "", export.dataset.require_manifest("this format")["tokenizer"]["name"])


def write_nanotron(export: SplitExport) -> None:
    """nanotron trains on every file of a folder, and gives the tokenizer's name to AutoTokenizer."""
    entry = export.dataset.require_manifest("this format")["tokenizer"]
    name = entry["name"]
    is_on_the_hub = _HUB_NAME.fullmatch(name) and not _TOKENIZER_FILE_NAME.fullmatch(name) and not os.path.exists(name)
    if export.dataset.has_tokenizer and not is_on_the_hub:
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **entry["special_tokens"]}
        export.files.write(layout.TOKENIZER, export.dataset.read_file(layout.TOKENIZER))
        export.files.write("tokenizer/tokenizer_config.json", json.dumps(config, indent=1).encode())
        name = str(export.files.target / "tokenizer")
    _write_ds_files(export, f"{export.split.name}/", name)


def _write_ds_files(export: SplitExport, folder: str, tokenizer: str) -> None:
    for shard in export.shards():
        name = folder + export.name(shard.number, ".ds")
        with export.files.writing(name) as file:
            _write_tokens(file, shard)
        export.files.write(f"{name}.index", np.cumsum(shard.lengths()).astype("<u8").tobytes())
        metadata = f"{tokenizer}|{export.dataset.dtype.itemsize}\n{shard.tokens}\n{_with_metric_prefix(shard.tokens)}T"
        export.files.write(f"{name}.metadata", metadata.encode())


def _with_metric_prefix(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    prefix = ("", "k", "M", "G", "T")[power]
    return f"{count / 1000**power:.3g} {prefix}"


def write_olmo(export: SplitExport) -> None:
    sources = [source.replace("\n", " ").replace("\r", " ") for source in export.dataset.sources]
    documents_before = 0
    for shard in export.shards():
        with export.files.writing(export.name(shard.number, ".npy")) as file:  # with no header, despite the name
            _write_tokens(file, shard)
        entries = enumerate(map(np.void.item, laid_end_to_end(shard.entries())), documents_before)
        rows = ((start, end, document, sources[file], row) for document, (start, end, file, row) in entries)
        documents_before += len(shard.entries())
        name = export.name(shard.number, ".csv.gz")
        with export.files.writing(name) as file:
            compressed = gzip.GzipFile(name, "wb", compresslevel=1, fileobj=file, mtime=0)  # or each run would differ
            with io.TextIOWrapper(compressed, encoding="utf-8", newline="") as table:
                csv.writer(table, lineterminator="\n").writerows(rows)


WRITERS: dict[ExportFormat, Callable[[SplitExport], None]] = {
    "megatron": write_megatron,
    "llmc": write_llmc,
    "datatrove": write_datatrove,
    "nanotron": write_nanotron,
    "olmo": write_olmo,
    "parquet": write_parquet,
}
