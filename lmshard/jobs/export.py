"""The export job: copy a dataset into another trainer's format.

It runs in the driver, a shard at a time, and checks each shard before it copies it. Each format has a writer, which
takes one split. All numbers are little-endian. The files are committed with a list of their checksums.
"""

import csv
import gzip
import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, BinaryIO, NamedTuple, cast

import msgspec
import numpy as np

from lmshard.display import Observer
from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.foreign import LLMC_MOST_TOKENS, LlmcHeader, MegatronHeader
from lmshard.format.layout import IGNORE, Array
from lmshard.format.manifest import shard_entry
from lmshard.format.writing import Hashing, check_index, check_shard
from lmshard.jobs.copying import copy_ranges, excluded_from, laid_end_to_end, reading_fields, warn_of_no_match
from lmshard.jobs.output import Checksums, Output
from lmshard.options.commands import ExportFormat, ExportOptions
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import Excluded
from lmshard.read.split import Split
from lmshard.runner.workspace import Workspace
from lmshard.storage import Location, locate

_HOME = f".{layout.WORK}"
_MADE_BY_MKFS = "lost+found"  # which an empty mount point holds
_TABLE_TOKENS = 1 << 22
_CHUNK_DOCUMENTS = 1 << 22
_INT32_END = 1 << 31
# The parquet export's columns, for any kind of dataset, and others that transformers or TRL would take for their own.
_RESERVED_COLUMNS = (
    *("input_ids", "loss_mask", "labels", "seq_lengths", "source", "row", "subject", "choice_token_ids"),
    *("attention_mask", "position_ids", "completion_mask", "assistant_masks"),
)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_TOKENIZER_FILE_NAME = re.compile(r".*\.(json|model|tiktoken)(\.v\d\w*)?")


class Exported(NamedTuple):
    files: list[str]  # their names
    excluded_documents: int
    excluded_tokens: int


def export(options: ExportOptions, observer: Observer) -> Exported:
    dataset = Dataset(options.dataset)
    _require_fit(dataset, options.format)
    excluded = excluded_from(dataset, options.exclude, observer)
    if excluded and dataset.manifest:  # a shard that seems to be excluded whole is never checked again
        check_index(dataset.location, dataset.manifest)
    kept = {name: _kept_of(dataset.split(name), excluded) for name in dataset.splits}
    shards = [shard for of_split in kept.values() for shard in of_split.shards]
    if not shards:
        raise LmshardError(f"--exclude leaves nothing of {dataset.location}. Check the list.")
    if excluded and not any(of_split.excluded_tokens for of_split in kept.values()):
        warn_of_no_match(excluded, dataset, observer)
    target = locate(options.out).resolved()
    for folder in (layout.SHARDS, layout.INDEX, layout.MASKS):
        if f"{target}/".startswith(f"{dataset.location.resolved() / folder}/"):
            raise LmshardError(f"{target} lies among the dataset's own files. Choose another -o.")
    same_fields: AbstractContextManager[None] = nullcontext()
    if options.format == "parquet" and dataset.fields.stored:
        same_fields = reading_fields(dataset.location, dataset.require_manifest("export")["checksum"], "exported")
        for field, column in _field_columns(dataset).items():
            if column != field:
                observer.warn(f"The field {field} is exported as {column}, since its name has another meaning there.")
    tokens = sum(shard.tokens for shard in shards)
    with (
        _ExportOutput(target).replacing(options.overwrite) as files,
        observer.stage("export", len(shards), tokens) as add_tokens,
        same_fields,
    ):
        for name, of_split in kept.items():
            if of_split.shards:
                WRITERS[options.format](_SplitExport(dataset, dataset.split(name), of_split.shards, files, add_tokens))
            else:
                observer.warn(f"Every document of the {name} split is excluded, so the export has none.")
    return Exported(
        sorted(files.checksums),
        sum(of_split.excluded_documents for of_split in kept.values()),
        sum(of_split.excluded_tokens for of_split in kept.values()),
    )


def _require_fit(dataset: Dataset, form: str) -> None:
    manifest = dataset.manifest if form == "llmc" else dataset.require_manifest(f"the {form} format")
    if manifest is None or form == "parquet":
        return
    if layout.has_masks(manifest["kind"]):
        raise LmshardError(
            f"The {form} format has no loss masks, so a trainer would learn the prompts of this {manifest['kind']} "
            "dataset too. Export as parquet."
        )
    if manifest["packing"]:
        raise LmshardError(f"The {form} format cannot hold packed rows. Export the unpacked dataset, or as parquet.")


# The folder that an export goes to.


class _Listing(msgspec.Struct):
    files: dict[str, str]  # checksums by name


