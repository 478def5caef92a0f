"""Rule out most places of a common anchor by the tokens round it, so that few documents need decoding.

Going outwards from the anchor, a document that holds the record has the record's tokens, up to a first that differs
because it joined a neighbour. That one still begins, on the anchor's side, with the same byte.
"""

from typing import NamedTuple

import numpy as np

from lmshard.format.layout import Array
from lmshard.jobs.find.decoding import NO_BYTE, EdgeBytes
from lmshard.jobs.find.targets import TOKENS_BESIDE_ANCHOR, Ids, WholeRecord

_MOST_RECORDS = 8  # an anchor that more records share is not worth asking about for each
_NO_TOKEN = -1


class _Side(NamedTuple):
    tokens: Array  # a row for each distance from the anchor, and a column for each record
    near_bytes: Array  # for each id, its byte that is nearest to the anchor
    first_offset: int  # from the anchor's start
    direction: int

    def fits(self, tokens: Array, places: Array, records: Array) -> Array:
        fits = np.ones(len(places), bool)
        asking = np.arange(len(places))
        for distance, row in enumerate(self.tokens):
            asking = asking[row.take(records.take(asking)) != _NO_TOKEN]
            wanted = row.take(records.take(asking))
            found = tokens.take(places.take(asking) + self.first_offset + distance * self.direction, mode="clip")
            ours, theirs = self.near_bytes.take(wanted), self.near_bytes.take(found, mode="clip")
            fits[asking] = (ours == theirs) | (ours == NO_BYTE) | (theirs == NO_BYTE)
            asking = asking[wanted == found]
        return fits


class Surroundings:
    """Of the anchors of one length. `owners` lists each anchor's records."""

    def __init__(self, owners: list[list[WholeRecord]], length: int, edges: EdgeBytes) -> None:
        records = [record for its_records in owners for record in its_records]
        self._counts = np.array([len(its_records) for its_records in owners])
        self._firsts = np.cumsum(self._counts) - self._counts
        # In a run of one token only the first place is looked at, and the record may stand at a later one.
        is_one_token = np.array([len(set(its_records[0].anchor)) == 1 for its_records in owners])
        self._always_fits = is_one_token | (self._counts > _MOST_RECORDS)
        self._before = _Side(_columns([record.before[::-1] for record in records]), edges.last, -1, -1)
        self._after = _Side(_columns([record.after for record in records]), edges.first, length, 1)

    def fit(self, tokens: Array, places: Array, anchors: Array) -> Array:
        """For each place of an anchor, whether one of its records may stand there."""
        counts = self._counts.take(anchors)
        fit: Array = self._always_fits.take(anchors)
        for rank in range(min(_MOST_RECORDS, counts.max(initial=0))):
            asking = np.flatnonzero(~fit & (counts > rank))
            for side in (self._before, self._after):
                records = self._firsts.take(anchors.take(asking)) + rank
                asking = asking[side.fits(tokens, places.take(asking), records)]
            fit[asking] = True
        return fit


def _columns(sides: list[Ids]) -> Array:
    padded = [side + [_NO_TOKEN] * (TOKENS_BESIDE_ANCHOR - len(side)) for side in sides]
    return np.ascontiguousarray(np.array(padded, np.int32).T)
