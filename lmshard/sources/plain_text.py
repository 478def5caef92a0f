"""Plain text: one document a file, or the pieces between separators. A row is a piece."""

from collections.abc import Iterator

from lmshard.format.events import Event
from lmshard.sources.decoding import Chunks
from lmshard.sources.fields import keep_texts
from lmshard.sources.model import BATCH_BYTES, MAX_RECORD_BYTES, NOT_UTF8, Batch, BrokenFile


def read_text(chunks: Chunks, separator: str | None) -> Iterator[Batch]:
    mark = (separator or "").replace("\r\n", "\n").encode()
    pending, searched, row, line = bytearray(), 0, 0, 1

    def batch_of(pieces: list[bytes]) -> Batch:
        nonlocal row, line
        rows: list[int] = []
        batch = Batch(rows, [], row + len(pieces))
        for piece in pieces:
            row += 1
            try:
                batch.values.append(piece.decode())
                rows.append(row)
            except UnicodeDecodeError as error:
                batch.events.append(Event(row, "invalid_utf8", NOT_UTF8, line + piece.count(b"\n", 0, error.start)))
            line += piece.count(b"\n") + mark.count(b"\n")
        return keep_texts(batch)

    for chunk in _unix_newlines(chunks):
        pending += chunk
        if mark and len(pending) >= BATCH_BYTES:
            if pending.find(mark, searched) >= 0:
                *pieces, rest = bytes(pending).split(mark)
                pending = bytearray(rest)
                yield batch_of(pieces)
            searched = max(0, len(pending) - len(mark))
        if len(pending) > MAX_RECORD_BYTES:
            raise BrokenFile(
                f"a document is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB. Cut it with --separator", line
            )
    pieces = bytes(pending).split(mark) if mark else [bytes(pending)]
    yield batch_of(pieces[:-1] if mark and not pieces[-1] else pieces)


def _unix_newlines(chunks: Chunks) -> Chunks:
    held = b""
    for chunk in chunks:
        data = held + chunk
        held = b"\r" * data.endswith(b"\r")
        yield data[: len(data) - len(held)].replace(b"\r\n", b"\n")
    yield held