class _ExportOutput(Output):
    """A folder that holds one export and nothing else. Only a file that still matches its checksum is removed."""

    whole_folders = layout.EXPORT_FOLDERS
    remedy = "Move it, or choose a new or empty folder for -o"

    def __init__(self, target: Location) -> None:
        self._is_renamed_whole = _can_rename(target)
        home = target.parent / f".{target.name}{_HOME}" if self._is_renamed_whole else target / _HOME
        super().__init__(target, root=target, home=home, listing=layout.EXPORT_LISTING)

    def listed(self) -> Checksums:
        try:
            files = msgspec.json.decode((self.root / self.listing).read(), type=_Listing).files
        except (FileNotFoundError, msgspec.DecodeError, UnicodeError):
            return {}
        return {**files, self.listing: None}

    def present(self) -> list[str]:
        names = sorted(set(self.root.names()) - {_HOME, _MADE_BY_MKFS})
        for folder in layout.EXPORT_FOLDERS:
            if folder in names and (self.root / folder).is_folder():
                names.remove(folder)
                names += sorted(f"{folder}/{name}" for name in (self.root / folder).names())
        return names

    @contextmanager
    def replacing(self, overwrite: bool) -> Iterator["_NewFiles"]:
        """The new files take the place of the old when the block ends. If it fails, the old stay."""
        with self.lock():
            old_versions = self._versions()
            self._require_replaceable(overwrite)
            workspace = Workspace(self.work, self.start())
            try:
                new = _NewFiles(workspace.finished, self.root)
                new.folder.make_folder()
                if self._is_renamed_whole and self.root.exists():
                    new.folder.take_permissions_of(self.root)
                yield new
                if self._versions() != old_versions:
                    raise LmshardError(
                        f"Files in {self.root} changed during the export, so none was replaced. Export again."
                    )
                listing = json.dumps({"files": new.checksums}, indent=1).encode()
                if self._is_renamed_whole:
                    self.commit_folder(new.folder, listing)
                else:
                    self.discard()
                    self.commit(workspace, {name: new.folder / name for name in new.checksums}, new.checksums, listing)
            except BaseException:
                self.remove_run()  # an export does not resume
                raise

    def _require_replaceable(self, overwrite: bool) -> None:
        if (self.home / "new").exists():  # where release 0.1.0 staged an export, and may have moved the old one aside
            raise self.other_version(f"give it up by removing {self.home}")
        self.refuse_unknown_files()
        has_files = any(name != self.listing for name in self.present())
        if has_files and not overwrite and not self.journal():  # a journal is left by a commit that was killed
            raise LmshardError(
                f"{self.root} holds an export already. Choose another -o, or pass --overwrite to replace it."
            )
        self.refuse_changed_files()

    def _versions(self) -> dict[str, object]:
        """To notice a change without reading the files a second time."""
        names = self.present()
        infos = self.root.map_concurrently(lambda name: (self.root / name).info(), names)
        return {name: info and info.version for name, info in zip(names, infos)}


def _can_rename(target: Location) -> bool:
    """Whether the new folder can take the target's place in one step. Not if an export has begun within it."""
    if target.is_remote:
        return False
    return not target.is_folder() or (target.can_move() and {_MADE_BY_MKFS, _HOME}.isdisjoint(target.names()))


class _NewFiles:
    """The files of an export, while they are written."""

    def __init__(self, folder: Location, target: Location) -> None:
        self.folder = folder
        self.target = target  # where they will be
        self.checksums: dict[str, str] = {}

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        (self.folder / name).parent.make_folder()
        with (self.folder / name).writing() as file:
            hashing = Hashing(file)
            yield cast(BinaryIO, hashing)
        self.checksums[name] = hashing.digest.hexdigest()

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)


# The shards that an export copies, without the documents that it leaves out.


class _KeptShard(NamedTuple):
    """What is kept of one shard of a split. It holds no array, so a list of them is small."""

    split: Split
    at: int  # the shard's index in the split
    excluded: Excluded | None  # None if the whole shard is kept
    tokens: int  # without padding

    @property
    def number(self) -> int:
        return self.split.shards[self.at].number

    def entries(self) -> Array:
        """Of the index. Their `start` and `end` are offsets in the whole shard."""
        index = self.split.index.file(self.at)
        return index if self.excluded is None else index[~self.excluded.holds(index)]

    def documents(self) -> Array:
        """The number in the split of each of `entries`."""
        index = self.split.index
        numbers = np.arange(index.edges[self.at], index.edges[self.at + 1])
        return numbers if self.excluded is None else numbers[~self.excluded.holds(index.file(self.at))]

    def lengths(self) -> Array:
        entries = self.entries()
        return np.asarray(entries["end"] - entries["start"])

    def chunks(self) -> Iterator[Array]:
        """The tokens of an unpacked shard."""
        tokens = self.split.tokens.unread(self.at)
        if self.excluded is None:  # a bare folder has no index
            starts, ends = np.array([0]), np.array([len(tokens)])
        else:
            entries = self.entries()
            starts, ends = entries["start"], entries["end"]
        return copy_ranges([tokens], np.zeros_like(starts), starts, ends)


