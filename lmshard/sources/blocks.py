"""Cut JSON Lines that can only be read from the front, such as a compressed file or a pipe, into blocks of lines."""

from collections.abc import Iterator
from typing import NamedTuple

from lmshard.sources.batches import Reading, RecordBatch
from lmshard.sources.decoding import Chunks
from lmshard.sources.json_wrapper import noting_unread_list
from lmshard.sources.jsonl import line_batches, read_jsonl
from lmshard.sources.where.sieve import Sieve


class JsonLines(NamedTuple):
    """The text of a file, or of a block of it."""

    head: bytes  # of the file
    chunks: Chunks
    may_be_one_object: bool  # and so may hold a list of records that is not read


class BlockRecords:
    """The batches of one block. Rows count from its start."""

    format = "jsonl"
    bytes_read = 0  # whoever cuts the blocks counts those

    def __init__(self, text: JsonLines, reading: Reading) -> None:
        self._text = text
        self._reading = reading
        self.sieve = Sieve(reading) if reading.where else None

    def __iter__(self) -> Iterator[RecordBatch]:
        head, chunks, may_be_one_object = self._text
        batches = read_jsonl(head, line_batches(chunks), self._reading, self.sieve.sift if self.sieve else None)
        return noting_unread_list(batches, head, self._reading) if may_be_one_object else batches


class BlockCutter:
    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self._held = b""  # read, and not yet given out
        self.position = 0
        self.is_at_end = False

    def block(self, size: int) -> Chunks:
        """The lines that begin in the next `size` bytes. Read all of it before asking for another."""
        stop = self.position + size
        while chunk := self._next():
            end = chunk.find(b"\n", max(0, stop - 1 - self.position)) + 1
            if end:
                chunk, self._held = chunk[:end], chunk[end:]
            self.position += len(chunk)
            yield chunk
            if end:
                return

    def _next(self) -> bytes:
        """Empty at the end."""
        chunk, self._held = self._held, b""
        if not chunk:
            chunk = next(filter(None, self._chunks), b"")
            self.is_at_end = not chunk
        return chunk
