"""Read-only memory maps that hold no file descriptor.

Python's `mmap` keeps a descriptor open for each map before 3.13, and a dataset has more shards than a process has
descriptors. The C library's has no such limit.
"""

import ctypes
import math
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from lmshard.errors import LmshardError, brief
from lmshard.format.layout import Array

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_FAILED = ctypes.c_void_p(-1).value

RESTORE = "Restore it from a copy, or build the dataset again."


class _Map:
    """Owns a mapping, which lasts as long as any array that views it."""

    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False


def map_file(path: Path) -> Array:
    """The bytes of a file that is not empty."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
    return np.asarray(_Map(address, size))


def advise(array: Array, advice: int) -> None:
    """Tell the kernel how a mapped array will be read."""
    before = array.ctypes.data % mmap.PAGESIZE
    _libc.madvise(array.ctypes.data - before, array.nbytes + before, advice)


def read_header(path: Path) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    """The type, shape and data offset of an .npy file, whose size must match them."""
    try:
        with open(path, "rb") as file:
            major, _ = np.lib.format.read_magic(file)
            read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            shape, fortran_order, dtype = read(file)
            offset, size = file.tell(), os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        raise LmshardError(f"{path} is missing. {RESTORE}") from None
    except OSError:
        raise
    except Exception as error:  # numpy parses the header as Python source, which fails in many ways
        raise LmshardError(f"{path} is not a whole .npy file ({brief(error)}). {RESTORE}") from None
    if fortran_order and len(shape) > 1:
        raise LmshardError(f"{path} is stored column by column. Save it in C order.")
    expected = offset + math.prod(shape) * dtype.itemsize
    if size != expected:
        raise LmshardError(f"{path} has {size:,} bytes, and its header calls for {expected:,}. {RESTORE}")
    return dtype, shape, offset


def map_array(path: Path, dtype: np.dtype[Any], count: int) -> Array:
    """An .npy file as a flat array, provided that it holds `count` items of `dtype`."""
    found, shape, offset = read_header(path)
    if found != dtype or math.prod(shape) != count:
        raise LmshardError(f"{path} holds {math.prod(shape):,} of {found}, not {count:,} of {dtype}. {RESTORE}")
    return map_file(path)[offset:].view(dtype)
