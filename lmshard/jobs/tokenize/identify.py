"""Know an input by its records, whatever its name, compression or encoding.

Each record that passes --where has a 128-bit hash. An input's digest lays those end to end by row, as one long number,
and takes that modulo a prime. So it depends on the records and their rows, and the digests of an input's pieces add up
to the same value wherever the cuts fall.

Encoding makes each input's digest on the way. An input is read for its digest alone only to compare it with others,
and then no further than the comparison needs.
"""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format.manifest import DigestEntry, InputEntry
from lmshard.inputs.batches import BrokenFile, Reading, Unreachable
from lmshard.inputs.http import shared_in
from lmshard.inputs.input import Input, entry_of
from lmshard.inputs.records import Records
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.workspace import Report

_PRIME = 2**128 - 15449  # a safe prime, so the weights of the rows do not repeat
_HASH = np.dtype("V16")
_FIRST_BATCH_BYTES = 1 << 20  # about what it costs to see an input's first record
_DRIVER_BYTES = 32 << 20  # are read by the driver, sooner than a worker would start
_MOST_FILES_A_TASK = 256
_TASKS_A_WORKER = 4

_to_json = msgspec.json.Encoder(order="sorted", enc_hook=str).encode


class Digest(Struct, frozen=True, array_like=True, gc=False):
    """Of some records. The default is that of none."""

    rows: int = 0  # the row of the last
    first: str = ""  # a hash of the first, which says cheaply that two inputs differ
    hash: str = "0" * 32

    @classmethod
    def of(cls, rows: Sequence[int], records: Sequence[Any]) -> "Digest":
        if not records:
            return cls()
        if not isinstance(records[0], bytes):  # a text may come as UTF-8 already
            records = list(map(str.encode if isinstance(records[0], str) else _serialized, records))
        hashes = list(map(xxhash.xxh3_128_digest, records))
        number = b"".join(reversed(hashes))
        if (span := rows[-1] - rows[0] + 1) > len(rows):  # a row without a record counts as 0
            by_row = np.zeros(span, _HASH)
            by_row[rows[-1] - np.array(rows[::-1])] = np.frombuffer(number, _HASH)
            number = by_row.tobytes()
        total = int.from_bytes(number, "big") % _PRIME * _weight(rows[0] - 1) % _PRIME
        return cls(rows[-1], hashes[0][:8].hex(), f"{total:032x}")

    def then(self, later: "Digest", row_base: int = 0) -> "Digest":
        """With later records, whose rows are counted from `row_base`."""
        if not later.rows:
            return self
        total = (int(self.hash, 16) + int(later.hash, 16) * _weight(row_base)) % _PRIME
        return Digest(row_base + later.rows, self.first or later.first, f"{total:032x}")

    def stored(self) -> DigestEntry:
        return {"rows": self.rows, "first": self.first, "hash": self.hash}


def _weight(rows_before: int) -> int:
    return pow(1 << 128, rows_before, _PRIME)


def _serialized(record: dict[str, Any]) -> bytes:
    """Nulls are left out, as a table has them where JSON has no key. So is a subject, which may be a file name."""
    if None in record.values() or "subject" in record:
        left_out = "subject" if "choices" in record else None
        record = {name: value for name, value in record.items() if value is not None and name != left_out}
    try:
        return _to_json(record)
    except (UnicodeEncodeError, TypeError):  # a lone surrogate in an unused field, or a parquet map with other keys
        return ascii(record).encode()
    except RecursionError:  # past the depth that is promised to work
        return b""


def stored_digests(entries: Sequence[InputEntry]) -> dict[int, Digest]:
    """By the input's number, for those that have one."""
    stored = {number: entry["digest"] for number, entry in enumerate(entries) if "digest" in entry}
    return {number: Digest(digest["rows"], digest["first"], digest["hash"]) for number, digest in stored.items()}


class Match(NamedTuple):
    """The known inputs that another begins like, by their numbers."""

    same_first: int  # one with the same first record
    same: int | None  # one with the same records
    prefix: int | None  # one whose records it has, at the same rows, and more after them


