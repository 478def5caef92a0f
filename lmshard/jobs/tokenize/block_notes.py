"""What a finished block leaves beside its parts, so that a resumed task need not encode it again.

A compressed file's checksum comes at its end, so a block may have been encoded from damaged text. The sound copy that
replaces such a file often has its size and time. A note therefore counts only for the very text that it was made of.
"""

from collections.abc import Iterator

import msgspec
import xxhash
from msgspec import Struct

from lmshard.jobs.tokenize.encode_unit import EncodeUnit, UnitSummary
from lmshard.sources.decoding import Chunks


class BlockNote(Struct):
    start: int  # in the text
    stop: int
    digest: str
    summary: UnitSummary


class BlockText:
    """A block's chunks, digested as they are read. The file's head counts too, since it decides the text field."""

    def __init__(self, head: bytes, chunks: Chunks) -> None:
        self._hasher = xxhash.xxh3_128(head)
        self.chunks = self._digested(chunks)

    def _digested(self, chunks: Chunks) -> Chunks:
        for chunk in chunks:
            self._hasher.update(chunk)
            yield chunk

    def digest(self) -> str:
        """Of all the block. Reads what is left of it."""
        for _ in self.chunks:
            pass
        return self._hasher.hexdigest()


class BlockNotes:
    """Those of one unit."""

    def __init__(self, work: EncodeUnit) -> None:
        self._store = work.store
        self._unit_name = work.name

    def write(self, note: BlockNote) -> None:
        with self._store.writing(self._name(note.start)) as file:
            file.write(msgspec.json.encode(note))

    def following(self, start: int) -> Iterator[BlockNote]:
        """From the block that begins at `start`, up to the first that was not finished."""
        while (file := self._store.file(self._name(start))).is_file():
            note = msgspec.json.decode(file.read(), type=BlockNote)
            yield note
            start = note.stop

    def forget_from(self, start: int) -> None:
        for note in self.following(start):
            self._store.file(self._name(note.start)).remove()

    def _name(self, start: int) -> str:
        return f"{self._unit_name}-{start}.json"
