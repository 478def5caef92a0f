"""Parquet and Arrow. Only the wanted columns are read, a batch at a time."""

import io
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lmshard.errors import brief
from lmshard.format.events import Event
from lmshard.lookup import find_path
from lmshard.sources import selection
from lmshard.sources.batches import BATCH_BYTES, NOT_UTF8, BrokenFile, Reading, RecordBatch
from lmshard.sources.inputs import Unit

_LOCAL_BUFFER, _REMOTE_BUFFER = 1 << 20, 4 << 20
_MOST_ROWS = 16_384
_DICTIONARY_ROWS = 256  # the stored size of a column says little of its real size when values repeat


def read_columnar(
    file: io.IOBase, form: str, unit: Unit, remote: bool, reading: Reading, advance: Callable[[float], None]
) -> Iterator[RecordBatch]:
    """`advance` is told what share of the file each batch stands for."""
    with _explained(form):
        if form == "parquet":
            yield from _read_parquet(file, unit, remote, reading, advance)
        else:
            yield from _read_arrow(file, reading, advance)


def read_outline(file: io.IOBase, form: str) -> dict[str, Any]:
    with _explained(form):
        return _outline(pq.read_schema(file) if form == "parquet" else _open_arrow(file).schema)


@contextmanager
def _explained(form: str) -> Iterator[None]:
    try:
        yield
    except BrokenFile:
        raise
    except (pa.ArrowException, OSError) as error:
        raise BrokenFile(f"the {form} file is damaged or cut short ({brief(error)}). Fetch it again") from None


class _Columns:
    """The part of a schema that a reading wants."""

    def __init__(self, schema: Any, reading: Reading, advance: Callable[[float], None]) -> None:
        self._reading, self._outline, self._row, self._advance = reading, _outline(schema), 0, advance
        self.row_share = 0.0  # of the file
        if reading.columns is None:
            chosen = selection.choose_field([self._outline], reading.text_fields)
            self.paths = [chosen[1]] if chosen else []
        else:
            found = (find_path(self._outline, column) for column in reading.columns)
            self.paths = list(dict.fromkeys(path[:1] for path in found if path))

    def lacking(self, count: int) -> Iterator[RecordBatch]:
        for first in range(0, count, _MOST_ROWS):
            rows = self._take_rows(min(_MOST_ROWS, count - first))
            events = [Event(row, "missing_field") for row in rows]
            yield RecordBatch([], [], self._row, events, selection.field_names(self._outline))

    def convert(self, table: Any) -> Iterator[RecordBatch]:
        if not self.paths:
            yield from self.lacking(len(table))
        elif self._reading.columns is None:
            column = table.column(self.paths[0][0])
            for name in self.paths[0][1:]:
                column = column.flatten()[column.type.get_field_index(name)]
            yield selection.keep_texts(self._to_python(column))
        else:
            batch = self._to_python(table.select([path[0] for path in self.paths]))
            batch.values = [{name: _without_nulls(value) for name, value in record.items()} for record in batch.values]
            batch.fields = selection.field_names(self._outline)
            yield batch

    def _take_rows(self, count: int) -> range:
        self._row += count
        self._advance(count * self.row_share)
        return range(self._row - count + 1, self._row + 1)

    def _to_python(self, data: Any) -> RecordBatch:
        rows = self._take_rows(len(data))
        try:
            return RecordBatch(rows, data.to_pylist(), self._row)
        except UnicodeDecodeError:
            valid: list[int] = []
            batch = RecordBatch(valid, [], self._row)
            for at, row in enumerate(rows):
                try:
                    batch.values += data.slice(at, 1).to_pylist()
                    valid.append(row)
                except UnicodeDecodeError:
                    batch.events.append(Event(row, "invalid_utf8", NOT_UTF8))
            return batch


def _outline(schema: Any) -> dict[str, Any]:
    """A record shaped like the schema."""

    def empty(kind: Any) -> Any:
        return _outline(kind) if pa.types.is_struct(kind) else [] if pa.types.is_nested(kind) else ""

    return {field.name: empty(field.type) for field in schema}


