"""Read an input's records, whatever its compression, encoding and format.

`Records` decompresses and decodes the file, chooses its format, and hands the text to that format's reader. --format
or a known extension names the format. The content decides only the compression, parquet and Arrow, JSON against JSON
Lines, and files of no known extension. It also shows a file to be no data at all, as after a failed download.
"""

import re
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from lmshard.inputs import json, stream
from lmshard.inputs.batches import SURROGATE, BrokenFile, Reading, RecordBatch, select_all
from lmshard.inputs.csv import read_delimited
from lmshard.inputs.filter import RecordFilter
from lmshard.inputs.input import Input, Unit, is_compressed, suffix, suggested_format
from lmshard.inputs.lines import lines_in_range
from lmshard.inputs.memory import is_from_memory
from lmshard.inputs.stream import Chunks, Raw
from lmshard.inputs.text import read_text, read_wet

_MOST_LAYERS = 3  # of compression, one inside another
_MOST_CHECKED_BYTES = 1 << 30  # stored bytes that are read past a limit, only to reach the checksum
_SAMPLE_BYTES = 8192  # by which binary data is told from text
_SAMPLE_LINES = 50  # by which JSON Lines are recognised
_PARQUET_MAGIC = b"PAR1"
_ARROW_MAGICS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")  # of a file, and of a stream
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_WARC_START = re.compile(rb"WARC/\d\.\d+\r?\n[\w-]+:")
_WEB_PAGE = re.compile(rb"(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body|error)\b", re.IGNORECASE)
_ERROR_PAGE = re.compile(rb"<error>|<title>[^<]*\b[45]\d\d\b", re.IGNORECASE)  # a store's, or a web server's
_OBJECT_START = re.compile(rb"""\s*\{\s*("[^"\n]*"|'[^'\n]*')\s*:""")  # a printed dict is broken JSON, and not text
_ARRAY_OF_OBJECTS = re.compile(rb'\[\s*\{\s*["}]')
_VALUE_BELOW_ARRAY = re.compile(rb"\]\s*\n[\[{]")  # an array ends, and a new line begins another value


class _Content(NamedTuple):
    """A file with its compression and encoding undone."""

    form: str
    head: bytes
    chunks: Chunks  # from its start
    is_plain_file: bool  # not compressed, and it can seek
    encoding: str = "utf-8"
    wrapper: json.Wrapper | None = None

    @property
    def is_divisible(self) -> bool:
        return self.is_plain_file and self.form in ("jsonl", "parquet") and self.encoding in ("utf-8", "utf-8-sig")