class _KeptSplit(NamedTuple):
    shards: list[_KeptShard]  # those with anything left
    excluded_documents: int
    excluded_tokens: int


def _kept_of(split: Split, excluded: Excluded | None) -> _KeptSplit:
    shards = []
    documents = tokens = 0
    for at, shard in enumerate(split.shards):
        its_tokens = 0
        if excluded:
            index = split.index.file(at)
            left_out = index[excluded.holds(index)]
            its_tokens = int((left_out["end"] - left_out["start"]).sum())
            is_packed = "offset" in (left_out.dtype.names or ())
            documents += int(np.count_nonzero(left_out["offset"] == 0)) if is_packed else len(left_out)
            tokens += its_tokens
        if left := shard.tokens - shard.padding - its_tokens:
            shards.append(_KeptShard(split, at, excluded if its_tokens else None, left))
    return _KeptSplit(shards, documents, tokens)


class _SplitExport(NamedTuple):
    """What a format's writer is given."""

    dataset: Dataset
    split: Split
    kept: list[_KeptShard]
    files: _NewFiles
    add_tokens: Callable[[int], None]  # to the progress shown

    def shards(self, some: Sequence[_KeptShard] | None = None) -> Iterator[_KeptShard]:
        """Each one once its files are checked. It counts as done when the next is asked for."""
        for shard in self.kept if some is None else some:
            self._check(shard.number)
            yield shard
            self.add_tokens(shard.tokens)

    def _check(self, number: int) -> None:
        if manifest := self.dataset.manifest:
            check_shard(self.dataset.location, shard_entry(manifest, number))

    def name(self, number: int, suffix: str, joiner: str = "_") -> str:
        return f"{self.split.name}{joiner}{number:06}{suffix}"


# The parquet export: a table row for each document, or for each packed row.


def _write_parquet(export: _SplitExport) -> None:
    import pyarrow.parquet as pq

    for shard in export.shards():
        tables = _tables(export, shard)
        first = next(tables)
        name = export.name(shard.number, ".parquet", joiner="-")
        with export.files.writing(name) as file, pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)


