"""Plain text: one document a file, or the pieces between separators. A row is a piece."""

from collections.abc import Iterator

from lmshard.format.events import Event
from lmshard.sources.batches import MAX_RECORD_BYTES, NOT_UTF8, BrokenFile, Flawed, Noted, RecordBatch, Sift, batched
from lmshard.sources.decoding import Chunks
from lmshard.sources.selection import keep_texts

_LONGEST_BOOK = 8 << 20  # bytes; a longer file is more likely a corpus


def read_text(chunks: Chunks, separator: str | None, dump: str | None, sift: Sift | None) -> Iterator[RecordBatch]:
    """`dump` says what the file looks like, if not like one document."""
    mark = (separator or "").replace("\r\n", "\n").encode()
    texts = _texts(_unix_newlines(chunks), mark)
    batches = batched(texts if mark else (_noted(text, size, dump) for text, size in texts))
    return map(keep_texts, map(sift, batches) if sift else batches)


def _noted(text: str | Flawed, size: int, dump: str | None) -> tuple[str | Flawed | Noted, int]:
    if not dump and size > _LONGEST_BOOK:
        dump = f"it has {size >> 20} MiB. Pass --separator with the text between documents"
    if dump and isinstance(text, str):
        return Noted(text, Event(0, "dump_as_text", dump)), size
    return text, size


def _texts(chunks: Chunks, mark: bytes) -> Iterator[tuple[str | Flawed, int]]:
    line = 1
    for piece in _pieces(chunks, mark):
        if len(piece) > MAX_RECORD_BYTES:
            limit = MAX_RECORD_BYTES >> 20
            raise BrokenFile(f"a document is larger than the limit of {limit} MiB. Cut it with --separator", line)
        try:
            yield piece.decode(), len(piece)
        except UnicodeDecodeError as error:
            fault = Event(0, "invalid_utf8", NOT_UTF8, line + piece.count(b"\n", 0, error.start))
            yield Flawed(piece.decode(errors="surrogateescape"), fault), len(piece)
        line += piece.count(b"\n") + mark.count(b"\n")


def _pieces(chunks: Chunks, mark: bytes) -> Iterator[bytearray]:
    """The bytes between marks. Reading stops at a piece that outgrows the size limit, which the caller refuses."""
    pending = bytearray()
    for chunk in chunks:
        searched = max(0, len(pending) - len(mark))
        pending += chunk
        if mark and pending.find(mark, searched) >= 0:
            *pieces, pending = pending.split(mark)
            yield from pieces
        if len(pending) > MAX_RECORD_BYTES:
            break
    if pending or not mark:
        yield pending


def _unix_newlines(chunks: Chunks) -> Chunks:
    held = b""
    for chunk in chunks:
        data = held + chunk
        held = b"\r" if data.endswith(b"\r") else b""  # the next chunk may begin with its "\n"
        yield data[: len(data) - len(held)].replace(b"\r\n", b"\n")
    yield held
