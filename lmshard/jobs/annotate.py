"""The annotate job: give a dataset's documents more fields, from a table that is joined on a key.

The table is read as any input is, and spooled as pairs of a key and its packed values. DuckDB joins those with the
documents' keys, and spills to the disk what does not fit its memory. Each shard then gets a new file of fields, and one
new manifest names them all, so the dataset has either all of the annotation or none.
"""

import glob
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

import duckdb
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmshard.display import Observer
from lmshard.errors import LmshardError, brief
from lmshard.fields import MISSING, match_name
from lmshard.format import layout
from lmshard.format.columns import BUILT_IN, PART, ROW, SOURCE, TypeConflict, Types, fields_files, settled, widened
from lmshard.format.events import is_bad
from lmshard.format.tables import GROUP_ROWS, origin_columns, schema_of
from lmshard.inputs.batches import BrokenFile, Reading, RecordBatch
from lmshard.inputs.discover import Finder
from lmshard.inputs.input import Input, suggested_format
from lmshard.inputs.keep import MEND_FIELD, pack_values, typed
from lmshard.inputs.records import Records
from lmshard.jobs.dataset import DatasetOutput, commit_fields, finished_file, is_unfinished_append
from lmshard.jobs.fields import array_of, columns_of, write_fields
from lmshard.options.commands import AnnotateOptions
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import match_exclusions, read_exclusions
from lmshard.read.split import Split
from lmshard.runner.workspace import Workspace
from lmshard.where.evaluate import Cell, field_value, from_cell, from_json

_SPOOLED = pa.schema([("key", pa.string()), ("packed", pa.binary())])
_KEYS = pa.schema([("document", pa.int64()), ("key", pa.string())])
_DUCKDB = {"memory_limit": "320MB", "threads": 1, "preserve_insertion_order": False}
_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_PANDAS_INDEX = ("", "__index_level_0__")  # as CSV and parquet name one that has no name
_SIDES = ("documents", "table")
_SPOOLED_ROWS = 1 << 16  # in a row group


def annotate(options: AnnotateOptions, observer: Observer) -> dict[str, Any]:
    location = Dataset(options.dataset).location
    inputs = Finder(observer.warn, any_extension=options.format is not None).find(options.inputs)
    with DatasetOutput(location).lock() as record, ExitStack() as stack:
        dataset = Dataset(options.dataset)
        manifest = dataset.require_manifest("annotate")
        if is_unfinished_append(record, manifest):
            raise LmshardError(f"An append to {location} is unfinished. Finish it with its own command first.")
        on = {_stored_field(dataset, each.partition("=")[0]): each.rpartition("=")[2] for each in options.on}
        output = DatasetOutput(location, manifest)
        output.discard_pending()
        output.reserve()
        workspace = Workspace(output.work, output.start())
        stack.callback(lambda: DatasetOutput(location, Dataset(options.dataset).manifest).discard_pending())
        stack.enter_context(workspace.in_use(keep_failures=False))
        beside = None if location.is_remote else str(workspace.folder)
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="lmshard-", dir=beside))

        table = _Table(options, dataset, on)
        try:
            _spool(f"{scratch}/table", _SPOOLED, table.read(inputs, observer))
        finally:
            observer.end(failed=not table.is_read)
        _spool(f"{scratch}/documents", _KEYS, _document_keys(dataset, list(on)))
        merger = _Merger(dataset, table.types, options)
        try:
            settings: Any = _DUCKDB | _OFFLINE | {"temp_directory": f"{scratch}/spilled"}
            with closing(duckdb.connect(config=settings)) as database:
                matches = _joined(database, scratch, ", ".join(options.on)) if table.rows else iter(())
                written = merger.write(matches, workspace, observer)
        except duckdb.Error as error:
            raise LmshardError(f"The join failed ({brief(error)}). Check that {scratch} had room.") from None
        before = {shard: manifest["files"][name] for shard, name in fields_files(manifest["files"]).items()}
        if written != before:
            commit_fields(location, workspace, manifest, merger.types, written)
    return {
        "path": str(location),
        "fields": list(table.types),
        "rows": table.rows,
        "documents": merger.documents,
        "matched": merger.matched,
        "unmatched": merger.documents - merger.matched,
        "changed": written != before,
    }