class Records:
    """The batches of one input, or of its share in a unit.

    Units are planned from sizes alone. If a file turns out not to be divisible, its first unit reads all of it.
    """

    def __init__(
        self, item: Input, reading: Reading, unit: Unit | None = None, *, peek: bool = False, replay: bool = False
    ) -> None:
        """With `peek` or `replay`, a pipe can be read again. `peek` gives only the schema of Parquet and Arrow."""
        if is_from_memory(item.name):  # whatever form the run's files have
            reading = replace(reading, format=None, encoding=None)
        self._item = item
        self._unit = unit or Unit([item])
        self._reading = reading
        self._raw = Raw(item, peek or replay)
        self._peek = peek
        self.filter = RecordFilter.of(reading, item.name)
        self.format: str | None = None
        # Parquet and Arrow are not read from front to back, so their progress is kept as a share of the file.
        self._share: float | None = None
        self._decompressed: _Decompressed | None = None

    @property
    def bytes_read(self) -> int:
        if self._share is not None:
            return round(self._share * (self._item.size or 0))
        return max(0, self._raw.position - self._unit.start)

    def __iter__(self) -> Generator[RecordBatch, None, None]:
        if self._item.stream:
            from lmshard.inputs.hub import read_stream

            yield from select_all(read_stream(self._item.stream, self._reading, self.filter), self._reading)
        else:
            self._raw.require_unchanged()
            yield from self._batches()
            self._raw.require_unchanged()

    def check_rest(self, advance: Callable[[], None]) -> bool:
        """After a reading that stopped early: only its checksum, at the end, shows that a compressed file was sound.

        Raises BrokenFile if it was not. Returns False if the end is too far off, or nobody knows how far.
        """
        item, rest = self._item, self._decompressed
        if rest and rest.error:
            raise rest.error
        if rest is None or rest.is_at_end:
            return True
        if item.pipe or item.size is None or item.size - self._raw.position >= _MOST_CHECKED_BYTES:
            return False
        for _ in rest:
            advance()
        self._raw.require_unchanged()
        return True

    def first_records(self) -> list[Any]:
        """Enough records to tell what kind they are. For Parquet and Arrow, only the schema is read."""
        for batch in self:
            if batch.values:
                return batch.values[:100]
        return []

    def json_lines(self) -> json.JsonLines | None:
        """The text of a whole file, for a caller who divides it. If it is of another format, iterate instead."""
        self._raw.require_unchanged()
        content = self._content
        if content is None or content.form != "jsonl":
            return None

        def chunks() -> Chunks:
            yield from content.chunks
            self._raw.require_unchanged()

        return json.JsonLines(content.head, chunks(), self._may_be_one_object)

    @property
    def _may_be_one_object(self) -> bool:
        return not self._unit.start and "jsonl" not in (self._reading.format, suggested_format(self._item.name))

    @cached_property
    def _content(self) -> _Content | None:
        """None if the file is compressed or cannot seek, and this unit is not its first."""
        item, reading = self._item, self._reading
        head, chunks = stream.peek(self._raw.chunks(), stream.MAGIC_BYTES)
        if not head and is_compressed(item.name):
            raise BrokenFile("the file is empty, which no compressed file is. Fetch it again, or remove it")
        is_plain_file = item.seekable and not stream.compression(head)
        if self._unit.start and not is_plain_file:
            return None
        for _ in range(_MOST_LAYERS):
            if codec := stream.compression(head):
                self._decompressed = _Decompressed(stream.decompress(chunks, codec))
                head, chunks = stream.peek(self._decompressed, stream.MAGIC_BYTES)
        head, chunks = stream.peek(chunks)
        if form := binary_format(head):
            return _Content(form, head, chunks, is_plain_file)
        if is_warc(head) and (reading.format or suggested_format(item.name)) in (None, "wet"):
            return _Content("wet", head, chunks, is_plain_file)
        encoding = stream.text_encoding(head, reading.encoding)
        if encoding != "utf-8":
            head, chunks = stream.peek(stream.to_utf8(chunks, encoding))
        head = head[: stream.HEAD_BYTES]
        form = _text_format(head, item.name, reading)
        return self._with_wrapper(_Content(form, head, chunks, is_plain_file, encoding))

    def _with_wrapper(self, content: _Content) -> _Content:
        """If the file is one JSON object round a list of records, find that list."""
        reading = self._reading
        is_json = content.form in ("json", "jsonl") and reading.format != "jsonl"
        if not is_json or json.find_wrapper(content.head, reading) is None:
            return content
        head, chunks = stream.peek(content.chunks, json.LOOK_BYTES)  # further on, it may prove to be a record
        head = head[: json.LOOK_BYTES]
        wrapper = json.find_wrapper(head, reading)
        if wrapper and not wrapper.is_whole and content.form == "jsonl":  # its first line may just be long, or broken
            has_more_lines = b"\n" in head.strip()
            if has_more_lines or suggested_format(self._item.name) == "jsonl":
                wrapper = None
        return content._replace(form="json" if wrapper else content.form, chunks=chunks, wrapper=wrapper)

    def _batches(self) -> Iterator[RecordBatch]:
        content, reading = self._content, self._reading
        if content is None:
            return
        self.format = content.form
        if self._unit.start and not content.is_divisible:
            return
        if content.form in ("parquet", "arrow"):
            yield from self._columnar(content)
        elif content.form in ("json", "jsonl"):
            yield from self._json(content)
        elif content.form == "text":
            yield from self._plain_text(content)
        elif content.form == "wet":
            if reading.columns:
                raise BrokenFile("this is a web crawl, which has no fields. Leave it out, or pass --kind text")
            yield from read_wet(content.chunks, self.filter.apply if self.filter else None)
        else:
            batches = read_delimited(content.chunks, content.form, self._item.name, reading)
            where = self.filter.apply_to_cells if self.filter else None
            yield from select_all(batches, reading, where=where, has_cells=True)

    def _json(self, content: _Content) -> Iterator[RecordBatch]:
        reading, where = self._reading, self.filter.apply if self.filter else None
        if content.wrapper:
            return json.read_wrapped(content.chunks, content.wrapper, where)
        if content.form == "jsonl":
            batches = json.read_jsonl(content.head, self._unit_lines(content), reading, where)
        else:
            batches = json.read_json(content.head, content.chunks, reading, where)
        return json.noting_unread_list(batches, content.head, reading) if self._may_be_one_object else batches

    def _unit_lines(self, content: _Content) -> Chunks:
        start, stop = self._unit.start, self._unit.stop
        if stop is None or not content.is_divisible:
            return content.chunks
        # A unit's range counts stored bytes, among them any byte-order mark.
        is_as_stored = not start and content.encoding == "utf-8"
        return lines_in_range(content.chunks if is_as_stored else self._raw.chunks(max(0, start - 1)), start, stop)

    def _plain_text(self, content: _Content) -> Iterator[RecordBatch]:
        reading, name = self._reading, self._item.name
        if reading.text_field and not (reading.format or suggested_format(name)):
            raise BrokenFile("this looks like plain text, which has no --text-field. Name its format with --format")
        if reading.columns is not None:
            raise BrokenFile("this is plain text, which has no fields. Leave it out, or pass --kind text or --format")
        is_guess = not (reading.format or suffix(name))
        return read_text(
            content.chunks, reading.separator, is_guess, self.filter.apply_to_texts if self.filter else None
        )

    def _columnar(self, content: _Content) -> Iterator[RecordBatch]:
        """These formats need random access. A file without it is copied to a temporary file."""
        from lmshard.inputs.arrow import read_columnar, read_outline

        form = content.form
        with ExitStack() as stack:
            if content.is_plain_file:
                file: Any = stack.enter_context(self._raw.open())
            else:
                file = stack.enter_context(tempfile.TemporaryFile())
                file.writelines(content.chunks)
            unit = self._unit if content.is_divisible else Unit([self._item])
            self._share = 0.0

            def advance(share: float) -> None:
                self._share = (self._share or 0) + share

            if self._peek:
                yield RecordBatch([1], [read_outline(file, form, self.filter)], 1)
            else:
                yield from read_columnar(file, form, unit, self._item.is_remote, self._reading, advance, self.filter)


