"""What both kinds of search give, and what a search task needs of them."""

from typing import NamedTuple, Protocol

from msgspec import Struct

from lmshard.jobs.find.documents import DocumentBatch
from lmshard.storage import Location

CONTEXT_CHARACTERS = 50
_MATCH_CHARACTERS = 200

Matched = dict[str, int | list[int]]  # the keys of a hit's line that say what matched


class Excerpt(Struct, frozen=True):
    before: str
    match: str
    after: str

    @classmethod
    def of(cls, text: str, start: int, end: int) -> "Excerpt":
        if end - start > _MATCH_CHARACTERS:  # what follows the part that is shown is no context
            end = start + _MATCH_CHARACTERS
            after = ""
        else:
            after = text[end : end + CONTEXT_CHARACTERS]
        return cls(text[max(0, start - CONTEXT_CHARACTERS) : start], text[start:end], after)


class Hit(NamedTuple):
    origin: int
    matched: Matched
    excerpt: Excerpt | None


class Matcher(Protocol):
    """Serves one task."""

    def find(self, batch: DocumentBatch, excerpts: int) -> list[Hit]:
        """A hit for each origin that matches, in order. The first so many have an excerpt."""

    def save_tally(self, file: Location) -> None:
        """Write how often each thing that is looked for was found."""
