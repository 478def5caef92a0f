"""An input's bytes, as a stream of small chunks: as stored, then decompressed, then as UTF-8.

Each step takes chunks and gives chunks, so memory is bounded whatever the file's size. A fault is raised only after
the bytes before it have been given out, so that the reader knows which line it falls on.
"""

import bz2
import codecs
import functools
import io
import itertools
import json
import lzma
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from lmshard.errors import brief
from lmshard.inputs import memory, urls
from lmshard.inputs.batches import BrokenFile
from lmshard.inputs.input import Input

Chunks = Iterator[bytes]

CHUNK = 1 << 16
HEAD_BYTES = 1 << 16  # by which a file's format and its text field are chosen
MAGIC_BYTES = 16  # enough to tell the compression by
_SMALL_GAP = 1 << 16  # cheaper to fetch than to skip with another request
_MOST_AHEAD = 8 << 20
_PIPE_MEMORY = 8 << 20  # if a first look at a pipe reads more than this, it is kept on disk
_MOST_OUTPUT = 1 << 18  # a chunk of short lines takes a hundred times its size as Python objects
_GZIP_WINDOW = 16 + zlib.MAX_WBITS  # adding 16 makes zlib expect gzip's header and checksum
_ZSTD_INPUT = 1 << 11  # zstandard cannot limit its output, and inflates a byte to 32 kB at the most
_MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # the codecs that read a byte-order mark


def peek(chunks: Chunks, size: int = HEAD_BYTES) -> tuple[bytes, Chunks]:
    """The first `size` bytes or more (fewer if the stream is shorter), and the whole stream from its start."""
    seen = []
    count = 0
    try:
        while count < size and (chunk := next(chunks, None)) is not None:
            seen.append(chunk)
            count += len(chunk)
    except BrokenFile as error:
        if not count:
            raise
        chunks = failing(error)  # raise it when the reader gets this far, and so knows which line it falls on
    return b"".join(seen), itertools.chain(seen, chunks)


def failing(error: BrokenFile) -> Chunks:
    yield from ()  # makes this a generator, so that nothing is raised until it is read
    raise error


# The bytes as they are stored: in a local file, behind a URL or in a pipe.


def local_version(status: os.stat_result) -> str:
    return f"mtime {status.st_mtime_ns}"


class Raw:
    """One reading of an input. `position` is how far it has got."""

    def __init__(self, item: Input, replay: bool = False) -> None:
        """With `replay`, a pipe can be read again afterwards."""
        self._item = item
        self._replay = replay
        self.position = 0

    def chunks(self, start: int = 0) -> Iterator[bytes]:
        self.position = start
        if self._item.pipe:
            chunks = _pipe(self._item.name).chunks(keep=self._replay)
        elif self._item.is_remote:
            chunks = urls.fetch(self._item, start)
        else:
            chunks = self._local_chunks(start)
        try:
            for chunk in chunks:
                self.position += len(chunk)
                yield chunk
        except OSError as error:
            raise BrokenFile(f"cannot be read ({error.strerror}). Check the file and its permissions") from None

    def open(self) -> io.RawIOBase:
        """For random access."""
        if self._item.is_remote:
            return _RemoteFile(self._item)
        return io.FileIO(self._item.location or self._item.name)

    def require_unchanged(self) -> None:
        if not (self._item.pipe or self._item.location or self._item.stream):
            try:
                status = os.stat(self._item.name)
            except OSError as error:
                raise BrokenFile(f"cannot be read ({error.strerror}). Every worker must see this path") from None
            if (status.st_size, local_version(status)) != (self._item.size, self._item.version):
                raise BrokenFile("the file changed during the run. Let its writer finish, then run the command again")

    def _local_chunks(self, start: int) -> Iterator[bytes]:
        with self.open() as file:
            file.seek(start)
            while chunk := file.read(CHUNK):
                yield chunk


