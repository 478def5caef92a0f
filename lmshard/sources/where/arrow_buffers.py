"""Small arrays to and from Arrow, by their buffers.

`pa.array`, `pa.scalar` and `to_numpy` import pandas if it is installed, which costs every worker a third of a second.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lmshard.format.layout import Array


def number_array(numbers: Array) -> Any:
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(numbers)])


def text_array(texts: Sequence[str]) -> Any:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(
        pa.string(), len(texts), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    )


def truths(booleans: Any) -> Array:
    """Of a chunked array. A null is false."""
    booleans = booleans.combine_chunks()
    validity, data = booleans.buffers()
    packed = np.frombuffer(data, np.uint8)
    bits = np.unpackbits(packed, count=booleans.offset + len(booleans), bitorder="little")
    if validity is not None:
        bits &= np.unpackbits(np.frombuffer(validity, np.uint8), count=len(bits), bitorder="little")
    return bits[booleans.offset :].view(bool)


def chosen_rows(data: Any, chosen: Array) -> Any:
    """The rows of a chunked array or a table for which `chosen` is true."""
    if chosen.all():
        return data
    bits = pa.py_buffer(np.packbits(chosen, bitorder="little"))
    try:
        return data.filter(pa.Array.from_buffers(pa.bool_(), len(chosen), [None, bits]))
    except pa.ArrowNotImplementedError:  # as for string views
        rows = [data.slice(place, 1) for place in np.flatnonzero(chosen).tolist()]
        if not rows:
            return data.slice(0, 0)
        if isinstance(data, pa.Table):
            return pa.concat_tables(rows)
        return pa.chunked_array([chunk for row in rows for chunk in row.chunks])
