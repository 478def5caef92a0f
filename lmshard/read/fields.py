"""The fields of a dataset's documents, as Arrow tables. The loader never imports this.

Some come from the index, and every dataset has them. The others lie in a parquet file for each shard, which has a row
for each entry of that shard's index.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from lmshard.errors import ConditionError, LmshardError, did_you_mean
from lmshard.format import columns
from lmshard.format.arrays import damaged, missing
from lmshard.format.columns import BUILT_IN, Types
from lmshard.format.layout import Array
from lmshard.format.manifest import read_manifest, state_with_checksum
from lmshard.format.tables import GROUP_ROWS, integers, origin_columns, schema_of
from lmshard.read.split import Split
from lmshard.where.arrow import FieldPath, TableColumns, locate_field
from lmshard.where.evaluate import evaluate
from lmshard.where.parse import fields_of, parse

if TYPE_CHECKING:
    from lmshard.read.dataset import Dataset

_CHUNK_DOCUMENTS = 1 << 20


class _Annotated(Exception):
    """The files were replaced during a read, which starts again so that it mixes no old values with new ones."""


class Fields:
    """Those of one dataset, with all that it had been annotated with when this was made."""

    def __init__(self, dataset: "Dataset") -> None:
        self._dataset = dataset
        self._read_listing()

    def _read_listing(self) -> None:
        """An annotation replaces the files, so the manifest that the dataset was opened with may be out of date."""
        dataset = self._dataset
        now = dataset.manifest and read_manifest(dataset.location)
        if dataset.manifest and now and state_with_checksum(now, dataset.manifest["checksum"]) is None:
            raise LmshardError(f"{dataset.location} has changed since it was opened. Open it again.")
        self.stored: Types = now.get("fields", {}) if now else {}
        self.types = BUILT_IN | self.stored
        self._checksums = now["files"] if now else {}
        self._files = columns.fields_files(self._checksums)
        self._open = functools.lru_cache(maxsize=2)(self._open_file)
        self._group = functools.lru_cache(maxsize=4)(self._read_group)

    def locate(self, field: str, flag: str) -> FieldPath:
        """Raises unless the dataset has it."""
        if path := locate_field(schema_of(self.types), field):
            return path
        hint = did_you_mean(field, self.types, likeness=0.7)
        remedy = hint or "Add it with `lmshard annotate`, or keep it with `tokenize --keep`."
        raise LmshardError(
            f"{self._dataset.location} has no field {field!r:.80}, which {flag} names. Its fields are: "
            f"{', '.join(self.types):.1000}. {remedy}"
        )

    def require_condition(self, where: str) -> dict[str, FieldPath]:
        """Where each field that the condition names lies. Raises if one is lacking."""
        return {field: self.locate(field, "--where") for field in fields_of(parse(where))}

    def passing(self, split: Split, first: int, last: int, where: str) -> Array:
        """For each of documents [first, last), whether it meets the condition."""
        paths = self.require_condition(where)
        names = list(dict.fromkeys(path.path[0] for path in paths.values())) or [columns.ROW]
        passed, error = evaluate(parse(where), TableColumns(self.read(split, first, last, names), paths))
        if error:
            raise ConditionError(f"{self._dataset.location}, {split.name} document {first + len(passed)}: {error}.")
        return passed

    def table(self, split: Split) -> Any:
        chunks = list(self.chunks(split, list(self.types)))
        return pa.concat_tables(chunks) if chunks else schema_of(self.types).empty_table()

    def chunks(self, split: Split, names: Sequence[str], documents: int = _CHUNK_DOCUMENTS) -> Iterator[Any]:
        """All of a split, so many documents at a time."""
        for first in range(0, len(split.index), documents):
            yield self.read(split, first, min(len(split.index), first + documents), names)

    def values(self, split: Split, documents: Array, names: Sequence[str]) -> dict[str, list[Any]]:
        tables = list(self.take(split, documents, names))
        return {name: [value for table in tables for value in table[name].to_pylist()] for name in names}

    def take(self, split: Split, documents: Array, names: Sequence[str]) -> Iterator[Any]:
        """A row for each of these documents, which may repeat and come in any order, in tables of GROUP_ROWS.

        Arrow's own `take` first joins a column's chunks, which fails at 2 GB of text. So it is given a group at a time.
        """
        if not len(documents):
            return
        distinct, positions = np.unique(documents, return_inverse=True)
        starts = np.flatnonzero(np.diff(distinct // GROUP_ROWS, prepend=-1))
        groups = [
            self.read(split, int(some[0]), int(some[-1]) + 1, names).take(integers(some - some[0]))
            for some in np.split(distinct, starts[1:])
        ]
        for at in range(0, len(positions), GROUP_ROWS):
            rows, order = np.unique(positions[at : at + GROUP_ROWS], return_inverse=True)
            by_group = zip(groups, starts, np.split(rows, rows.searchsorted(starts[1:])))
            ascending = pa.concat_tables(group.take(integers(some - start)) for group, start, some in by_group)
            yield ascending.take(integers(order))

    def read(self, split: Split, first: int, last: int, names: Sequence[str]) -> Any:
        """These fields of documents [first, last), of which there is at least one."""
        found: dict[str, Any] = {}
        if BUILT_IN.keys() & names:
            entries = split.entries(first, last)
            self._dataset.require_listed(entries)
            found = origin_columns(entries, self._dataset.sources)
            if columns.TRAINED_TOKENS in names:
                found[columns.TRAINED_TOKENS] = integers(_trained_tokens(split, entries))
        if wanted := tuple(name for name in names if name not in BUILT_IN):
            spans = split.index.spans(first, last)
            try:
                stored = pa.concat_tables(
                    [self._rows(split.shards[at].number, low, high, wanted) for at, low, high in spans]
                )
            except _Annotated:
                return self.read(split, first, last, names)
            found |= {name: stored[name] for name in wanted}
        return pa.Table.from_arrays([found[name] for name in names], names=list(names))

    def of_document(self, split: Split, number: int) -> dict[str, Any]:
        """The stored ones."""
        return self.read(split, number, number + 1, list(self.stored)).to_pylist()[0] if self.stored else {}

    def _rows(self, shard: int, low: int, high: int, names: tuple[str, ...]) -> Any:
        """A field that a shard's file lacks is null there, and one that has widened since is cast."""
        schema = schema_of({name: self.stored.get(name) for name in names})
        table = None
        if shard in self._files:
            groups = range(low // GROUP_ROWS, -(-high // GROUP_ROWS))
            table = pa.concat_tables(self._group(shard, group, names) for group in groups)
            table = table.slice(low - groups[0] * GROUP_ROWS, high - low)
        present = table.column_names if table is not None else []
        arrays = [
            table[field.name].cast(field.type) if table and field.name in present else pa.nulls(high - low, field.type)
            for field in schema
        ]
        return pa.Table.from_arrays(arrays, schema=schema)

    def _read_group(self, shard: int, group: int, names: tuple[str, ...]) -> Any:
        file = self._open(shard)
        # By position, since pyarrow takes a name with a dot for a path, and a path for all that begin with it.
        tops = [path[0] for path in file.reader.column_paths]
        leaves = [leaf for leaf, top in enumerate(tops) if top in (columns.ROW, *names)]
        return file.reader.read_row_group(group, leaves, use_threads=False)

    def _open_file(self, shard: int) -> Any:
        name = self._files[shard]
        file = self._dataset.location / name
        try:
            data = file.read()
        except FileNotFoundError:
            self._read_listing()
            if self._files[shard] == name:
                raise missing(file) from None
            raise _Annotated from None
        if xxhash.xxh3_128_hexdigest(data) != self._checksums[name]:
            raise damaged(file)
        return pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)


def _trained_tokens(split: Split, entries: Array, step: int = 1 << 22) -> Array:
    """The mask is read a stretch at a time."""
    starts, ends = entries["start"], entries["end"]
    if split.mask is None:
        return np.asarray(ends - starts)
    edges = np.column_stack([starts, ends]).ravel()
    before = np.zeros(len(edges), np.int64)  # the trained tokens before each edge
    total = 0
    for at in range(int(starts[0]), int(ends[-1]), step):
        counts = np.cumsum(split.mask[at : min(at + step, int(ends[-1]))], dtype=np.int32)
        low, high = edges.searchsorted([at, at + len(counts)], "right")
        before[low:high] = total + counts[edges[low:high] - at - 1].astype(np.int64)
        total += int(counts[-1])
    return before[1::2] - before[::2]