def _without_nulls(value: Any) -> Any:
    """A struct has every key that any row has. Dropping the null ones gives back the JSON that it was made from."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        is_map = bool(value) and isinstance(value[0], tuple)
        return _without_nulls(dict(value)) if is_map else [_without_nulls(item) for item in value]
    return value


def _read_parquet(
    file: io.IOBase, unit: Unit, remote: bool, reading: Reading, advance: Callable[[float], None]
) -> Iterator[RecordBatch]:
    size = file.seek(0, io.SEEK_END)
    buffer = _REMOTE_BUFFER if remote else _LOCAL_BUFFER
    parquet = pq.ParquetFile(file, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True)
    metadata, columns = parquet.metadata, _Columns(parquet.schema_arrow, reading, advance)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    rows = max(1, sum(group.num_rows for group in groups))
    columns.row_share = 1 / rows
    names = [".".join(path) for path in columns.paths]
    # Each piece of a row group goes to the unit whose share of the bytes matches its place among the rows.
    cuts, before = -(-unit.cuts // max(1, len(groups))), 0
    for number, group in enumerate(groups):
        edges = [group.num_rows * cut // cuts for cut in range(cuts + 1)]
        mine = [
            (low, high)
            for low, high in itertools.pairwise(edges)
            if low < high and unit.start <= (before + low) * size // rows < (unit.stop or size)
        ]
        if mine and not names:
            yield from columns.lacking(mine[-1][1] - mine[0][0])
        elif mine:
            at, low, high = 0, mine[0][0], mine[-1][1]
            for table in parquet.iter_batches(_batch_rows(group, names), [number], names, use_threads=False):
                first, at = max(0, low - at), at + len(table)
                if at > low:
                    yield from _in_slices(table.slice(first, len(table) - first - max(0, at - high)), columns)
                if at >= high:
                    break
            else:
                raise BrokenFile(f"row group {number} holds {at} of its {group.num_rows} rows. Fetch the file again")
        before += group.num_rows


def _batch_rows(group: Any, names: list[str]) -> int:
    chunks = [group.column(number) for number in range(group.num_columns)]
    stored = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.startswith(tuple(names)))
    if stored < 16 * group.num_rows:
        return _DICTIONARY_ROWS
    return int(min(_MOST_ROWS, max(1, BATCH_BYTES * group.num_rows // stored)))


def _in_slices(table: Any, columns: _Columns) -> Iterator[RecordBatch]:
    step = max(1, min(_MOST_ROWS, 2 * BATCH_BYTES * len(table) // max(1, table.nbytes)))
    for first in range(0, len(table), step):
        yield from columns.convert(table.slice(first, step))


def _open_arrow(source: Any) -> Any:
    source.seek(0)
    is_stream = source.read(6) != b"ARROW1"
    source.seek(0)
    return pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)


def _read_arrow(file: io.IOBase, reading: Reading, advance: Callable[[float], None]) -> Iterator[RecordBatch]:
    size = file.seek(0, io.SEEK_END)
    # A local file is mapped, so that one huge record batch costs no memory.
    source: Any = pa.memory_map(file.name) if isinstance(file, io.FileIO) and isinstance(file.name, str) else file
    reader = _open_arrow(source)
    is_stream = isinstance(reader, pa.ipc.RecordBatchStreamReader)
    columns, done = _Columns(reader.schema, reading, advance), 0
    for table in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        table.validate()
        share, done = (source.tell() - done) / size if is_stream else 1 / reader.num_record_batches, source.tell()
        columns.row_share = share / max(1, len(table))
        yield from _in_slices(table, columns)
    if is_stream:
        end = source.tell()
        source.seek(max(0, size - 8))
        if end != size or source.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
            raise BrokenFile(
                "the arrow stream does not close with its end marker, so it may be cut short. Fetch it again"
            )
