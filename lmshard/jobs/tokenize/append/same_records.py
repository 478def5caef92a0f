"""Whether an input has the records of a held file, to judge by the documents that the dataset has of that file."""

from collections.abc import Iterator
from enum import Enum, auto

import numpy as np

from lmshard.encode.documents import Encoded
from lmshard.errors import LmshardError
from lmshard.format.manifest import InputEntry
from lmshard.format.recipe import TokenizeRecipe
from lmshard.jobs.tokenize.append.stored_rows import StoredRows, StoredSample
from lmshard.jobs.tokenize.reencode import Reencoder, document_spans, is_too_long
from lmshard.read.dataset import Dataset, Document
from lmshard.sources import decoding
from lmshard.sources.batches import BrokenFile, Unreachable
from lmshard.sources.inputs import Input
from lmshard.sources.names import is_compressed
from lmshard.sources.raw import Raw

_FIRST_ROWS = 4
_SPREAD_ROWS = 32
_SMALL_BYTES = 1 << 20  # a file that costs little to read to its end at every append
_END_TOKENS = 8  # of a text, which may be cut otherwise once more text follows

EncodedRows = dict[int, Encoded | None]


class Likeness(Enum):
    SAME = auto()
    CHANGED = auto()  # it begins as the held file did, and has more, fewer or other records
    DIFFERENT = auto()
    UNKNOWN = auto()  # no document of the held file was found


class RecordCheck:
    def __init__(self, dataset: Dataset, recipe: TokenizeRecipe) -> None:
        self._entries = dataset.require_manifest("appending")["inputs"]
        self._is_text = recipe.kind == "text"
        self._dedup = recipe.dedup
        self._stored = StoredRows(dataset, recipe)
        self._reencoder = Reencoder(dataset, recipe)

    def compare(self, item: Input, places: list[int]) -> dict[int, Likeness]:
        """With the held files at these places in the manifest, until one is the same."""
        likenesses = {}
        try:
            for place, likeness in self._likenesses(item, places):
                if likeness is Likeness.CHANGED and self._dedup:  # which leaves out the records that OUT has
                    likeness = Likeness.DIFFERENT
                likenesses[place] = likeness
                if likeness is Likeness.SAME:
                    break
        except Unreachable as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except BrokenFile:  # it cannot be added, and the run says why, with the line
            return dict.fromkeys(places, Likeness.DIFFERENT)
        return likenesses

    def _likenesses(self, item: Input, places: list[int]) -> Iterator[tuple[int, Likeness]]:
        """One reading of the input's start serves for all, and mostly settles it."""
        firsts = {place: self._stored.first(place, _FIRST_ROWS) for place in places}
        rows = {document.row for first in firsts.values() for document in first.documents}
        encoded = self._reencoder.encode_rows(item, rows) if rows else {}
        for place, first in firsts.items():
            likeness = self._by_first_rows(first, encoded)
            if likeness is Likeness.SAME and not _is_large_and_untouched(item, self._entries[place]):
                likeness = self._by_all_rows(item, place)
            yield place, likeness

    def _by_first_rows(self, first: StoredSample, encoded: EncodedRows) -> Likeness:
        if first.is_all and not first.documents:  # so there is nothing to add twice
            return Likeness.DIFFERENT
        documents = _comparable(first, encoded)
        if not documents:
            return Likeness.UNKNOWN
        shared = {document.row for document in documents if _is_among(document, encoded)}
        if all(_is_among(document, encoded) for document in documents):
            return Likeness.SAME
        compared = {document.row for document in documents if document.row in encoded}
        if len(shared) > 1 or (shared and len(compared) <= 2):  # one record of several may be a common heading
            return Likeness.CHANGED
        if self._is_text and first.is_all and len(documents) == 1 and _is_continued(documents[0], encoded):
            return Likeness.CHANGED
        return Likeness.DIFFERENT

    def _by_all_rows(self, item: Input, place: int) -> Likeness:
        """For an input that begins as the held file did."""
        entry = self._entries[place]
        spread = self._stored.spread(place, _SPREAD_ROWS)
        encoded = self._reencoder.encode_rows(item, [document.row for document in spread.documents])
        if not all(_is_among(document, encoded) for document in _comparable(spread, encoded)):
            return Likeness.CHANGED
        was_compressed = is_compressed(entry["name"])
        if item.size == entry["size"] or (not was_compressed and _plain_size(item) == entry["size"]):
            return Likeness.SAME
        if not spread.knows_all or self._has_documents_after(item, spread.documents[-1].row):
            return Likeness.CHANGED
        if was_compressed or spread.is_all:
            return Likeness.SAME
        return Likeness.CHANGED  # its size shows an edit between the rows that were compared

    def _has_documents_after(self, item: Input, last_row: int) -> bool:
        """Records that were skipped may follow the last that was stored."""
        for batch in self._reencoder.batches(item):
            for row, value in zip(batch.rows, batch.values):
                if row > last_row and self._would_be_added(self._reencoder.encode(row, value)):
                    return True
        return False

    def _would_be_added(self, encoded: Encoded) -> bool:
        documents = [encoded.tokens[span] for span in document_spans(encoded)]
        return is_too_long(encoded) or not all(map(self._stored.is_in_validation, documents))


def _comparable(sample: StoredSample, encoded: EncodedRows) -> list[Document]:
    return [document for document in sample.documents if not is_too_long(encoded.get(document.row))]


def _is_among(document: Document, encoded: EncodedRows) -> bool:
    record = encoded.get(document.row)
    if record is None:
        return False
    return any(np.array_equal(record.tokens[span], document.tokens) for span in document_spans(record))


def _is_continued(document: Document, encoded: EncodedRows) -> bool:
    """A file that is one document grows without gaining a row."""
    record = encoded.get(document.row)
    start = document.tokens[:-_END_TOKENS]
    if record is None or len(start) < _END_TOKENS or len(record.tokens) <= len(document.tokens):
        return False
    return np.array_equal(record.tokens[: len(start)], start)


def _is_large_and_untouched(item: Input, entry: InputEntry) -> bool:
    """mv and gzip keep a file's time. To read such files whole would cost each append as much as the old data."""
    is_recompressed = is_compressed(item.name) != is_compressed(entry["name"])
    has_same_time = bool(item.version) and item.version == entry["version"]
    return has_same_time and (item.size == entry["size"] or is_recompressed) and (item.size or 0) > _SMALL_BYTES


def _plain_size(item: Input) -> int | None:
    head, chunks = decoding.peek(Raw(item).chunks(), decoding.MAGIC_BYTES)
    if codec := decoding.compression(head):
        return sum(map(len, decoding.decompress(chunks, codec)))
    return item.size
