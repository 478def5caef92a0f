"""Split a stream of bytes into lines, and cut it at line ends for several workers.

One rule makes the records independent of the cuts: a range of bytes owns the lines that begin in it. A file that can
seek is cut into units, each of which finds its own first line. Any other stream is cut into blocks as it is read.
"""

import io
from collections.abc import Iterator

from lmshard.inputs.batches import BATCH_BYTES, MAX_RECORD_BYTES, RECORD_OVERHEAD, BrokenFile
from lmshard.inputs.stream import Chunks

OVERLONG = b"\xff overlong\n"  # stands in for a line over the size limit, which is not kept


def line_batches(chunks: Chunks) -> Iterator[list[bytes]]:
    """The lines with their ends, about BATCH_BYTES of them at a time."""
    lines: list[bytes] = []
    size = 0
    partial: list[bytes] = []  # the pieces of a line whose end has not been read yet
    partial_size = 0
    is_dropping = False  # the rest of an overlong line
    try:
        for chunk in chunks:
            whole = io.BytesIO(chunk).readlines()
            rest = whole.pop() if whole and not whole[-1].endswith(b"\n") else b""
            if whole:
                if is_dropping:
                    del whole[0]
                elif partial:
                    is_overlong = partial_size + len(whole[0]) > MAX_RECORD_BYTES
                    whole[0] = OVERLONG if is_overlong else b"".join([*partial, whole[0]])
                lines += whole
                size += partial_size + len(chunk) - len(rest) + RECORD_OVERHEAD * len(whole)
                partial, partial_size, is_dropping = [], 0, False
            if rest and not is_dropping:
                partial.append(rest)
                partial_size += len(rest)
            if partial_size > MAX_RECORD_BYTES:  # report it now: its end may be gigabytes away
                lines.append(OVERLONG)
                size = BATCH_BYTES
                partial, partial_size, is_dropping = [], 0, True
            if size >= BATCH_BYTES and lines:
                yield lines
                lines, size = [], 0
    except BrokenFile:
        if lines:
            yield lines  # so that the fault is reported at the right line
        raise
    if partial:
        lines.append(b"".join(partial))
    if lines:
        yield lines


def lines_in_range(chunks: Chunks, start: int, stop: int) -> Chunks:
    """The lines that begin in bytes [start, stop) of a file.

    Unless `start` is 0, `chunks` must begin one byte before it: if that byte ends a line, the next line is in range.
    """
    cutter = BlockCutter(chunks, max(0, start - 1))
    if start:
        for _ in cutter.block(1):  # the end of a line that began earlier
            if cutter.position >= stop:
                return
    yield from cutter.block(stop - cutter.position)


class BlockCutter:
    """Gives out a stream in consecutive blocks of whole lines."""

    def __init__(self, chunks: Chunks, position: int = 0) -> None:
        self._chunks = filter(None, chunks)
        self._unread = b""  # the rest of the chunk in which the last block ended
        self.position = position
        self.is_at_end = False

    def block(self, size: int) -> Chunks:
        """The lines that begin in the next `size` bytes. Read all of it before asking for another."""
        stop = self.position + size
        while chunk := self._unread or next(self._chunks, b""):
            end = chunk.find(b"\n", max(0, stop - 1 - self.position)) + 1
            chunk, self._unread = (chunk[:end], chunk[end:]) if end else (chunk, b"")
            self.position += len(chunk)
            yield chunk
            if end:
                return
        self.is_at_end = True
