"""--text: the documents whose decoded text holds a string."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from lmshard.jobs.find.decoding import BatchDecoder
from lmshard.jobs.find.documents import DocumentBatch
from lmshard.jobs.find.hits import Excerpt, Hit, Matcher
from lmshard.jobs.find.searched import Searched
from lmshard.jobs.find.strings import StringSet
from lmshard.observer import Observer
from lmshard.read.spelling import decoder_steps
from lmshard.storage import Location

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


class _TextMatcher:
    def __init__(self, texts: tuple[str, ...], decoder: BatchDecoder) -> None:
        self._texts = texts
        self._strings = StringSet(texts)
        self._decoder = decoder
        self._counts = [0] * len(texts)

    def find(self, batch: DocumentBatch, excerpts: int) -> list[Hit]:
        documents = self._decoder.decode(batch.tokens, batch.edges)
        places = batch.origin_places.tolist()
        held: dict[int, dict[int, str]] = {}  # by origin's place, then by string's number: a document that holds it
        for document, number in self._strings.held_by(documents):
            held.setdefault(places[document], {}).setdefault(number, documents[document])

        origins = batch.origins.tolist()
        hits: list[Hit] = []
        for place, holders in sorted(held.items()):
            for number in holders:
                self._counts[number] += 1
            excerpt = self._excerpt(holders) if len(hits) < excerpts else None
            hits.append(Hit(origins[place], {"texts": [number + 1 for number in holders]}, excerpt))
        return hits

    def _excerpt(self, holders: dict[int, str]) -> Excerpt:
        number = min(holders)
        start = holders[number].index(self._texts[number])
        return Excerpt.of(holders[number], start, start + len(self._texts[number]))

    def save_tally(self, file: Location) -> None:
        file.write(msgspec.json.encode(self._counts))


def warn_of_changed_texts(texts: Iterable[str], tokenizer: Any, observer: Observer) -> None:
    """A string that does not survive encoding and decoding, as under lower-casing, is in no decoded document."""

    def read_back(text: str) -> str:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        return str(tokenizer.decode(ids, skip_special_tokens=False))

    for text in texts:
        if any(text in read_back(around + text + around) for around in _SURROUNDINGS):
            continue
        stored = read_back(text).strip()
        remedy = f"To find it, pass --text {stored!r}" if stored else "Nothing is left of it"
        observer.warn(
            f"This dataset's tokenizer changes {text!r}, so a document that held it no longer does when it is "
            f"decoded. {remedy}."
        )


def warn_of_slow_decoder(searched: Searched, observer: Observer) -> None:
    if not searched.decoder.is_fast:
        names = ", ".join(step["type"] for step in decoder_steps(searched.dataset.tokenizer))
        observer.warn(
            f"This tokenizer's decoder ({names}) has no fast path, so it decodes every document itself. The hits are "
            "the same, and the search takes tens of times longer."
        )