def _tables(export: _SplitExport, shard: _KeptShard) -> Iterator[Any]:
    """One shard, in tables of a few million tokens that never divide a packed row."""
    import pyarrow as pa

    index = shard.entries()
    export.dataset.require_listed(index)
    row_tokens = export.dataset.seq_len or 1
    table_tokens = max(1, _TABLE_TOKENS // row_tokens) * row_tokens
    sources = pa.array(export.dataset.sources, pa.string())
    cuts = np.flatnonzero(np.diff(index["start"] // table_tokens)) + 1
    for entries, documents in zip(np.split(index, cuts), np.split(shard.documents(), cuts)):
        yield pa.table(_columns(export, shard.at, entries, sources, _fields_of(export, documents)))


def _field_columns(dataset: Dataset) -> dict[str, str]:
    """Each stored field's column. A reserved name gets a prefix, as often as it takes to be no other field's."""
    columns = {field: field for field in dataset.fields.stored}
    for field in columns.keys() & _RESERVED_COLUMNS:
        while columns[field] in columns:
            columns[field] = f"field_{columns[field]}"
    return columns


def _fields_of(export: _SplitExport, documents: Array) -> dict[str, Any]:
    """By their columns' names. `documents` ascend."""
    if not (columns := _field_columns(export.dataset)):
        return {}
    first, last = int(documents[0]), int(documents[-1]) + 1
    table = export.dataset.fields.read(export.split, first, last, list(columns)).take(documents - first)
    return {column: table[field].combine_chunks() for field, column in columns.items()}


def _columns(export: _SplitExport, at: int, entries: Array, sources: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """A table row is a document or a packed row, which keeps only the padding that aligns its documents."""
    import pyarrow as pa

    def lists(edges: Array, values: Any) -> Any:
        return pa.ListArray.from_arrays(pa.array(edges, pa.int32()), values)

    dataset, split = export.dataset, export.split
    lengths = entries["end"] - entries["start"]
    lengths += -lengths % split.align
    edges = np.append(0, np.cumsum(lengths))
    offsets = np.repeat(entries["start"] - edges[:-1], lengths) + np.arange(edges[-1])  # of the tokens, in the shard
    about = {"source": sources.take(entries["file"].copy()), "row": pa.array(entries["row"].copy())}
    ids = split.tokens.file(at)[offsets]
    mask = None if split.mask is None else split.mask.file(at)[offsets]
    labels = ids.astype(np.int32)
    if mask is not None:
        labels[~mask] = IGNORE
    if dataset.seq_len:
        labels[edges[:-1]] = IGNORE  # or the end of one document would be trained to give the start of the next
        labels[offsets >= np.repeat(entries["end"], lengths)] = IGNORE
        opens_row = np.diff(entries["start"] // dataset.seq_len, prepend=-1) != 0
        first_pieces = np.append(np.flatnonzero(opens_row), len(entries))
        of_pieces = {"seq_lengths": pa.array(lengths), **about}
        about = {name: lists(first_pieces, values) for name, values in of_pieces.items()}
        fields = {name: lists(first_pieces, values) for name, values in fields.items()}
        edges = edges[first_pieces]
    if choice := dataset.require_manifest("this format")["choice"]:
        about["subject"] = [choice["subjects"][str(code)] for code in entries["subject"].tolist()]
        about["choice_token_ids"] = [choice["letter_ids"][:count] for count in entries["choices"].tolist()]
    columns = {"input_ids": lists(edges, pa.array(ids).cast(pa.int32()))}
    if mask is not None:
        columns["loss_mask"] = lists(edges, pa.array(mask))
    if mask is not None or dataset.seq_len:
        about["labels"] = lists(edges, pa.array(labels))
    return columns | about | fields


# The formats that hold flat streams of tokens.


def _write_tokens(file: BinaryIO, shard: _KeptShard, dtype: Any = None) -> None:
    for chunk in shard.chunks():
        file.write(chunk.astype(dtype or chunk.dtype, copy=False).data)


def _write_megatron(export: _SplitExport) -> None:
    if export.dataset.require_manifest("this format")["tokenizer"]["vocab_size"] > _INT32_END:
        raise LmshardError("Megatron's ids are int32, and this vocabulary is larger. Export as parquet.")
    dtype = np.dtype("<u2" if export.dataset.dtype == np.uint16 else "<i4")
    with export.files.writing(f"{export.split.name}.bin") as file:
        for shard in export.shards():
            _write_tokens(file, shard, dtype)
    with export.files.writing(f"{export.split.name}.idx") as file:
        _write_megatron_index(file, export.kept, dtype)


def _write_megatron_index(file: BinaryIO, shards: list[_KeptShard], dtype: np.dtype[Any]) -> None:
    """Each document is one sequence."""
    documents = sum(len(shard.entries()) for shard in shards)
    file.write(MegatronHeader.of(dtype, sequences=documents, documents=documents).to_bytes())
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


def _write_llmc(export: _SplitExport) -> None:
    if export.dataset.dtype != np.uint16:
        remedy = "Export as megatron or datatrove" if export.dataset.manifest else "Give the files to a loader instead"
        raise LmshardError(f"llm.c's tokens are uint16, and these are {export.dataset.dtype}. {remedy}.")
    for number, shards in enumerate(_llmc_files(export), 0 if export.split.name == "val" else 1):
        tokens = sum(shard.tokens for shard in shards)
        if tokens > LLMC_MOST_TOKENS:
            raise LmshardError("An llm.c file holds under 2**31 tokens. Tokenize again with a smaller --shard-tokens.")
        with export.files.writing(export.name(number, ".bin")) as file:
            file.write(LlmcHeader(export.dataset.dtype, tokens).to_bytes())
            for shard in export.shards(shards):
                _write_tokens(file, shard)


def _llmc_files(export: _SplitExport) -> list[list[_KeptShard]]:
    """The shards of each file. llm.c aborts on a file that is shorter than a step, so none is under half a shard."""
    manifest = export.dataset.manifest
    usual = manifest["options"]["shard_tokens"] if manifest else max(shard.tokens for shard in export.kept)
    files: list[list[_KeptShard]] = []
    sizes: list[int] = []
    for shard in export.kept:
        one_is_short = bool(files) and 2 * min(sizes[-1], shard.tokens) < usual
        if one_is_short and sizes[-1] + shard.tokens <= LLMC_MOST_TOKENS:
            files[-1].append(shard)
            sizes[-1] += shard.tokens
        else:
            files.append([shard])
            sizes.append(shard.tokens)
    return files


def _write_datatrove(export: _SplitExport) -> None:
    _write_ds_files(export, "", export.dataset.require_manifest("this format")["tokenizer"]["name"])


def _write_nanotron(export: _SplitExport) -> None:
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


def _write_ds_files(export: _SplitExport, folder: str, tokenizer: str) -> None:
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


def _write_olmo(export: _SplitExport) -> None:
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


WRITERS: dict[ExportFormat, Callable[[_SplitExport], None]] = {
    "megatron": _write_megatron,
    "llmc": _write_llmc,
    "datatrove": _write_datatrove,
    "nanotron": _write_nanotron,
    "olmo": _write_olmo,
    "parquet": _write_parquet,
}
