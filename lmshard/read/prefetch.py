"""Keep a store's requests for the next steps in flight. The order is known, so just their ranges are fetched.

No thread is needed: the I/O worker fetches while the trainer works. This only saves time, since whatever was not
expected is fetched when it is read.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lmshard.read.batch import Picks
from lmshard.read.index_search import Search, finish
from lmshard.read.sequence import Step, Steps
from lmshard.read.split import Reads, Split
from lmshard.storage.connection import collect_answers

ReadsOf = Callable[[Picks], Iterator[tuple[Split, Reads]]]

# A wave is the steps that are asked for together, so that neighbouring rows of different steps share a request.
_WAVE_ROWS, _WAVE_TOKENS = 256, 1 << 21
_WAVES = 5


class UnderWay(NamedTuple):
    """What was fetched for some rows is kept for as long as this is."""

    searches: list[Search]
    rows: list[object]


class _Wave(NamedTuple):
    steps: list[Step]
    under_way: UnderWay


def expect(reads_of: ReadsOf, steps: Sequence[Picks]) -> UnderWay:
    """Begin to fetch what these steps will read from remote sources."""
    sources, samples, offsets = (np.concatenate(column) for column in zip(*(picks[:3] for picks in steps)))
    under_way = UnderWay([], [])
    for split, reads in reads_of(Picks(sources, samples, offsets, steps[0].length, filled=True)):
        searches, rows = split.request(reads)
        under_way.searches.extend(searches)
        under_way.rows.extend(rows)
    return under_way


def fetched_ahead(steps: Steps, reads_of: ReadsOf, batch_size: int, length: int) -> Steps:
    """The same steps. The first is fetched alone, for a caller who changes shape at every step."""
    most_steps = max(1, min(_WAVE_ROWS, _WAVE_TOKENS // length) // batch_size)
    waves: deque[_Wave] = deque()
    wave_steps = depth = 1
    while True:
        while len(waves) < depth and (some := list(itertools.islice(steps, wave_steps))):
            waves.append(_Wave(some, expect(reads_of, [picks for picks, _ in some])))
            wave_steps = min(2 * wave_steps, most_steps)
        if not waves:
            return
        wave = waves.popleft()
        later = [search for each in waves for search in each.under_way.searches if search.waits_for]
        finish(wave.under_way.searches, later)
        for step in wave.steps:
            _advance(later)
            yield step
        depth = _WAVES


def _advance(searches: list[Search]) -> None:
    if searches:
        collect_answers()
    for search in searches:
        search.advance()
