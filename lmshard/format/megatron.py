"""Megatron's indexed dataset: a .bin of tokens with no header, and an .idx that says where each sequence lies.

After its header, the .idx has an int32 length for each sequence, an int64 byte offset for each sequence, and each
document's first sequence as an int64, followed by the count of sequences. All is little-endian.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
_COUNTS = struct.Struct("<QBQQ")  # version, type code, sequences, documents + 1
HEADER_BYTES = len(MAGIC) + _COUNTS.size
# By type code. Codes 6 and 7 are floats, and there is none for uint32.
DTYPES: dict[int, np.dtype[Any]] = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}


class IdxHeader(NamedTuple):
    version: int
    type_code: int
    sequences: int
    documents: int

    @classmethod
    def of(cls, dtype: np.dtype[Any], sequences: int, documents: int) -> "IdxHeader":
        (code,) = (code for code, known in DTYPES.items() if known == dtype)
        return cls(VERSION, code, sequences, documents)

    @classmethod
    def from_bytes(cls, data: bytes) -> "IdxHeader | None":
        if len(data) < HEADER_BYTES or not data.startswith(MAGIC):
            return None
        version, code, sequences, edges = _COUNTS.unpack_from(data, len(MAGIC))
        return cls(version, code, sequences, edges - 1)

    def to_bytes(self) -> bytes:
        return MAGIC + _COUNTS.pack(self.version, self.type_code, self.sequences, self.documents + 1)

    @property
    def offsets_at(self) -> int:
        return HEADER_BYTES + 4 * self.sequences

    @property
    def first_sequences_at(self) -> int:
        return self.offsets_at + 8 * self.sequences

    @property
    def file_bytes(self) -> int:
        return self.first_sequences_at + 8 * (self.documents + 1)
