"""Write a shard's fields as a parquet file. Only a job whose dataset has fields imports this, and with it pyarrow."""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from lmshard.errors import LmshardError, brief
from lmshard.format.columns import BUILT_IN, TRAINED_TOKENS, FieldType, Types
from lmshard.format.layout import Array
from lmshard.format.tables import GROUP_ROWS, arrow_type, origin_columns, schema_of, strings
from lmshard.format.writing import Hashing
from lmshard.inputs.keep import from_cells
from lmshard.storage import Location, locate

MOST_GROUP_BYTES = 2**31 - 1  # which is all that the offsets of an Arrow array can count
_NUMBERS = {"int": np.int64, "float": np.float64}
_ARRAY_OF = b"\xdd"  # in MessagePack, before four bytes of length


def columns_of(types: Types) -> Types:
    """Of a file. It has the built-in fields that the index gives too, so that other programs can do without that."""
    return {name: kind for name, kind in BUILT_IN.items() if name != TRAINED_TOKENS} | types


def write_fields(file: Location, types: Types, tables: Iterable[Any]) -> str:
    """`tables` have the `columns_of` the types. Returns the file's checksum."""
    schema = schema_of(columns_of(types))
    pending = pa.Table.from_batches([], schema)
    with file.writing() as stream, pq.ParquetWriter(sink := Hashing(stream), schema, compression="zstd") as writer:
        for table in tables:  # every row group but the last is full, so a row's group follows from its number
            pending = pa.concat_tables([pending, table])
            while len(pending) >= GROUP_ROWS:
                writer.write_table(pending.slice(0, GROUP_ROWS).combine_chunks())
                pending = pending.slice(GROUP_ROWS)
        if len(pending):
            writer.write_table(pending.combine_chunks())
    return sink.digest.hexdigest()


def table_of(entries: Array, packed: bytes, names: Sequence[str], types: Types, sources_file: str) -> Any:
    """`packed` has the values of `names` for each entry, as `pack_values` gave them. Other fields are null."""
    if len(packed) > MOST_GROUP_BYTES:
        raise LmshardError(
            f"The fields of {len(entries):,} documents in a row take {len(packed):,} bytes, and the limit is "
            f"{MOST_GROUP_BYTES:,}. Leave the longest field out of --keep, and run again with --overwrite."
        )
    rows = msgspec.msgpack.decode(_ARRAY_OF + len(entries).to_bytes(4, "big") + packed) if names else []
    values = dict(zip(names, map(list, zip(*rows))))
    arrays = origin_columns(entries, _sources(sources_file))
    for name, kind in types.items():
        arrays[name] = (
            array_of(name, values[name], kind) if name in values else pa.nulls(len(entries), arrow_type(kind))
        )
    return pa.Table.from_arrays(list(arrays.values()), names=list(arrays))


def array_of(name: str, values: list[Any], kind: FieldType) -> Any:
    """The usual types are made from their buffers, for the reason that `integers` gives."""
    values = from_cells(values, kind)
    valid = pa.py_buffer(np.packbits([value is not None for value in values], bitorder="little"))
    if kind == "string":
        buffers = strings([value or "" for value in values]).buffers()[1:]
    elif isinstance(kind, str) and kind in _NUMBERS:
        buffers = [pa.py_buffer(np.array([0 if value is None else value for value in values], _NUMBERS[kind]))]
    else:
        try:
            return pa.array(values, arrow_type(kind))
        except pa.ArrowException as error:
            raise LmshardError(f"The field {name!r} cannot be stored ({brief(error)}). Leave it out.") from None
    return pa.Array.from_buffers(arrow_type(kind), len(values), [valid, *buffers])


@functools.lru_cache(maxsize=1)
def _sources(file: str) -> list[str]:
    names: list[str] = json.loads(locate(file).read())
    return names
