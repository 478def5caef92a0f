"""Stream a JSON array, or a series of objects that each span several lines. A row is an element."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from lmshard.format.events import Event
from lmshard.sources.batches import (
    BATCH_BYTES,
    MAX_RECORD_BYTES,
    NOT_UTF8,
    TOO_DEEP,
    TOO_LARGE,
    BrokenFile,
    Flawed,
    RecordBatch,
    batched,
)
from lmshard.sources.decoding import Chunks
from lmshard.sources.selection import SURROGATE

_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder()
_LONGEST_TOKEN = 16  # an error this near the end of the buffer may be a cut escape, number or keyword


class JsonScanner:
    def __init__(self, chunks: Chunks) -> None:
        self._texts = codecs.iterdecode(chunks, "utf-8", "surrogateescape")
        self._buffer = ""
        self._at = 0
        self._lines_before = 0  # the lines that have been dropped from the buffer
        self._has_invalid = False  # whether the buffer holds bytes that were not UTF-8

    def line(self, at: int | None = None) -> int:
        if at is None:
            at = self._at
        return self._lines_before + self._buffer.count("\n", 0, at) + 1

    def next_character(self) -> str:
        """The next character that is not white space, or "" at the end. It is not consumed."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        if found:
            self._at += 1
        return found

    def value(self) -> tuple[Any, int]:
        """The next value, as Flawed if its bytes were not valid UTF-8, and its length."""
        self.next_character()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - _LONGEST_TOKEN
                if not (cut and self._read_more()):
                    raise self.broken(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise BrokenFile(TOO_DEEP, self.line()) from None
            except ValueError as error:
                raise self.broken(str(error)) from None
            else:
                if end < len(self._buffer) - _LONGEST_TOKEN or not self._read_more():
                    break
        start = self._at
        self._at = end
        if self._has_invalid and (invalid := SURROGATE.search(self._buffer, start, end)):
            value = Flawed(value, Event(0, "invalid_utf8", NOT_UTF8, self.line(invalid.start())))
        return value, end - start

    def broken(self, cause: str, at: int | None = None) -> BrokenFile:
        return BrokenFile(f"the JSON is broken or cut short ({cause}). Fix the file, or fetch it again", self.line(at))

    def _read_more(self) -> bool:
        """Double what is unread, so that a long record is parsed a bounded number of times."""
        unread = len(self._buffer) - self._at
        if unread > MAX_RECORD_BYTES:
            raise BrokenFile(TOO_LARGE, self.line())
        wanted = min(max(unread, BATCH_BYTES), MAX_RECORD_BYTES + 1 - unread)
        more = []
        while wanted > 0 and (text := next(self._texts, None)) is not None:
            more.append(text)
            wanted -= len(text)
        if more:
            self._lines_before = self.line() - 1
            self._buffer = "".join([self._buffer[self._at :], *more])
            self._at = 0
            self._has_invalid = not self._buffer.isascii() and SURROGATE.search(self._buffer) is not None
        return bool(more)


def _elements(scanner: JsonScanner) -> Iterator[tuple[Any, int]]:
    while scanner.next_character():  # arrays may follow each other, as `cat` leaves them
        if not scanner.take("["):
            yield scanner.value()
        else:
            yield from array_elements(scanner)


def array_elements(scanner: JsonScanner) -> Iterator[tuple[Any, int]]:
    """Those of the array whose opening bracket has just been taken."""
    if scanner.take("]"):
        return
    yield scanner.value()
    while not scanner.take("]"):
        if not scanner.take(","):
            raise scanner.broken("Expecting ',' or ']'")
        yield scanner.value()


def read_json(chunks: Chunks) -> Iterator[RecordBatch]:
    return batched(_elements(JsonScanner(chunks)))
