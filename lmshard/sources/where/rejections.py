"""The events of --where. Most records may be rejected, so one event stands for a whole run of them."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from lmshard.format.events import Event
from lmshard.format.layout import Array

FILTERED = "filtered"
MISFIT = "where_misfit"  # stops the run whatever --on-error says, so no manifest counts it


def rejections(rows: Array) -> list[Event]:
    """An event for each run of consecutive rows, at its first row and with its length for the detail.

    No document lies within a run, so a limit such as --max-docs never ends within one.
    """
    if not len(rows):
        return []
    starts = np.concatenate([[0], np.flatnonzero(rows[1:] != rows[:-1] + 1) + 1])
    lengths = np.diff(starts, append=len(rows))
    return [Event(row, FILTERED, str(length)) for row, length in zip(rows[starts].tolist(), lengths.tolist())]


def count_reasons(events: Iterable[Event]) -> Counter[str]:
    """The number of records with each reason."""
    counts: Counter[str] = Counter()
    for event in events:
        counts[event.reason] += int(event.detail) if event.reason == FILTERED else 1
    return counts
