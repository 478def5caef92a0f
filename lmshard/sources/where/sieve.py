"""Take the records that fail --where out of a file's batches, before anything else is asked of them."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from lmshard.format.events import Event
from lmshard.lookup import MISSING
from lmshard.options.condition.parser import parse
from lmshard.options.condition.tree import fields_of
from lmshard.sources.batches import Reading, RecordBatch
from lmshard.sources.selection import field_names, keep_objects
from lmshard.sources.where.judge import judge
from lmshard.sources.where.lacking import MOST_NAMES, Lacking, joined, listed
from lmshard.sources.where.reach import Opener, RecordColumns, cell_opener, open_value, reach
from lmshard.sources.where.rejections import MISFIT, rejections


class Sieve:
    """For one file within one unit."""

    def __init__(self, reading: Reading) -> None:
        assert reading.where
        self.condition = parse(reading.where)
        self.fields = fields_of(self.condition)
        self.lacking: Lacking | None = None  # in the records so far
        # Whether a rejected record has a field to tokenize. If so, the file is not at fault if no kept record has one.
        self.rejected_with_field = False
        wanted = [field.casefold() for field in reading.columns or reading.text_fields]
        self._wanted = {*wanted, *(name for field in wanted for name in field.split("."))}
        self._open_cell = cell_opener(() if reading.columns else reading.text_fields)

    def sift(self, batch: RecordBatch, opener: Opener = open_value) -> RecordBatch:
        """For a batch of parsed records."""
        keep_objects(batch)
        return self._sift(batch, batch.values, batch.flawed, opener)

    def sift_cells(self, batch: RecordBatch) -> RecordBatch:
        return self.sift(batch, self._open_cell)

    def sift_texts(self, batch: RecordBatch) -> RecordBatch:
        """For a batch of texts, each of which is a record with the one field `text`."""
        flawed = {row: {"text": text} for row, text in batch.flawed.items()}
        return self._sift(batch, [{"text": text} for text in batch.values], flawed, open_value)

    def note_lacking(self, fields: list[str], present: list[str]) -> None:
        self.lacking = joined(self.lacking, Lacking(fields, present))

    def note_rejected(self, names: Iterable[str]) -> None:
        """`names` are the fields of some rejected records."""
        if not self.rejected_with_field:
            self.rejected_with_field = any(name.strip().casefold() in self._wanted for name in names)

    @property
    def unseen(self) -> list[str]:
        return self.lacking.fields if self.lacking else self.fields

    def _sift(self, batch: RecordBatch, records: list[Any], flawed: dict[int, Any], opener: Opener) -> RecordBatch:
        """A flawed record is judged with the others. If it passes, it keeps the event that makes it a bad record."""
        by_row = dict(zip(batch.rows, records)) | {row: each for row, each in flawed.items() if isinstance(each, dict)}
        if not by_row:
            return batch
        rows = np.array(sorted(by_row))
        judged = [by_row[row] for row in rows.tolist()]
        self._look_for_fields(judged, opener)
        passed, misfit = judge(self.condition, RecordColumns(judged, opener), len(judged))
        failed = np.flatnonzero(~passed)
        self.note_rejected(name for place in failed.tolist() for name in judged[place])

        kept = set(rows[np.flatnonzero(passed)].tolist())
        chosen = [row in kept for row in batch.rows]
        batch.rows = list(itertools.compress(batch.rows, chosen))
        batch.values = list(itertools.compress(batch.values, chosen))
        batch.events = [event for event in batch.events if event.row in kept or event.row not in by_row]
        batch.events += rejections(rows[failed])
        if misfit:
            names = _names([judged[len(passed)]], opener)
            batch.events.append(Event(int(rows[len(passed)]), MISFIT, f"{misfit}. {listed(names)}"))
        return batch

    def _look_for_fields(self, records: list[dict[str, Any]], opener: Opener) -> None:
        unseen = [field for field in self.unseen if all(reach(each, field, opener) is MISSING for each in records)]
        self.note_lacking(unseen, _names(records, opener) if unseen else [])


def _names(records: list[dict[str, Any]], opener: Opener) -> list[str]:
    """For messages: the fields of the first record of each shape."""
    shapes: dict[tuple[str, ...], dict[str, Any]] = {}
    for record in records:
        shapes.setdefault(tuple(record), record)
    names: list[str] = []
    for record in itertools.islice(shapes.values(), MOST_NAMES):
        names += field_names({name: opener(name, value) for name, value in record.items()})
    return list(dict.fromkeys(names))[:MOST_NAMES]
