"""Go through the units' summaries in source order: apply the limits, count every record, and stop at bad input."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lmshard.format.events import NOTES, Event, is_bad
from lmshard.format.manifest import Accounting
from lmshard.jobs.tokenize.encode_unit import FileSummary, Limits, PartSummary, UnitSummary
from lmshard.jobs.tokenize.parts import Part, Slice, Store
from lmshard.runner.workspace import BadInput
from lmshard.sources.batches import Reading
from lmshard.sources.inputs import Input, Unit


class EngineMismatch(Exception):
    """Nothing that the fast engine made in this run can be trusted."""


class _Place(NamedTuple):
    """Turns a unit's own numbering into the corpus's."""

    file_base: int
    row_base: int
    files: list[FileSummary]


class Ledger:
    def __init__(self, store: Store, inputs: Sequence[Input], reading: Reading, skip_bad: bool) -> None:
        self._store, self._inputs, self._reading, self._skip_bad = store, inputs, reading, skip_bad
        self.limits = Limits()  # what is left of them
        self.full = False
        self.slices: list[Slice] = []
        self._counts: Counter[str] = Counter()
        self._documents = self._tokens = 0
        self._with_bad_records: list[tuple[str, _Place, tuple[int, int] | None]] = []
        self._file, self._so_far = -1, FileSummary()

    def begin(self, limits: Limits) -> None:
        """A new run of inputs, with limits of its own."""
        self.limits, self.full, self.slices = limits, False, []

    def add(self, first_file: int, unit: Unit, summary: UnitSummary) -> None:
        place = _Place(first_file, self._so_far.rows if unit.start else 0, summary.files)
        if summary.fault and summary.fault.mismatch:
            raise EngineMismatch(f"{summary.fault.detail} of {self._inputs[first_file + len(summary.files) - 1].name}")
        last_file = len(summary.files)
        for part in summary.parts:
            if (end := self._take(part, place)) is not None:
                last_file = end[0] + 1
                break
        for number, file in enumerate(summary.files[:last_file], first_file):
            self._follow_file(number, file)
        if summary.fault and not self.full:
            by_lines = summary.files[-1].format == "jsonl"
            line = summary.fault.line or (self._so_far.rows + 1) * by_lines
            where = f", line {line}" if line else f", after row {self._so_far.rows}" * bool(self._so_far.rows)
            raise BadInput(f"{self._inputs[self._file].name}{where}: {summary.fault.detail}.")

    def end_file(self) -> None:
        """Call when the file in hand has been read to its end."""
        file = self._so_far
        if file.without_field and not file.with_field:
            wanted = " or ".join(map(repr, self._reading.text_fields))
            remedy = "Name the right one with --text-field"
            if self._reading.columns:
                wanted = f"that a {self._store.kind} record needs"
                remedy = "Check --kind and the flags that name fields"
            raise BadInput(
                f"{self._inputs[self._file].name}: no record, from line 1 on, has the field {wanted}. Its fields "
                f"are: {', '.join(file.fields or ['none'])}. {remedy}."
            )
        self._so_far = FileSummary()

    def _follow_file(self, number: int, file: FileSummary) -> None:
        if number != self._file:
            self.end_file()
            self._file = number
        self._so_far.rows += file.rows
        self._so_far.with_field += file.with_field
        self._so_far.without_field += file.without_field
        self._so_far.fields = self._so_far.fields or file.fields

    def _take(self, part: PartSummary, place: _Place) -> tuple[int, int] | None:
        """Count a part, or as much of it as the limits allow. If they end in it, say at which file and row."""
        limits, counts, end = self.limits, Counter(part.events), None
        first, last, tokens = min(limits.skip, part.documents), part.documents, part.tokens
        reaches = (limits.documents is not None and last - first >= limits.documents) or (
            limits.tokens is not None and tokens >= limits.tokens
        )
        if first == part.documents > 0:
            tokens, counts = 0, Counter({reason: count for reason, count in counts.items() if reason not in NOTES})
        elif first or reaches:
            last, tokens, end, counts = self._cut(Part(self._store, part.name), first)
        if any(map(is_bad, counts)):
            self._with_bad_records.append((part.name, place, end))
            if not self._skip_bad:
                name, where, event = next(self._bad_records())
                raise BadInput(f"{name}, {where}: {event.detail}, or pass --on-error skip.")
        self._counts += counts + Counter(skip_docs=first)
        self._documents, self._tokens = self._documents + last - first, self._tokens + tokens
        self.limits = Limits(
            limits.skip - first,
            None if limits.documents is None else limits.documents - (last - first),
            None if limits.tokens is None else limits.tokens - tokens,
        )
        if last > first:
            self.slices.append(
                Slice(part.name, tokens, last - first, first, last, file_base=place.file_base, row_base=place.row_base)
            )
        self.full = end is not None
        return end

    def _cut(self, part: Part, first: int) -> tuple[int, int, tuple[int, int] | None, Counter[str]]:
        """Where the kept documents end, their tokens, the first place that is not counted, and the events before it."""
        limits, index = self.limits, part.index
        start = int(index["start"][first])
        last = len(index) if limits.documents is None else min(len(index), first + limits.documents)
        if limits.tokens is not None:
            last = min(last, int(index["end"].searchsorted(start + limits.tokens, "right")))
        tokens = int(index["end"][last - 1]) - start if last > first else 0

        def place(document: int) -> tuple[int, int]:
            return int(index["file"][document]), int(index["row"][document])

        end = None
        if last - first == limits.documents or tokens == limits.tokens:
            end = (place(last - 1)[0], place(last - 1)[1] + 1)
        elif last < len(index):
            end = place(last)
        counted = (
            event.reason
            for file, event in part.events
            if (end is None or (file, event.row) < end)
            and (event.reason not in NOTES or (file, event.row) >= place(first))
        )
        return last, tokens, end, Counter(counted)

    def _bad_records(self) -> Iterator[tuple[str, str, Event]]:
        for part, place, end in self._with_bad_records:
            for file, event in Part(self._store, part).events:
                if is_bad(event.reason) and (end is None or (file, event.row) < end):
                    row = event.row + place.row_base
                    line = row if place.files[file].format == "jsonl" else event.line
                    where = f"line {line}" if line else f"row {row}"
                    yield self._inputs[place.file_base + file].name, where, event._replace(row=row, line=line)

    def bad_record_lines(self) -> Iterator[bytes]:
        for name, _, event in self._bad_records():
            listed = {
                "file": name,
                "line": event.line,
                "row": event.row,
                "reason": event.reason,
                "detail": event.detail,
            }
            yield json.dumps(listed).encode() + b"\n"

    def accounting(self) -> Accounting:
        counts = dict(sorted(self._counts.items()))
        skipped = {reason: count for reason, count in counts.items() if reason not in NOTES}
        return {
            "records": self._documents + sum(skipped.values()),
            "documents": self._documents,
            "tokens": self._tokens,
            "skipped": skipped,
            "notes": {reason: count for reason, count in counts.items() if reason in NOTES},
        }
