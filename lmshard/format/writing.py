"""Streamed, checksummed .npy files. The reader does not import this."""

import io
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from lmshard.format.atomic import atomic_file
from lmshard.format.layout import Array


def write_array(
    path: Path, dtype: np.dtype[Any], shape: tuple[int, ...], chunks: Iterable[Array], scratch: Path | None = None
) -> str:
    """Write `chunks` as one array, and return the file's checksum."""
    header = io.BytesIO()
    # numpy cannot load a header whose shape holds numpy integers.
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(header, fields)
    digest = xxhash.xxh3_128()
    with atomic_file(path, scratch) as file:
        for data in itertools.chain([header.getbuffer()], (chunk.view(np.uint8).data for chunk in chunks)):
            file.write(data)
            digest.update(data)
        if file.tell() != header.tell() + int(np.prod(shape)) * dtype.itemsize:
            raise RuntimeError(f"{path}: wrote {file.tell()} bytes for an array of shape {shape}")
    return digest.hexdigest()


def checksum(path: Path) -> str:
    """XXH3-128 of a whole file, as `xxhsum -H2` prints it."""
    digest = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