def _stored_field(dataset: Dataset, field: str) -> str:
    path = dataset.fields.locate(field, "--on").path
    if len(path) > 1 or dataset.fields.types[path[0]] not in ("string", "int", "float"):
        raise LmshardError(f"--on takes a field of text or numbers, and {field!r:.80} is none. Name another.")
    return path[0]


def _keys(columns: list[list[Any]]) -> list[str | None]:
    """As text, so that 7 in one format meets "7" or 7.0 in another. A key with a null in it meets nothing."""

    def spelled(value: Any) -> str | None:
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        return None if value is None else str(value)

    texts = [column if set(map(type, column)) <= {str} else list(map(spelled, column)) for column in columns]
    return texts[0] if len(texts) == 1 else [None if None in parts else "\0".join(parts) for parts in zip(*texts)]


def _as_keys_of(kind: str, values: list[Any]) -> list[Any]:
    """Where the dataset has numbers, the text 7.0 is one too."""

    def number(text: str) -> Any:
        found = Cell(text).number()
        return text if found is None else found

    return values if kind == "string" else [number(value) if isinstance(value, str) else value for value in values]


def _spool(path: str, schema: Any, batches: Iterable[tuple[Any, Any]]) -> None:
    with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
        pending: list[Any] = []
        for columns in batches:
            pending.append(pa.record_batch(list(columns), schema))
            if sum(map(len, pending)) >= _SPOOLED_ROWS:
                writer.write_table(pa.Table.from_batches(pending, schema))
                pending = []
        writer.write_table(pa.Table.from_batches(pending, schema))


