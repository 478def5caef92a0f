"""Find the index entries that lie in a row, without fetching the index.

An index is read in pages. Entries are spread about evenly over a shard's tokens, so the page is guessed by
interpolation, and each page that is seen makes later guesses better. A row in a shard that is new takes about two.
"""

import itertools
import weakref
from bisect import bisect_right, insort
from collections import OrderedDict
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lmshard.format.layout import Array
from lmshard.read.shards import Shard
from lmshard.read.stream import Span, Stream
from lmshard.storage.arrays import LazyArray, Pending

_PAGE_ENTRIES = 256
_KEPT_PAGES = 2048  # 20 MB
_KEPT_LANDMARKS = 1 << 17  # 20 MB
_GUESSES = 4  # after so many, every other step halves the range, which bounds the steps whatever the lengths


class _Landmark(NamedTuple):
    """A token between the last entry before a page and that page's first."""

    token: int
    page: int


Steps = Generator[Pending, None, Array]  # yields each page that it needs, before it reads it


class Search:
    """For one span of tokens. It goes on only when it is advanced, so that many can wait together."""

    __slots__ = ("__weakref__", "_steps", "entries", "waits_for")

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self.entries: Array | None = None
        self.waits_for: Pending | None = None
        self.advance()

    def advance(self) -> None:
        """As far as the pages that have arrived allow."""
        try:
            while self.entries is None and (self.waits_for is None or self.waits_for.is_ready):
                if self.waits_for:
                    self.waits_for.items()  # a failure must not pass through the generator, which it would end
                self.waits_for = next(self._steps)
        except StopIteration as stop:
            self.entries, self.waits_for = stop.value, None


def finish(searches: Sequence[Search], others: Sequence[Search] = ()) -> None:
    """Wait until `searches` have ended, and keep the `others` going meanwhile."""
    for search in reversed(searches):  # when the last one's page is ready, most of the others' are too
        while page := search.waits_for:
            page.items()
            for each in itertools.chain(searches, others):
                if each.waits_for and each.waits_for.is_ready:
                    each.advance()


class IndexSearcher:
    def __init__(self, shards: list[Shard], index: Stream) -> None:
        self._shards = shards
        self._index = index
        self._pages: OrderedDict[tuple[int, int], Pending] = OrderedDict()  # the latest used is last
        self._landmarks: dict[int, list[_Landmark]] = {}
        self._most_landmarks = max(2, _KEPT_LANDMARKS // max(1, len(shards)))  # in each shard
        self._held: weakref.WeakValueDictionary[Span, Search] = weakref.WeakValueDictionary()

    def find(self, spans: list[Span]) -> list[Any]:
        searches = list(map(self.begin, spans))
        finish(searches)
        return [search.entries for search in searches]

    def begin(self, span: Span) -> Search:
        """A search that someone still holds serves again once it has ended. Until then it may be another thread's."""
        search = self._held.get(span)
        if search is None or search.entries is None:
            search = self._held[span] = Search(self._steps(*span))
        return search

    def _steps(self, number: int, low: int, high: int) -> Steps:
        pages = -(-self._shards[number].documents // _PAGE_ENTRIES)
        below, above = self._around(number, low, pages)
        for step in itertools.count():
            if above.page - below.page <= 1:
                break
            page = _guess(below, above, low, by_halves=step >= _GUESSES and step % 2 == 0)
            entries = yield from self._read(number, page)
            if entries["end"][-1] <= low:
                below = _Landmark(int(entries["end"][-1]), min(page + 1, above.page - 1))
            elif entries["start"][0] > low and page > below.page:
                above = _Landmark(int(entries["start"][0]), page)
            else:
                below = _Landmark(low, page)
                break
        found = []
        for page in range(below.page, pages):
            entries = yield from self._read(number, page)
            found.append(entries[entries["end"].searchsorted(low, "right") : entries["start"].searchsorted(high)])
            if entries["end"][-1] >= high:
                break
        return np.frombuffer(b"".join(some.data for some in found), self._index.dtype)

    def _around(self, number: int, token: int, pages: int) -> tuple[_Landmark, _Landmark]:
        known = [_Landmark(0, 0), *self._landmarks.get(number, ()), _Landmark(self._shards[number].tokens, pages)]
        after = min(max(1, bisect_right(known, (token, pages))), len(known) - 1)
        return known[after - 1], known[after]

    def _read(self, number: int, page: int) -> Steps:
        pending = self._pages.pop((number, page), None)
        is_new = pending is None
        if pending is None:
            last = min((page + 1) * _PAGE_ENTRIES, self._shards[number].documents)
            file = self._index.unread(number)
            assert isinstance(file, LazyArray)
            pending = file.request(page * _PAGE_ENTRIES, last)
        self._pages[number, page] = pending
        if len(self._pages) > _KEPT_PAGES:
            self._pages.popitem(last=False)
        yield pending
        entries = pending.items()
        if is_new and len(entries) == _PAGE_ENTRIES:
            self._remember(number, _Landmark(int(entries["end"][-1]), page + 1))
        return entries

    def _remember(self, number: int, landmark: _Landmark) -> None:
        landmarks = self._landmarks.setdefault(number, [])
        has_page = landmark.page * _PAGE_ENTRIES < self._shards[number].documents
        if has_page and len(landmarks) < self._most_landmarks and landmark not in landmarks:
            insort(landmarks, landmark)


def _guess(below: _Landmark, above: _Landmark, token: int, by_halves: bool) -> int:
    share = 0.5 if by_halves else (token - below.token) / max(1, above.token - below.token)
    page = below.page + int(share * (above.page - below.page))
    return min(max(page, below.page), above.page - 1)
