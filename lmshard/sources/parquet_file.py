"""Read a unit's rows of a parquet file, and check them against its footer."""

import io
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow.parquet as pq

from lmshard.sources.batches import BATCH_BYTES, BrokenFile, Reading, RecordBatch
from lmshard.sources.columns import MOST_ROWS, Columns
from lmshard.sources.inputs import Unit
from lmshard.sources.where.sieve import Sieve

_LOCAL_BUFFER = 1 << 20
_REMOTE_BUFFER = 4 << 20
# A column that stores very few bytes a row probably repeats values from a dictionary. Its stored size then says little
# of its real size, so it is read in small batches.
_DICTIONARY_BYTES_A_ROW = 16
_DICTIONARY_ROWS = 256
_REPEATED_BYTES = 512 << 20  # the most that a batch may take if every row repeats the whole dictionary


def read_parquet(
    file: io.IOBase, unit: Unit, remote: bool, reading: Reading, advance: Callable[[float], None], sieve: Sieve | None
) -> Iterator[RecordBatch]:
    size = file.seek(0, io.SEEK_END)
    buffer = _REMOTE_BUFFER if remote else _LOCAL_BUFFER
    parquet = pq.ParquetFile(file, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True)
    metadata = parquet.metadata
    columns = Columns(parquet.schema_arrow, reading, advance, sieve if metadata.num_rows else None)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    _require_rows(metadata.num_rows, [group.num_rows for group in groups])
    columns.row_share = 1 / max(1, metadata.num_rows)
    names = [".".join(path) for path in columns.all_paths]
    leaves = [n for n in range(metadata.num_columns) if metadata.schema.column(n).path.startswith(tuple(names))]
    for number, rows in _owned_rows(groups, unit, size):
        if not names:
            yield from columns.lacking(len(rows))
            continue
        tables = parquet.iter_batches(_batch_rows(groups[number], leaves), [number], names, use_threads=False)
        yield from columns.convert(_within(rows, tables, number, groups[number].num_rows))


def _within(rows: range, tables: Iterator[Any], number: int, expected: int) -> Iterator[Any]:
    """These rows of the tables of one row group, which should hold `expected` in all."""
    decoded = 0
    for table in tables:
        first = max(0, rows.start - decoded)
        stop = min(len(table), rows.stop - decoded)
        decoded += len(table)
        if first < stop:
            yield table.slice(first, stop - first)
        if rows.stop <= decoded and rows.stop < expected:  # whoever owns the last rows reads on to the end
            return
    if decoded != expected:
        raise BrokenFile(
            f"the parquet file is damaged: row group {number} holds {decoded:,} rows, and its footer says "
            f"{expected:,}. Fetch it again"
        )


def _require_rows(total: int, by_group: list[int]) -> None:
    if sum(by_group) != total or min(by_group, default=0) < 0:
        raise BrokenFile(
            f"the parquet file is damaged: its row groups hold {sum(by_group):,} rows, and its footer says {total:,}. "
            "Fetch it again"
        )


def _owned_rows(groups: list[Any], unit: Unit, file_size: int) -> Iterator[tuple[int, range]]:
    """The number of each row group that the unit reads from, and the rows in that group that are the unit's.

    A unit is a range of bytes, but parquet is read by rows. So row groups are cut into pieces, and a piece that begins
    a third of the way through the rows belongs to the unit that holds the byte a third of the way through the file.
    """
    total_rows = sum(group.num_rows for group in groups)
    cuts = math.ceil(unit.cuts / max(1, len(groups)))
    unit_stop = unit.stop or file_size
    rows_before = 0
    for number, group in enumerate(groups):
        edges = [group.num_rows * cut // cuts for cut in range(cuts + 1)]
        pieces = [range(low, high) for low, high in itertools.pairwise(edges) if low < high]
        owned = [
            piece for piece in pieces if unit.start <= (rows_before + piece.start) * file_size // total_rows < unit_stop
        ]
        if owned:
            yield number, range(owned[0].start, owned[-1].stop)
        rows_before += group.num_rows


def _batch_rows(group: Any, leaves: list[int]) -> int:
    chunks = [group.column(leaf) for leaf in leaves]
    stored = sum(chunk.total_uncompressed_size for chunk in chunks)
    if stored < _DICTIONARY_BYTES_A_ROW * group.num_rows:
        rows = _DICTIONARY_ROWS
    else:
        rows = min(MOST_ROWS, BATCH_BYTES * group.num_rows // stored)
    if dictionaries := sum(chunk.total_uncompressed_size for chunk in chunks if _is_mostly_dictionary(chunk)):
        rows = min(rows, _REPEATED_BYTES // dictionaries)
    return int(max(1, rows))


def _is_mostly_dictionary(chunk: Any) -> bool:
    if not chunk.has_dictionary_page:
        return False
    return bool(2 * (chunk.data_page_offset - chunk.dictionary_page_offset) > chunk.total_compressed_size)