class _RemoteFile(io.RawIOBase):
    """Merges reads that follow each other closely, such as those of one column in many row groups.

    The longer they have done so, the further it fetches ahead. After a long jump it fetches only what is read.
    """

    def __init__(self, item: Input) -> None:
        self._item = item
        self._size = item.size or 0
        self._position = 0
        self._buffer = b""
        self._buffer_start = 0
        self._span = range(0)  # the bytes that the latest close reads span

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> Any:
        stop = self._size if size < 0 else min(self._size, self._position + size)
        start = self._position
        if start >= stop:
            return b""
        gap = start - self._span.stop
        is_close = 0 <= gap <= max(_SMALL_GAP, (stop - start) // 2)
        self._span = range(self._span.start if is_close else start, stop)
        if start < self._buffer_start or stop > self._buffer_start + len(self._buffer):
            ahead = min(_MOST_AHEAD, (start - self._span.start) // 2)
            self._fill(start, min(self._size, stop + ahead))
        self._position = stop
        return self._buffer[start - self._buffer_start : stop - self._buffer_start]

    def _fill(self, start: int, stop: int) -> None:
        kept = self._buffer[start - self._buffer_start :] if start >= self._buffer_start else b""
        self._buffer = b"".join([kept, *urls.fetch(self._item, start + len(kept), stop)])
        self._buffer_start = start


class _Pipe:
    """A pipe can be read only once, so what a first look reads is kept and replayed to the real reading."""

    def __init__(self, name: str) -> None:
        self._read = memory.ask_caller
        if not memory.is_from_memory(name):
            file = sys.stdin.buffer if name == "-" else open(name, "rb")  # noqa: SIM115 (read until the process ends)
            self._read = functools.partial(file.read, CHUNK)
        self._seen = tempfile.SpooledTemporaryFile(_PIPE_MEMORY)  # noqa: SIM115
        self._spent = False

    def chunks(self, keep: bool) -> Iterator[bytes]:
        if self._spent:
            raise BrokenFile("a pipe can be read only once, and this one has been. Name it once, or save it to a file")
        self._spent = not keep
        self._seen.seek(0)
        while chunk := self._seen.read(CHUNK):
            yield chunk
        while chunk := self._read():
            if keep:
                self._seen.write(chunk)
            yield chunk


_pipe = functools.cache(_Pipe)


# Decompression. The libraries' file objects are not used, because they take some damaged files for short ones:
# zstandard's when a frame is cut, and bz2's and lzma's when a later stream is corrupt.


def compression(head: bytes) -> str | None:
    for name, codec in _CODECS.items():
        if re.match(codec.magic, head):
            return name
    return None


def decompress(chunks: Chunks, codec: str) -> Chunks:
    """Every member or frame, each checked to its end."""
    return _joined(_decompress_frames(chunks, codec))


def _decompress_frames(chunks: Chunks, codec: str) -> Chunks:
    magic, new_frame, output, most_input = _CODECS[codec]
    frame = None
    has_magic = True  # whether the frame began as one should
    for data in _in_steps(chunks, most_input):
        while data:
            if frame is None:
                data = data.lstrip(b"\0")  # archivers pad with zeros between frames
                if not data:
                    break
                frame = new_frame()
                has_magic = re.match(magic, data) is not None
            try:
                yield from filter(None, output(frame, data))
            except Exception as error:  # each library has its own
                raise _damaged(codec, error, has_magic) from None
            if not frame.eof:
                break
            data = frame.unused_data
            frame = None
    if frame is not None:
        raise BrokenFile(f"the {codec} data is truncated: it ends in mid-stream. Fetch the file again")


def _damaged(codec: str, error: Exception, has_magic: bool) -> BrokenFile:
    if has_magic:
        return BrokenFile(f"the {codec} data is damaged, here or earlier ({brief(error)}). Fetch the file again")
    return BrokenFile(
        f"the {codec} data ends here and other bytes follow, so the file is damaged or was added to. Fetch the file "
        "again, or move what was added to a file of its own"
    )


def _in_steps(chunks: Chunks, step: int) -> Chunks:
    for chunk in chunks:
        for at in range(0, len(chunk), step):
            yield chunk[at : at + step]


def _joined(chunks: Chunks) -> Chunks:
    """Small chunks joined, since each costs its readers as much as a large one."""
    pending: list[bytes] = []
    size = 0
    try:
        for chunk in chunks:
            pending.append(chunk)
            size += len(chunk)
            if size >= HEAD_BYTES:
                yield b"".join(pending)
                pending, size = [], 0
    except BrokenFile:
        if pending:
            yield b"".join(pending)  # so that the fault is reported at the right line
        raise
    if pending:
        yield b"".join(pending)


def _zlib_output(frame: Any, data: bytes) -> Chunks:
    while not frame.eof and (output := frame.decompress(data, _MOST_OUTPUT)):
        yield output
        data = frame.unconsumed_tail


def _buffered_output(frame: Any, data: bytes) -> Chunks:
    yield frame.decompress(data, _MOST_OUTPUT)
    while not frame.eof and not frame.needs_input:
        yield frame.decompress(b"", _MOST_OUTPUT)


def _whole_output(frame: Any, data: bytes) -> Chunks:
    return _in_steps(iter([frame.decompress(data)]), _MOST_OUTPUT)


def _gzip_frame() -> Any:
    try:
        from isal import isal_zlib  # three times as fast, but not built for every processor
    except ImportError:
        return zlib.decompressobj(_GZIP_WINDOW)
    return isal_zlib.decompressobj(_GZIP_WINDOW)


def _zstd_frame() -> Any:
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()


class _Codec(NamedTuple):
    magic: bytes  # a pattern for the first bytes of a file
    new_frame: Callable[[], Any]  # makes the decompressor for one frame
    output: Callable[[Any, bytes], Chunks]  # feeds bytes to that decompressor
    most_input: int  # bytes to feed it at a time


_CODECS = {
    "gzip": _Codec(rb"\x1f\x8b", _gzip_frame, _zlib_output, CHUNK),
    # A data frame, or a skippable frame.
    "zstd": _Codec(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd_frame, _whole_output, _ZSTD_INPUT),
    # The header, then the mark of a block or of the stream's end.
    "bzip2": _Codec(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.BZ2Decompressor, _buffered_output, CHUNK),
    "xz": _Codec(rb"\xfd7zXZ\x00", lzma.LZMADecompressor, _buffered_output, CHUNK),
}


# Text encodings.


def text_encoding(head: bytes, declared: str | None = None) -> str:
    """The codec of a file that begins with `head`. --encoding is for files that have no byte-order mark."""
    found = json.detect_encoding(head)
    return found if found in _MARKED_ENCODINGS else codecs.lookup(declared or "utf-8").name


def to_utf8(chunks: Chunks, encoding: str) -> Chunks:
    """A byte that cannot be decoded comes out as invalid UTF-8, so that only the record which holds it is bad."""
    try:
        for text in codecs.iterdecode(chunks, encoding, "surrogateescape"):
            yield text.encode("utf-8", "surrogatepass")
    except UnicodeError as error:
        raise BrokenFile(
            f"cannot be read as {encoding} ({brief(error)}). Check --encoding, or fetch the file again"
        ) from None