class _Decompressed:
    """A stream that remembers how it ended, for `check_rest`: its reader may have stopped before raising the fault."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = chunks
        self.is_at_end = False
        self.error: BrokenFile | None = None

    def __iter__(self) -> Chunks:
        return self

    def __next__(self) -> bytes:
        try:
            return next(self._chunks)
        except StopIteration:
            self.is_at_end = True
            raise
        except BrokenFile as error:
            self.error = error
            raise


# Choosing the format.


def binary_format(head: bytes) -> str | None:
    """Parquet and Arrow are known by their first bytes, under any name."""
    if head.startswith(_PARQUET_MAGIC) and b"\0" in head:  # text may begin with the same letters
        return "parquet"
    return "arrow" if head.startswith(_ARROW_MAGICS) else None


def is_warc(head: bytes) -> bool:
    return _WARC_START.match(head) is not None


def _text_format(head: bytes, name: str, reading: Reading) -> str:
    """The format of a file that is not parquet, Arrow or WET, and whose first bytes, as UTF-8, are `head`."""
    start = head.lstrip()
    named = reading.format or suggested_format(name)
    if start.startswith(_LFS_POINTER):
        raise BrokenFile("this is a Git LFS pointer, not the data. Run `git lfs pull`", 1)
    if reading.format != "text" and _is_failed_download(start, name):
        raise BrokenFile(
            "this is an HTML page, probably an error page from a failed download. Fetch the file again, or pass "
            "--format text if the page is the document",
            1,
        )
    if named in ("parquet", "arrow", "wet"):
        raise BrokenFile(f"this is not a whole {named} file. Fetch it again, or name its true --format")
    if _is_binary(head):
        raise BrokenFile(
            "this is binary data, such as an archive, a PDF or an image. Unpack or convert it, or leave it out; if it "
            "is UTF-16 text with no byte-order mark, pass --encoding utf-16-le"
        )
    if reading.format:
        return reading.format
    if named in ("json", "jsonl") or (named is None and _looks_like_json(start)):
        return _json_or_json_lines(start, named)
    return named or ("csv" if _begins_with_header(start, reading.columns or reading.text_fields) else "text")


def _is_failed_download(start: bytes, name: str) -> bool:
    """Whether this is a web page under another kind of name. A text file may hold any page but an error page."""
    if not _WEB_PAGE.match(start) or suffix(name) in (".html", ".htm"):
        return False
    return suggested_format(name) != "text" or _ERROR_PAGE.search(start) is not None


def _is_binary(head: bytes) -> bool:
    """Text may have a stray NUL, or bytes that are not UTF-8. Binary data has both, or begins with many NULs."""
    sample, first = head[:_SAMPLE_BYTES], head[:1024]
    is_utf8 = not SURROGATE.search(sample.decode(errors="surrogateescape")[:-3])  # the last character may be cut
    return b"\0" in sample and (not is_utf8 or first.count(0) > len(first) // 4)


def _looks_like_json(start: bytes) -> bool:
    """Whether it begins with an object, or most of the lines below do: the first may have been cut."""
    if _OBJECT_START.match(start) or _ARRAY_OF_OBJECTS.match(start):
        return True
    below = [line for line in start.split(b"\n", _SAMPLE_LINES)[1:_SAMPLE_LINES] if line.strip()]
    return 2 * sum(bool(_OBJECT_START.match(line)) for line in below) > len(below)


def _json_or_json_lines(start: bytes, named: str | None) -> str:
    if not start.startswith(b"["):
        is_pretty_printed = start.partition(b"\n")[0].strip() == b"{"
        return "json" if is_pretty_printed else "jsonl"
    # An array may be the whole file, or its first line. Where the two signs disagree, the name decides.
    holds_objects = _ARRAY_OF_OBJECTS.match(start) is not None
    is_alone = _VALUE_BELOW_ARRAY.search(start) is None
    if holds_objects != is_alone:
        return named or "json"
    return "json" if is_alone else "jsonl"


def _begins_with_header(start: bytes, fields: tuple[str, ...]) -> bool:
    """Whether the first line is a list of single words, one of which is a wanted field."""
    line = start.partition(b"\n")[0].strip().decode(errors="replace")
    cells = re.split(r"[,;\t]", line.replace('"', "").casefold())
    names_a_field = any(field.casefold() in cells for field in fields)
    return len(cells) > 1 and names_a_field and not any(" " in cell for cell in cells)
