"""Refuse what is not text, and say what it is."""

import codecs
import re

from lmshard.sources.batches import BrokenFile

_UNPACK = "Unpack it, and name the folder"
_EXTRACT = "Extract its text to JSON Lines, or leave it out"
_CONVERT = "Convert it to JSON Lines or parquet"
# A pattern for the first bytes, what such a file is, and the remedy.
_SIGNATURES = [
    (rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/|word/|mimetype)", "an office document", _EXTRACT),
    (rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]", "an archive", _UNPACK),
    (
        rb"\x04\x22\x4d\x18|\xff\x06\0\0sNaPpY|\x1f\x9d|LZIP\x01",
        "compressed in a way that is not read",
        "Decompress it",
    ),
    (rb"%PDF-\d", "a PDF", _EXTRACT),
    (rb"\xd0\xcf\x11\xe0", "an office document", _EXTRACT),
    (rb"\x89PNG|\xff\xd8\xff", "an image", "Leave it out"),
    (rb"SQLite format 3\0", "an SQLite database", _CONVERT),
    (rb"Obj\x01", "an Avro file", _CONVERT),
    (rb"\x89HDF", "an HDF5 file", _CONVERT),
    (rb"\x80[\x02-\x05]", "a Python pickle", _CONVERT),
    (rb"\x93NUMPY", "a numpy array, perhaps of token ids", "Name the text that it was made from"),
]
_SAMPLE_BYTES = 4096
_CONTROL_BYTES = bytes(set(range(32)) - set(b"\t\n\f\r\x1b"))
_MOST_CONTROLS = 0.03  # of the bytes; random bytes have 0.1


def refuse_binary(head: bytes, may_hold_zeros: bool) -> None:
    """`may_hold_zeros` is for a file that is said to be text, in which a stray NUL is only a bad character."""
    for pattern, what, remedy in _SIGNATURES:
        if re.match(pattern, head, re.DOTALL):
            raise BrokenFile(f"this is {what}. {remedy}")
    sample = head[:_SAMPLE_BYTES]
    controls = len(sample) - len(sample.translate(None, _CONTROL_BYTES))
    has_many_controls = controls > _MOST_CONTROLS * len(sample)
    has_many_zeros = head.count(b"\0", 0, 1024) > min(len(head), 1024) // 4
    has_early_zero = b"\0" in head[:16] and not may_hold_zeros
    if has_many_controls and (encoding := _wide_encoding(sample)):
        raise BrokenFile(f"this is text in {encoding} with no byte-order mark. Pass --encoding {encoding}", 1)
    if has_many_zeros or has_early_zero or (has_many_controls and _decoded(sample, "utf-8") is None):
        raise BrokenFile("this is binary data of no known format, and not text. Convert it, or leave it out", 1)


def _wide_encoding(sample: bytes) -> str | None:
    """The encoding of two or four bytes a character in which this reads as text, if there is one."""
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = _decoded(sample, encoding) or ""
        has_controls = any(chr(byte) in text for byte in _CONTROL_BYTES)
        if (" " in text or "\n" in text or '"' in text) and not has_controls:
            return encoding
    return None


def _decoded(sample: bytes, encoding: str) -> str | None:
    """The sample may end within a character."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(sample)
    except UnicodeDecodeError:
        return None