class _Table:
    """The user's. Once it has been read, this knows the types of its fields."""

    def __init__(self, options: AnnotateOptions, dataset: Dataset, on: dict[str, str]) -> None:
        """`on` has the table's name for each key of the dataset."""
        self._options, self._dataset, self._on, self._keys = options, dataset, on, list(on.values())
        self._reading = Reading(None, tuple(self._keys), options.format, options.encoding)
        self.types: Types = {options.as_: "bool"} if options.as_ else {}
        self.rows = 0
        self.is_read = False

    def read(self, inputs: list[Input], observer: Observer) -> Iterator[tuple[list[str | None], list[bytes]]]:
        """Each row's key, and its other values."""
        observer.begin("table", len(inputs), 0, sum(item.size or 0 for item in inputs), 0)
        for item, done in zip(inputs, itertools.accumulate(item.size or 0 for item in inputs)):
            try:
                yield from map(self._pairs, self._columns(item, observer))
            except TypeConflict as error:
                raise LmshardError(f"{item.name}: {error}. {MEND_FIELD}.") from None
            except BrokenFile as error:
                raise LmshardError(f"{item.name}{f', line {error.line}' if error.line else ''}: {error}.") from None
            observer.advance(done, 0)
        self.is_read = True
        if not self.types:
            raise LmshardError("The table has nothing but keys. To mark the documents that it lists, pass --as NAME.")

    def _columns(self, item: Input, observer: Observer) -> Iterator[dict[str, list[Any]]]:
        """Some rows at a time, with the keys first."""
        reading, form = self._reading, self._options.format or suggested_format(item.name)
        if form == "text" or (form is None and self._options.as_ and self._is_plain_text(item)):
            yield from self._lines(item)
            return
        outline = Records(item, reading, peek=True)
        names: dict[str, Any] = next(iter(outline.first_records()), {})
        if "content_id" in names and SOURCE in self._on:
            yield from self._listed(item, observer)
            return
        if outline.format in ("parquet", "arrow"):
            others = [] if self._options.as_ else self._others(names)
            keep = (*self._keys, *others)
            for batch in Records(item, msgspec.structs.replace(reading, keep=keep)):
                _require_sound(batch, self._keys)
                yield dict(zip(keep, batch.kept.columns)) if batch.kept else {}
            return
        convert = from_json if outline.format in ("json", "jsonl") else from_cell
        for batch in Records(item, reading):
            _require_sound(batch, self._keys)
            others = [] if self._options.as_ else self._others(name for record in batch.values for name in record)
            columns = {key: [field_value(record, key, convert) for record in batch.values] for key in self._keys}
            yield columns | {name: [convert(name, record.get(name)) for record in batch.values] for name in others}

    def _listed(self, item: Input, observer: Observer) -> Iterator[dict[str, list[Any]]]:
        """A list of `find` or `show` is matched as `exclude` matches it: by its inputs' content."""
        if not self._options.as_ or self._on.keys() != {SOURCE, ROW}:
            raise BrokenFile(f"this is a list of documents. Pass --on {SOURCE},{ROW}, and the field to set with --as")
        (listed,) = match_exclusions(read_exclusions(item.name), [self._dataset], observer.warn)
        assert listed, "a list that matches no input is refused"
        for split in _splits(self._dataset):
            for first in range(0, len(split.index), _SPOOLED_ROWS):
                entries = split.entries(first, min(len(split.index), first + _SPOOLED_ROWS))
                found = origin_columns(entries[listed.holds(entries)], self._dataset.sources)
                yield {key: found[name].to_pylist() for name, key in self._on.items()}

    def _is_plain_text(self, item: Input) -> bool:
        records = Records(item, Reading(self._keys[0], encoding=self._options.encoding), peek=True)
        with suppress(BrokenFile):
            records.first_records()
        return records.format == "text"

    def _lines(self, item: Input) -> Iterator[dict[str, list[Any]]]:
        if not self._options.as_ or len(self._keys) > 1:
            raise BrokenFile("this is a list of keys. Name one field with --on, and the one to set with --as")
        for batch in Records(item, Reading(None, None, "text", self._options.encoding, "\n")):
            _require_sound(batch, [])
            yield {self._keys[0]: [line.strip() for line in batch.values]}

    def _others(self, names: Iterable[str]) -> list[str]:
        """What a table has of the built-in fields came from a dataset's own table."""
        distinct = dict.fromkeys(names)
        left_out = {*BUILT_IN, PART, *_PANDAS_INDEX, *(match_name(distinct, key) for key in self._keys)}
        return [name for name in distinct if name not in left_out]

    def _pairs(self, columns: dict[str, list[Any]]) -> tuple[list[str | None], list[bytes]]:
        if not columns or not columns[self._keys[0]]:
            return [], []
        keys = [columns[key] for key in self._keys]
        columns = {name: values for name, values in columns.items() if name not in self._keys}
        if lacking := next((key for key, values in zip(self._keys, keys) if MISSING in values), None):
            raise BrokenFile(
                f"a record lacks the field {lacking!r}. If the table has another name for it, write --on {lacking}=NAME"
            )
        self.rows += len(keys[0])
        keys = [_as_keys_of(self._dataset.fields.types[name], values) for name, values in zip(self._on, keys)]
        if not columns:
            return _keys(keys), [pack_values({})] * len(keys[0])
        names = sorted(columns)
        values, kinds = zip(*(typed(name, columns[name]) for name in names))
        self.types = widened(self.types, dict.fromkeys(columns) | dict(zip(names, kinds)))
        rows = ({name: value for name, value in zip(names, row) if value is not None} for row in zip(*values))
        return _keys(keys), list(map(pack_values, rows))


def _require_sound(batch: RecordBatch, keys: list[str]) -> None:
    for event in batch.events:
        if event.reason == "missing_field":
            raise BrokenFile(
                f"it has no field {keys[0]!r}. Its fields are: {', '.join(batch.fields)}. To join on one of those, "
                f"write --on {keys[0]}=NAME"
            )
        if is_bad(event.reason):
            raise BrokenFile(event.detail, event.line or event.row)


def _splits(dataset: Dataset) -> list[Split]:
    """In the order of their shards."""
    return [dataset.split("val"), dataset.split("train")]


def _document_keys(dataset: Dataset, on: list[str]) -> Iterator[tuple[Any, list[str | None]]]:
    before = 0
    for split in _splits(dataset):
        for chunk in dataset.fields.chunks(split, on, _SPOOLED_ROWS):
            yield np.arange(before, before + len(chunk)), _keys([column.to_pylist() for column in chunk.columns])
            before += len(chunk)


