"""Stored bytes to UTF-8: decompression and transcoding, in bounded memory.

The libraries' file objects are not used, because they take some damaged files for short ones: zstandard's when a
frame is cut, and bz2's and lzma's when a later stream is corrupt.
"""

import bz2
import codecs
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from lmshard.errors import brief
from lmshard.sources.batches import BrokenFile

Chunks = Iterator[bytes]

HEAD_BYTES = 1 << 16
_MOST_OUTPUT = 1 << 20
_ZSTD_INPUT = 1 << 12  # zstandard cannot limit its output, and inflates a byte to 32 kB at the most
_BOMS = [
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
]
# What cannot be decoded becomes a byte that is invalid in UTF-8, so that only the record which holds it is bad.
codecs.register_error("lmshard.invalid", lambda error: ("\udcff", error.end))


def peek(chunks: Chunks, size: int = HEAD_BYTES) -> tuple[bytes, Chunks]:
    """At least `size` bytes, if there are so many, and the whole stream still."""
    seen, count = [], 0
    try:
        while count < size and (chunk := next(chunks, None)) is not None:
            seen.append(chunk)
            count += len(chunk)
    except BrokenFile as error:
        if not count:
            raise
        chunks = _failing(error)  # in its turn, when the line that it falls on is known
    return b"".join(seen), itertools.chain(seen, chunks)


def _failing(error: BrokenFile) -> Chunks:
    yield from ()
    raise error


def _zlib_output(frame: Any, data: bytes) -> Chunks:
    while not frame.eof and (output := frame.decompress(data, _MOST_OUTPUT)):
        yield output
        data = frame.unconsumed_tail


def _buffered_output(frame: Any, data: bytes) -> Chunks:
    yield frame.decompress(data, _MOST_OUTPUT)
    while not frame.eof and not frame.needs_input:
        yield frame.decompress(b"", _MOST_OUTPUT)


def _whole_output(frame: Any, data: bytes) -> Chunks:
    yield frame.decompress(data)


def _zstd_frame() -> Any:
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()


# name: (magic number, a new decompressor, its output for some input, the most input at a time)
_CODECS: dict[str, tuple[bytes, Callable[[], Any], Callable[[Any, bytes], Chunks], int]] = {
    "gzip": (rb"\x1f\x8b", lambda: zlib.decompressobj(31), _zlib_output, HEAD_BYTES),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd_frame, _whole_output, _ZSTD_INPUT),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor, _buffered_output, HEAD_BYTES),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMADecompressor, _buffered_output, HEAD_BYTES),
}


def compression(head: bytes) -> str | None:
    return next((name for name, (magic, *_) in _CODECS.items() if re.match(magic, head)), None)


def decompress(chunks: Chunks, codec: str) -> Chunks:
    """Every member or frame, each checked to its end."""
    _, new_frame, output, step = _CODECS[codec]
    frame = None
    for data in (chunk[at : at + step] for chunk in chunks for at in range(0, len(chunk), step)):
        while data := (data if frame else data.lstrip(b"\0")):  # archivers pad with zeros
            frame = frame or new_frame()
            try:
                yield from filter(None, output(frame, data))
            except Exception as error:  # each library has its own
                raise BrokenFile(f"the {codec} data is damaged ({brief(error)}). Fetch the file again") from None
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise BrokenFile(f"the {codec} data is truncated: it ends in mid-stream. Fetch the file again")


def text_encoding(head: bytes, declared: str | None) -> tuple[str, int]:
    """The encoding, and the length of the byte-order mark. A mark overrules what was declared."""
    marked = ((encoding, len(bom)) for bom, encoding in _BOMS if head.startswith(bom))
    return next(marked, (codecs.lookup(declared or "utf-8").name, 0))


def to_utf8(chunks: Chunks, encoding: str, bom: int) -> Chunks:
    if bom:
        head, rest = peek(chunks, bom)
        chunks = itertools.chain([head[bom:]], _skip(rest, len(head)))
    return chunks if encoding in ("utf-8", "utf-8-sig") else _transcode(chunks, encoding)


def _skip(chunks: Chunks, count: int) -> Chunks:
    for chunk in chunks:
        if count < len(chunk):
            yield chunk[count:]
        count = max(0, count - len(chunk))


def _transcode(chunks: Chunks, encoding: str) -> Chunks:
    try:
        for text in codecs.iterdecode(chunks, encoding, "lmshard.invalid"):
            yield text.encode("utf-8", "surrogateescape")
    except UnicodeError as error:
        raise BrokenFile(f"cannot be read as {encoding} ({brief(error)}). Check --encoding") from None
