"""Try --where on the start of the input at planning time, before anything is written."""

from contextlib import suppress
from typing import Any

from lmshard.errors import LmshardError
from lmshard.observer import Observer
from lmshard.sources.batches import BrokenFile, Reading, RecordBatch
from lmshard.sources.inputs import Input, Unit
from lmshard.sources.records import Records
from lmshard.sources.where.lacking import LacksFields

_MOST_BYTES = 32 << 20
_MOST_ROWS = 50_000
_RECORDS_TO_GUESS_BY = 100


def check_where(inputs: list[Input], reading: Reading, observer: Observer) -> None:
    """A run learns of a misspelled field only at the end of a file, which may be hours away."""
    item = next((item for item in inputs if item.size != 0), None)
    if item is None:
        return
    records = Records(item, Unit([item]), reading, peek=True)
    assert records.sieve
    try:
        for batch in records:
            lacking = records.sieve.lacking
            if lacking and not lacking.fields:
                return
            if _is_far_enough(records, batch):
                if lacking:
                    cause = lacking.cause(f"none of the first {batch.last_row:,} records")
                    observer.warn(f"{item.name}: {cause}. {lacking.remedy()}.")
                return
        if lacking := records.sieve.lacking:
            raise LacksFields(lacking)
    except LacksFields as error:
        raise LmshardError(f"{item.name}: {error}.") from None
    except BrokenFile:  # the run reports it, with its line
        return


def first_kept_records(inputs: list[Input], reading: Reading) -> list[Any]:
    """Empty if none near the start of these inputs passes."""
    for item in inputs:
        records = Records(item, Unit([item]), reading, replay=True)
        with suppress(BrokenFile):  # the run reports it
            for batch in records:
                if batch.values:
                    return batch.values[:_RECORDS_TO_GUESS_BY]
                if _is_far_enough(records, batch):
                    return []
    return []


def _is_far_enough(records: Records, batch: RecordBatch) -> bool:
    return records.bytes_read > _MOST_BYTES or batch.last_row > _MOST_ROWS
