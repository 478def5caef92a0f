"""Read an input's records, whatever its compression, encoding and format."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from lmshard.sources import decoding, names, sniff
from lmshard.sources.batches import BrokenFile, Reading, RecordBatch
from lmshard.sources.delimited import read_delimited
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.json_array import read_json
from lmshard.sources.jsonl import line_batches, read_jsonl
from lmshard.sources.plain_text import read_text
from lmshard.sources.raw import Raw
from lmshard.sources.selection import select_all

_MOST_LAYERS = 3


class Records:
    """The batches of one input within a unit.

    Units are planned from sizes alone. If a file turns out not to be divisible, its first unit reads all of it.
    """

    def __init__(self, item: Input, unit: Unit, reading: Reading, peek: bool = False) -> None:
        self._item, self._unit, self._reading, self._raw = item, unit, reading, Raw(item, peek)
        self.format: str | None = None
        self._divisible = False
        self._share: float | None = None  # of a table, which is not read from front to back

    @property
    def bytes_read(self) -> int:
        if self._share is not None:
            return round(self._share * (self._item.size or 0))
        return max(0, self._raw.position - self._unit.start)

    def __iter__(self) -> Iterator[RecordBatch]:
        if self._item.stream:
            from lmshard.sources.hub import read_stream

            yield from select_all(read_stream(self._item.stream, self._reading), self._reading)
        else:
            self._raw.require_unchanged()
            yield from self._batches()
            self._raw.require_unchanged()

    def first_records(self) -> list[Any]:
        """Enough to tell their kind by. Of a table, only the schema is read."""
        return next((batch.values[:100] for batch in self if batch.values), [])

    def _batches(self) -> Iterator[RecordBatch]:
        item, unit, reading = self._item, self._unit, self._reading
        head, chunks = decoding.peek(self._raw.chunks(), 16)
        if not head and names.is_compressed(item.name):
            raise BrokenFile("the file is empty, which no compressed file is. Fetch it again, or remove it")
        stored_as_is = item.seekable and not decoding.compression(head)
        if unit.start and not stored_as_is:
            return
        for _ in range(_MOST_LAYERS):
            if codec := decoding.compression(head):
                head, chunks = decoding.peek(decoding.decompress(chunks, codec), 16)
        head, chunks = decoding.peek(chunks)
        if form := sniff.binary_format(head):
            self.format, self._divisible = form, stored_as_is and form == "parquet"
            if self._divisible or not unit.start:
                yield from self._columnar(form, None if stored_as_is else chunks)
            return
        encoding, bom = decoding.text_encoding(head, reading.encoding)
        head, chunks = decoding.peek(decoding.to_utf8(chunks, encoding, bom))
        head = head[: decoding.HEAD_BYTES]
        self.format = form = sniff.text_format(head, item.name, reading.format, reading.columns or reading.text_fields)
        self._divisible = stored_as_is and form == "jsonl" and encoding == "utf-8"
        if unit.start and self._divisible:
            # Begin one byte early: if that byte ends a line, the line after it is this unit's.
            within = unit.stop and unit.stop - unit.start + 1
            yield from read_jsonl(head, line_batches(self._raw.chunks(unit.start - 1), True, within), reading)
        elif unit.start:
            return
        elif form == "jsonl":
            within = max(1, unit.stop - bom) if self._divisible and unit.stop else None
            yield from read_jsonl(head, line_batches(chunks, False, within), reading)
        elif form == "json":
            yield from select_all(read_json(chunks), reading, may_need_repair=True)
        elif form != "text":
            yield from select_all(read_delimited(chunks, form, item.name, reading), reading)
        elif reading.text_field and not reading.format and names.suggested_format(item.name) != "text":
            raise BrokenFile("this looks like plain text, which has no --text-field. Name its format with --format")
        elif reading.columns is None:
            yield from read_text(chunks, reading.separator)
        else:
            raise BrokenFile("this is plain text, which has no fields. Leave it out, or pass --kind text")

    def _columnar(self, form: str, chunks: decoding.Chunks | None) -> Iterator[RecordBatch]:
        """These formats need random access, so `chunks`, if the file has none, go to a temporary file first."""
        from lmshard.sources.columnar import read_columnar, read_outline

        with ExitStack() as stack:
            if chunks is None:
                file: Any = stack.enter_context(self._raw.open())
            else:
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(chunks)
            unit = self._unit if self._divisible else Unit([self._item])
            self._share = 0.0

            def advance(share: float) -> None:
                self._share = (self._share or 0) + share

            if self._raw.peek:
                yield RecordBatch([1], [read_outline(file, form)], 1)
            else:
                yield from read_columnar(file, form, unit, self._item.is_remote, self._reading, advance)