class _Scan(Struct, array_like=True, gc=False):
    digest: Digest  # of as much as was read
    prefixes: list[Digest]


class ScanInputs(Struct, frozen=True):
    """Digest each input up to each of its `rows`. It is read up to the first record after the last of those."""

    inputs: list[Input]
    rows: list[list[int]]  # in ascending order
    reading: Reading

    def run(self, report: Report) -> list[_Scan]:
        return [self._scan(item, rows) for item, rows in zip(self.inputs, self.rows)]

    def _scan(self, item: Input, rows: list[int]) -> _Scan:
        digest, prefixes = Digest(), []
        pending, last = deque(rows), max(rows, default=0)
        try:
            for batch in Records(item, self.reading):
                while pending and batch.rows and pending[0] <= batch.rows[-1]:
                    count = bisect_right(batch.rows, pending.popleft())
                    prefixes.append(digest.then(Digest.of(batch.rows[:count], batch.values[:count])))
                digest = digest.then(Digest.of(batch.rows, batch.values))
                if digest.rows > last:
                    break
        except Unreachable as error:
            raise LmshardError(f"{item.name}: {error}.") from None
        except BrokenFile:  # it matches nothing, so encoding reports the fault, with its line
            return _Scan(Digest(), [])
        return _Scan(digest, prefixes)


def match_inputs(
    inputs: Mapping[int, Input], known: Mapping[int, Digest], reading: Reading, stages: Stages
) -> dict[int, Match]:
    """For those inputs that begin with the first record of a known one. Of the others, only the start is read."""
    numbers: dict[Digest, int] = {}
    by_first: dict[str, list[Digest]] = defaultdict(list)
    for number, digest in known.items():
        if digest.rows and numbers.setdefault(digest, number) == number:
            by_first[digest.first].append(digest)
    if not numbers:
        return {}
    starts = _scan_all("identify-0", inputs, {number: [] for number in inputs}, reading, stages)
    firsts = {number: scan.digest.first for number, scan in starts.items() if scan.digest.first in by_first}
    ends = {first: sorted({digest.rows for digest in by_first[first]}) for first in set(firsts.values())}
    scans = _scan_all("identify-1", inputs, {number: ends[first] for number, first in firsts.items()}, reading, stages)
    return {
        number: Match(
            same_first=numbers[by_first[firsts[number]][0]],
            same=numbers.get(scan.digest),
            prefix=next((numbers[prefix] for prefix in reversed(scan.prefixes) if prefix in numbers), None),
        )
        for number, scan in scans.items()
    }


def _scan_all(
    stage: str, inputs: Mapping[int, Input], rows: dict[int, list[int]], reading: Reading, stages: Stages
) -> dict[int, _Scan]:
    """Those inputs that `rows` has."""
    if not rows:
        return {}
    numbers = list(rows)

    def weight(some: Iterable[int]) -> int:
        sizes = {number: inputs[number].size or _DRIVER_BYTES for number in some}
        may_read_far = bool(reading.where)  # to the first record that passes
        return sum(size if rows[n] or may_read_far else min(size, _FIRST_BATCH_BYTES) for n, size in sizes.items())

    here = weight(numbers) < _DRIVER_BYTES
    step = _MOST_FILES_A_TASK
    if not here:
        step = min(step, math.ceil(len(numbers) / (_TASKS_A_WORKER * stages.workers)))
    assignments = []
    for start in range(0, len(numbers), step):
        group = numbers[start : start + step]
        items = list(shared_in(stages.workspace.folder, [inputs[number] for number in group]))
        work = ScanInputs(items, [rows[number] for number in group], reading)
        # The key is of what decides the result, since a resumed run may have other inputs.
        key = xxhash.xxh3_64_hexdigest(msgspec.json.encode([list(map(entry_of, items)), work.rows, reading]))
        assignments.append(Assignment(work, weight(group), f"{start}-{key}", here=here))
    scans = [scan for some in stages.run(stage, assignments, list[_Scan]) for scan in some]
    return dict(zip(numbers, scans))
