"""Parquet and Arrow. Only the wanted columns are read, a batch at a time."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lmshard.errors import brief
from lmshard.sources import selection
from lmshard.sources.arrow_file import open_arrow, read_arrow
from lmshard.sources.arrow_values import outline_of
from lmshard.sources.batches import BrokenFile, Reading, RecordBatch
from lmshard.sources.inputs import Unit
from lmshard.sources.parquet_file import read_parquet
from lmshard.sources.where.sieve import Sieve


def read_columnar(
    file: io.IOBase,
    form: str,
    unit: Unit,
    remote: bool,
    reading: Reading,
    advance: Callable[[float], None],
    sieve: Sieve | None,
) -> Iterator[RecordBatch]:
    """`advance` is told what share of the file each batch stands for."""
    with _explained(form):
        if form == "parquet":
            yield from read_parquet(file, unit, remote, reading, advance, sieve)
        else:
            yield from read_arrow(file, reading, advance, sieve)


def read_outline(file: io.IOBase, form: str, sieve: Sieve | None) -> dict[str, Any]:
    """With a sieve, it also refuses a schema that lacks one of its fields."""
    with _explained(form):
        schema = pq.read_schema(file) if form == "parquet" else open_arrow(file).schema
        outline = outline_of(schema)
        if sieve and outline:
            from lmshard.sources.where.arrow_sieve import locate_fields  # which loads pyarrow's kernels

            locate_fields(schema, sieve.fields, selection.field_names(outline))
        return outline


@contextmanager
def _explained(form: str) -> Iterator[None]:
    try:
        yield
    except BrokenFile:
        raise
    except (pa.ArrowException, OSError, UnicodeError, LookupError, OverflowError) as error:  # in a damaged schema too
        raise BrokenFile(f"the {form} file is damaged or cut short ({brief(error)}). Fetch it again") from None
