"""--text: the documents whose decoded text holds a string.

Each batch is decoded and searched as text, so it does not matter where the tokens' edges fall. With many strings, a
regular expression of their beginnings first picks the documents that may hold one.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from lmshard.display import Observer
from lmshard.jobs.find.decoder import BatchDecoder, arrow_bytes
from lmshard.jobs.find.documents import DocumentBatch, Excerpt, Hit, Matcher, Searched
from lmshard.read.dataset import Dataset
from lmshard.read.spelling import decoder_steps
from lmshard.storage import Location

_FEW = 12  # up to so many strings, a pass for each is faster than one pass of a regular expression
_HEAD_BYTES = 64
_PATTERN_BYTES = 8192  # RE2 slows down once its automaton outgrows its memory
_SURROUNDINGS = ("", "a", " a ")  # a tokenizer may trim a text's ends, and spell a word's start in its own way


class TextQuery(Struct, frozen=True, tag=True):
    texts: tuple[str, ...]

    def matcher(self, searched: Searched) -> Matcher:
        return _TextMatcher(self.texts, searched.decoder)

    def summary(self, tallies: Iterable[Location]) -> dict[str, Any]:
        totals = [0] * len(self.texts)
        for file in tallies:
            counts = msgspec.json.decode(file.read(), type=list[int])
            totals = [total + count for total, count in zip(totals, counts)]
        return {"texts": [{"text": text, "hits": total} for text, total in zip(self.texts, totals)]}


def warn_of_changed_texts(texts: Iterable[str], dataset: Dataset, observer: Observer) -> None:
    """A string that does not survive encoding and decoding, as under lower-casing, is in no decoded document."""
    tokenizer = dataset.tokenizer

    def read_back(text: str) -> str:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    for text in texts:
        if any(text in read_back(around + text + around) for around in _SURROUNDINGS):
            continue
        stored = read_back(text).strip()
        remedy = f"To find it, pass --text {stored!r}" if stored else "Nothing is left of it"
        observer.warn(
            f"The tokenizer of {dataset.location} changes {text!r}, so a document that matches it no longer does when "
            f"it is decoded. {remedy}."
        )


def warn_of_slow_decoder(searched: Searched, observer: Observer) -> None:
    if not searched.decoder.is_fast:
        names = ", ".join(step["type"] for step in decoder_steps(searched.dataset.tokenizer))
        observer.warn(
            f"This tokenizer's decoder ({names}) has no fast path, so it decodes every document itself. The hits are "
            "the same, and the search takes tens of times longer."
        )


class _TextMatcher:
    def __init__(self, texts: tuple[str, ...], decoder: BatchDecoder) -> None:
        self._texts = texts
        self._strings = _StringSet(texts)
        self._decoder = decoder
        self._counts = [0] * len(texts)

    def find(self, batch: DocumentBatch, excerpts: int) -> list[Hit]:
        documents = self._decoder.decode(batch.tokens, batch.edges)
        origin_indices = batch.origin_indices.tolist()
        matches: dict[int, dict[int, str]] = {}  # by origin's index, then by string's number: a document that holds it
        for document, number in self._strings.matches(documents):
            matches.setdefault(origin_indices[document], {}).setdefault(number, documents[document])

        origins = batch.origins.tolist()
        hits: list[Hit] = []
        for index, holders in sorted(matches.items()):
            for number in holders:
                self._counts[number] += 1
            excerpt = self._excerpt(holders) if len(hits) < excerpts else None
            hits.append(Hit(origins[index], {"texts": [number + 1 for number in holders]}, excerpt))
        return hits

    def _excerpt(self, holders: dict[int, str]) -> Excerpt:
        number = min(holders)
        start = holders[number].index(self._texts[number])
        return Excerpt.of(holders[number], start, start + len(self._texts[number]))

    def save_tally(self, file: Location) -> None:
        file.write(msgspec.json.encode(self._counts))


class _StringSet:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._groups = list(_groups(strings)) if len(strings) > _FEW else []
        self._patterns = ["|".join(_escaped(strings[number]) for number in group) for group in self._groups]

    def matches(self, documents: list[str]) -> Iterator[tuple[int, int]]:
        """Each document's number and each of its strings' numbers. A document's strings come in order."""
        for group, candidates in self._candidates(documents):
            for number in group:
                string = self._strings[number]
                for candidate in candidates:
                    if string in documents[candidate]:
                        yield candidate, number

    def _candidates(self, documents: list[str]) -> Iterator[tuple[range, Sequence[int]]]:
        """Groups of strings, each with the documents that may hold one of them."""
        if not self._groups:
            yield range(len(self._strings)), range(len(documents))
            return
        import pyarrow.compute as pc

        array = arrow_bytes([document.encode() for document in documents])
        for group, pattern in zip(self._groups, self._patterns):
            yield group, pc.indices_nonzero(pc.match_substring_regex(array, pattern)).to_pylist()


def _groups(strings: Sequence[str]) -> Iterator[range]:
    first = size = 0
    for number, string in enumerate(strings):
        size += len(_head(string))
        if size >= _PATTERN_BYTES or number == len(strings) - 1:
            yield range(first, number + 1)
            first, size = number + 1, 0


def _head(string: str) -> bytes:
    """Enough of a string to tell candidates by."""
    return string.encode()[:_HEAD_BYTES]


def _escaped(string: str) -> str:
    return "".join(f"\\x{byte:02x}" for byte in _head(string))