def _joined(database: Any, scratch: str, on: str) -> Iterator[tuple[int, bytes]]:
    """The number of each document that has a row, in order, with that row's values. A row may stand twice."""

    def file(name: str) -> str:
        return "'" + f"{scratch}/{name}".replace("'", "''") + "'"

    def read(name: str) -> str:
        return f"read_parquet({glob.escape(file(name))}, hive_partitioning = false)"

    # Each statement has one operator that spills. Two at once would run out of memory.
    differ = "key IS NOT NULL AND min(hash(packed)) <> max(hash(packed))"
    if twice := database.execute(f"SELECT key FROM {read('table')} GROUP BY key HAVING {differ} LIMIT 1").fetchone():
        raise LmshardError(f"The key {_shown(twice[0])} stands twice in the table, with different values. Keep one.")
    join = f"SELECT document, packed FROM {read('documents')} JOIN {read('table')} USING (key)"
    database.execute(f"COPY ({join}) TO {file('joined')} (FORMAT parquet)")
    result = database.execute(f"SELECT document, packed FROM {read('joined')} ORDER BY document")
    if not (rows := result.fetchmany(GROUP_ROWS)):
        ours, theirs = (database.execute(f"SELECT min(key) FROM {read(name)}").fetchone()[0] for name in _SIDES)
        raise LmshardError(
            f"No document matches a row on {on}. The dataset has keys such as {_shown(ours)}, and the table such as "
            f"{_shown(theirs)}. Check --on."
        )
    while rows:
        yield from rows
        rows = result.fetchmany(GROUP_ROWS)


def _shown(key: str | None) -> str:
    return "null" if key is None else ", ".join(f"{part!r:.100}" for part in key.split("\0"))


class _Merger:
    """Puts the new fields beside the old ones. Of a field that the dataset has, it fills the nulls."""

    def __init__(self, dataset: Dataset, new: Types, options: AnnotateOptions) -> None:
        self._dataset, self._new, self._options = dataset, new, options
        old = dataset.fields.stored
        self._filled = [] if options.overwrite else [name for name in new if name in old]
        try:
            self.types = settled(old | new | {name: widened({name: old[name]}, new)[name] for name in self._filled})
        except TypeConflict as error:
            raise LmshardError(f"In the table, {error}. Pass --overwrite to replace it, or rename it.") from None
        self.documents = self.matched = 0

    def write(self, matches: Iterator[tuple[int, bytes]], workspace: Workspace, observer: Observer) -> dict[int, str]:
        """Each shard's file, and its checksum by the shard's number."""
        self._matches = matches
        self._next = next(matches, None)
        splits, written = _splits(self._dataset), {}
        shards = [(split, at) for split in splits for at in range(len(split.shards))]
        with observer.stage("fields", len(shards), sum(len(split.tokens) for split in splits)) as advance:
            for split, at in shards:
                first, last = split.index.edges[at : at + 2]
                tables = (
                    self._table(split, low, min(last, low + GROUP_ROWS)) for low in range(first, last, GROUP_ROWS)
                )
                shard = split.shards[at]
                file = finished_file(workspace.folder, layout.FIELDS, shard.number)
                written[shard.number] = write_fields(file, self.types, tables)
                advance(shard.tokens)
        return written

    def _table(self, split: Split, first: int, last: int) -> Any:
        rows: list[dict[str, Any] | None] = [None] * (last - first)
        while self._next and self._next[0] < self.documents + len(rows):
            rows[self._next[0] - self.documents] = msgspec.msgpack.decode(self._next[1])
            self._next = next(self._matches, None)
        self.documents += len(rows)
        self.matched += len(rows) - rows.count(None)

        columns = columns_of(self.types)
        old = self._dataset.fields.read(
            split, first, last, [name for name in columns if name not in self._new] + self._filled
        )
        arrays = {name: old[name] for name in old.column_names}
        for name in self._new:
            values = [row is not None if self._options.as_ else (row or {}).get(name) for row in rows]
            new = array_of(name, values, self.types[name])
            arrays[name] = self._filled_in(name, old[name], new, split, first) if name in self._filled else new
        return pa.table([arrays[name] for name in columns], names=list(columns)).cast(schema_of(columns))

    def _filled_in(self, name: str, old: Any, new: Any, split: Split, first: int) -> Any:
        pairs = list(zip(old.cast(new.type).to_pylist(), new.to_pylist()))
        for number, (before, now) in enumerate(pairs, first):
            if None not in (before, now) and before != now:
                raise LmshardError(
                    f"{self._dataset.location} has the field {name!r} already, with other values: {split.name} "
                    f"document {number} has {before!r:.60}, and the table gives {now!r:.60}. Pass --overwrite to "
                    "replace the field, or rename it."
                )
        return pa.array([now if before is None else before for before, now in pairs], new.type)
