"""Turn the wanted columns of Arrow tables into batches of records."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lmshard.format.events import Event
from lmshard.lookup import find_path
from lmshard.sources import selection
from lmshard.sources.arrow_values import column_at, holds_json, is_plain, outline_of, with_json_parsed, without_nulls
from lmshard.sources.batches import BATCH_BYTES, STORED_NOT_UTF8, Reading, RecordBatch
from lmshard.sources.where.arrow_buffers import chosen_rows
from lmshard.sources.where.rejections import MISFIT, rejections
from lmshard.sources.where.sieve import Sieve

MOST_ROWS = 16_384  # in a batch
_SIFTED_BYTES = 4 << 20  # --where judges this much at once, so that the few rows that it keeps still fill a batch


class Columns:
    """The part of a schema that a reading wants."""

    def __init__(self, schema: Any, reading: Reading, advance: Callable[[float], None], sieve: Sieve | None) -> None:
        self._reading = reading
        self._advance = advance
        self._outline = outline_of(schema)
        self._row = 0
        self.row_share = 0.0  # the share of the file that one row stands for
        if reading.columns is None:
            chosen = selection.choose_field([self._outline], reading.text_fields)
            self.paths = [chosen.path] if chosen else []
        else:
            found = (find_path(self._outline, column) for column in reading.columns)
            names = [path[0] for path in found if path]
            if reading.other_columns:
                names += [
                    field.name for field in schema if schema.names.count(field.name) == 1 and is_plain(field.type)
                ]
            self.paths = [(name,) for name in dict.fromkeys(names)]
        self._json_columns = [field for field in schema if (field.name,) in self.paths and holds_json(field.type)]
        self._sieve = None
        self.all_paths = self.paths  # with those that only --where reads
        if sieve:
            from lmshard.sources.where.arrow_sieve import ArrowSieve  # which loads pyarrow's kernels

            self._sieve = ArrowSieve(sieve, schema, selection.field_names(self._outline))
            self.all_paths = list(dict.fromkeys(self.paths + self._sieve.paths))

    def lacking(self, count: int) -> Iterator[RecordBatch]:
        """Report the next `count` rows as having none of the wanted fields."""
        for first in range(0, count, MOST_ROWS):
            yield self._batch(None, self._take_rows(min(MOST_ROWS, count - first)))

    def convert(self, tables: Iterable[Any]) -> Iterator[RecordBatch]:
        if self._sieve is None:
            for table in _in_slices(tables, 2 * BATCH_BYTES):
                yield self._batch(self._wanted(table), self._take_rows(len(table)))
        else:
            for table in _gathered(_in_slices(tables, _SIFTED_BYTES)):
                yield from self._sifted(table)

    def _sifted(self, table: Any) -> Iterator[RecordBatch]:
        assert self._sieve
        passed, misfit = self._sieve.verdict(table)
        wanted = self._wanted(table)
        # Cut where the kept rows fill a batch. Only they are copied, and only they become Python values.
        rows_a_batch = max(1, 2 * BATCH_BYTES * len(table) // max(1, _bytes_in(table)))
        edges = [0, *np.flatnonzero(passed)[rows_a_batch::rows_a_batch].tolist(), len(passed)]
        for start, stop in itertools.pairwise(edges):
            first_row = self._take_rows(stop - start).start
            kept = passed[start:stop]
            data = None if wanted is None else chosen_rows(wanted.slice(start, stop - start), kept)
            batch = self._batch(data, (first_row + np.flatnonzero(kept)).tolist())
            batch.events += rejections(first_row + np.flatnonzero(~kept))
            yield batch
        if misfit:
            rows = self._take_rows(len(table) - len(passed))
            yield RecordBatch([], [], self._row, [Event(rows.start, MISFIT, misfit)])

    def _wanted(self, table: Any) -> Any:
        """The column of texts, or a table of the wanted columns. None if there is neither."""
        if not self.paths:
            return None
        if self._reading.columns is None:
            return column_at(table, self.paths[0])
        return table.select([path[0] for path in self.paths])

    def _batch(self, data: Any, rows: Sequence[int]) -> RecordBatch:
        if data is None:
            events = [Event(row, "missing_field") for row in rows]
            return RecordBatch([], [], self._row, events, selection.field_names(self._outline))
        batch = self._to_python(data, rows)
        if self._reading.columns is None:
            return selection.keep_texts(batch)
        batch.values = [{name: without_nulls(value) for name, value in record.items()} for record in batch.values]
        for field in self._json_columns:
            for record in batch.values:
                record[field.name] = with_json_parsed(record[field.name], field.type)
        batch.fields = selection.field_names(self._outline)
        return batch

    def _take_rows(self, count: int) -> range:
        self._row += count
        self._advance(count * self.row_share)
        return range(self._row - count + 1, self._row + 1)

    def _to_python(self, data: Any, rows: Sequence[int]) -> RecordBatch:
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
                    batch.events.append(Event(row, "invalid_utf8", STORED_NOT_UTF8))
            return batch


def _bytes_in(table: Any) -> int:
    try:
        return int(table.nbytes)
    except (pa.ArrowTypeError, pa.ArrowNotImplementedError):  # pyarrow 21 cannot measure a slice of string views
        return int(table.get_total_buffer_size())


def _in_slices(tables: Iterable[Any], most_bytes: int) -> Iterator[Any]:
    for table in tables:
        step = max(1, min(MOST_ROWS, most_bytes * len(table) // max(1, _bytes_in(table))))
        for first in range(0, len(table), step):
            yield table.slice(first, step)


def _gathered(tables: Iterator[Any]) -> Iterator[Any]:
    """Small tables as the chunks of larger ones, without copying."""
    chunks = []
    size = rows = 0
    try:
        for table in tables:
            chunks.append(table)
            size += _bytes_in(table)
            rows += len(table)
            if size >= _SIFTED_BYTES or rows >= MOST_ROWS:
                yield pa.Table.from_batches(chunks)
                chunks = []
                size = rows = 0
    except Exception:
        if chunks:
            yield pa.Table.from_batches(chunks)  # a run with --max-docs may end before the fault
        raise
    if chunks:
        yield pa.Table.from_batches(chunks)
