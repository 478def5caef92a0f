"""Read an Arrow file or stream, and check that it is whole."""

import io
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from lmshard.sources.batches import BrokenFile, Reading, RecordBatch
from lmshard.sources.columns import Columns
from lmshard.sources.where.sieve import Sieve

_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_END_MARKER = b"\xff\xff\xff\xff\0\0\0\0"


def open_arrow(source: Any) -> Any:
    source.seek(0)
    is_stream = source.read(len(_ARROW_FILE_MAGIC)) != _ARROW_FILE_MAGIC
    source.seek(0)
    return pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)


def read_arrow(
    file: io.IOBase, reading: Reading, advance: Callable[[float], None], sieve: Sieve | None
) -> Iterator[RecordBatch]:
    size = file.seek(0, io.SEEK_END)
    # A local file is mapped, so that one huge record batch costs no memory.
    source: Any = pa.memory_map(file.name) if isinstance(file, io.FileIO) and isinstance(file.name, str) else file
    reader = open_arrow(source)
    is_stream = isinstance(reader, pa.ipc.RecordBatchStreamReader)
    columns = Columns(reader.schema, reading, advance, sieve)
    tables = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    position = 0
    for table in tables:
        table.validate()
        for path in columns.all_paths:
            _validate(table.column(path[0]))
        if is_stream:
            share = (source.tell() - position) / size
            position = source.tell()
        else:
            share = 1 / reader.num_record_batches
        columns.row_share = share / max(1, len(table))
        yield from columns.convert([table])
    if is_stream:
        _require_end_marker(source, size)


def _validate(column: Any) -> None:
    """Arrow's offsets are used as they are stored, so a damaged one would crash the process or give other bytes."""
    try:
        column.validate(full=True)
    except pa.ArrowInvalid as error:
        if "UTF8" not in str(error):  # which makes a bad record of one row, and no more
            raise


def _require_end_marker(source: Any, size: int) -> None:
    """pyarrow takes a stream that was cut between two batches for a whole one."""
    end = source.tell()
    source.seek(max(0, size - len(_ARROW_END_MARKER)))
    if end != size or source.read(len(_ARROW_END_MARKER)) != _ARROW_END_MARKER:
        raise BrokenFile("the arrow stream does not close with its end marker, so it may be cut short. Fetch it again")
