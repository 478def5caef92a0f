"""llm.c's token files: 256 little-endian int32, of which three are used, and then the tokens."""

import struct
from typing import Any, NamedTuple

import numpy as np

HEADER_BYTES = 1024
MOST_TOKENS = (1 << 31) - 1
_FIELDS = struct.Struct("<iii")  # magic, version, tokens
_GPT2, _LLAMA3 = (20240520, 1), (20240801, 7)
_DTYPES: dict[tuple[int, int], np.dtype[Any]] = {_GPT2: np.dtype("<u2"), _LLAMA3: np.dtype("<u4")}


class BinHeader(NamedTuple):
    dtype: np.dtype[Any]
    tokens: int

    @classmethod
    def from_bytes(cls, data: bytes) -> "BinHeader | None":
        if len(data) < _FIELDS.size:
            return None
        magic, version, tokens = _FIELDS.unpack_from(data)
        return cls(_DTYPES[magic, version], tokens) if (magic, version) in _DTYPES else None

    def to_bytes(self) -> bytes:
        (marks,) = (marks for marks, dtype in _DTYPES.items() if dtype == self.dtype)
        return _FIELDS.pack(*marks, self.tokens).ljust(HEADER_BYTES, b"\0")

    @property
    def file_bytes(self) -> int:
        return HEADER_BYTES + self.tokens * self.dtype.itemsize
