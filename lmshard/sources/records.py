"""Read an input's records, whatever its compression, encoding and format."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from lmshard.sources import decoding, json_wrapper, names, sniff
from lmshard.sources.batches import BrokenFile, Reading, RecordBatch
from lmshard.sources.delimited import read_delimited
from lmshard.sources.dumps import describe_dump
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.json_array import read_json
from lmshard.sources.jsonl import line_batches, read_jsonl
from lmshard.sources.plain_text import read_text
from lmshard.sources.raw import Raw
from lmshard.sources.selection import select_all
from lmshard.sources.wet import read_wet
from lmshard.sources.where.sieve import Sieve

_MOST_LAYERS = 3  # of compression, one inside another


class Records:
    """The batches of one input within a unit.

    Units are planned from sizes alone. If a file turns out not to be divisible, its first unit reads all of it.
    """

    def __init__(self, item: Input, unit: Unit, reading: Reading, peek: bool = False, replay: bool = False) -> None:
        """With `peek` or `replay`, a pipe can be read again. `peek` gives only the schema of Parquet and Arrow."""
        self._item = item
        self._unit = unit
        self._reading = reading
        self._raw = Raw(item, peek or replay)
        self._peek = peek
        self.sieve = Sieve(reading) if reading.where else None
        self.format: str | None = None
        self._divisible = False
        # Parquet and Arrow are not read from front to back, so their progress is kept as a share of the file.
        self._share: float | None = None

    @property
    def bytes_read(self) -> int:
        if self._share is not None:
            return round(self._share * (self._item.size or 0))
        return max(0, self._raw.position - self._unit.start)

    def __iter__(self) -> Iterator[RecordBatch]:
        if self._item.stream:
            from lmshard.sources.hub import read_stream

            yield from select_all(read_stream(self._item.stream, self._reading, self.sieve), self._reading)
        else:
            self._raw.require_unchanged()
            yield from self._batches()
            self._raw.require_unchanged()

    def first_records(self) -> list[Any]:
        """Enough records to tell what kind they are. For Parquet and Arrow, only the schema is read."""
        for batch in self:
            if batch.values:
                return batch.values[:100]
        return []

    def _batches(self) -> Iterator[RecordBatch]:
        item, unit, reading = self._item, self._unit, self._reading
        sieve = self.sieve
        sift = sieve.sift if sieve else None
        head, chunks = decoding.peek(self._raw.chunks(), decoding.MAGIC_BYTES)
        if not head and names.is_compressed(item.name):
            raise BrokenFile("the file is empty, which no compressed file is. Fetch it again, or remove it")
        stored_as_is = item.seekable and not decoding.compression(head)
        if unit.start and not stored_as_is:
            return
        for _ in range(_MOST_LAYERS):
            if codec := decoding.compression(head):
                head, chunks = decoding.peek(decoding.decompress(chunks, codec), decoding.MAGIC_BYTES)
        head, chunks = decoding.peek(chunks)
        if form := sniff.binary_format(head):
            self.format = form
            self._divisible = stored_as_is and form == "parquet"
            if self._divisible or not unit.start:
                yield from self._columnar(form, None if stored_as_is else chunks)
            return
        if sniff.is_warc(head):
            self.format = "wet"
            if reading.columns:
                raise BrokenFile("this is a web crawl, which has no fields. Leave it out, or pass --kind text")
            if not unit.start:
                yield from read_wet(chunks, sift)
            return
        encoding, bom = decoding.text_encoding(head, reading.encoding)
        head, chunks = decoding.peek(decoding.to_utf8(chunks, encoding, bom))
        head = head[: decoding.HEAD_BYTES]
        form = sniff.text_format(head, item.name, reading.format, reading.columns or reading.text_fields)
        wrapper = None
        if form in ("json", "jsonl") and reading.format != "jsonl":
            wrapper, chunks = self._wrapper(head, chunks, form)
        if wrapper:
            form = "json"
        self.format = form
        self._divisible = stored_as_is and form == "jsonl" and encoding == "utf-8"
        if unit.start and not self._divisible:
            return
        if wrapper:
            yield from json_wrapper.read_wrapped(chunks, wrapper, sift)
        elif form in ("json", "jsonl"):
            if form == "jsonl":
                batches = read_jsonl(head, self._unit_lines(chunks, bom), reading, sift)
            else:
                batches = select_all(read_json(chunks), reading, may_need_repair=True, sift=sift)
            is_lines = unit.start or "jsonl" in (reading.format, names.suggested_format(item.name))
            yield from batches if is_lines else json_wrapper.noting_unread_list(batches, head, reading)
        elif form != "text":
            batches = read_delimited(chunks, form, item.name, reading)
            yield from select_all(batches, reading, sift=sieve.sift_cells if sieve else None)
        elif reading.text_field and not reading.format and names.suggested_format(item.name) != "text":
            raise BrokenFile("this looks like plain text, which has no --text-field. Name its format with --format")
        elif reading.columns is None:
            dump = None if reading.separator else describe_dump(head, names.suggested_format(item.name))
            yield from read_text(chunks, reading.separator, dump, sieve.sift_texts if sieve else None)
        else:
            raise BrokenFile("this is plain text, which has no fields. Leave it out, or pass --kind text")

    def _wrapper(
        self, head: bytes, chunks: decoding.Chunks, form: str
    ) -> tuple[json_wrapper.Wrapper | None, decoding.Chunks]:
        """The list that holds the records if the file is one object round them, and the whole file again."""
        wrapper = json_wrapper.find_wrapper(head, self._reading)
        if wrapper is None:
            return None, chunks
        head, chunks = decoding.peek(chunks, json_wrapper.LOOK_BYTES)
        head = head[: json_wrapper.LOOK_BYTES]
        wrapper = json_wrapper.find_wrapper(head, self._reading)
        if wrapper and not wrapper.is_whole and form == "jsonl":  # its first line may just be long, or broken
            has_more_lines = b"\n" in head.strip()
            if has_more_lines or names.suggested_format(self._item.name) == "jsonl":
                return None, chunks
        return wrapper, chunks

    def _unit_lines(self, chunks: decoding.Chunks, bom: int) -> Iterator[list[bytes]]:
        """The lines that begin in this unit. `chunks` is the whole file, less `bom` bytes of byte-order mark."""
        start, stop = self._unit.start, self._unit.stop
        if start:
            # Begin one byte early: if that byte ends a line, the line after it is this unit's.
            within = None if stop is None else stop - start + 1
            return line_batches(self._raw.chunks(start - 1), skip_first=True, within=within)
        if self._divisible and stop:
            return line_batches(chunks, within=max(1, stop - bom))
        return line_batches(chunks)

    def _columnar(self, form: str, chunks: decoding.Chunks | None) -> Iterator[RecordBatch]:
        """These formats need random access. A file without it comes as `chunks`, which go to a temporary file."""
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

            if self._peek:
                yield RecordBatch([1], [read_outline(file, form, self.sieve)], 1)
            else:
                yield from read_columnar(file, form, unit, self._item.is_remote, self._reading, advance, self.sieve)
