"""Apply --where to the records that `datasets` streams from the hub."""

from typing import Any

from lmshard.sources.arrow_values import outline_of
from lmshard.sources.batches import RecordBatch
from lmshard.sources.selection import field_names
from lmshard.sources.where.arrow_columns import as_written
from lmshard.sources.where.arrow_sieve import locate_fields
from lmshard.sources.where.sieve import Sieve
from lmshard.sources.where.values import plain


class StreamSieve:
    def __init__(self, sieve: Sieve, schema: Any, wanted: list[str]) -> None:
        """`schema` is None if the dataset declares none. `wanted` are the columns to tokenize from; if empty, all."""
        self._sieve = sieve
        self._types: dict[str, Any] = {}
        if schema is not None:
            located = locate_fields(schema, sieve.fields, field_names(outline_of(schema)))
            self._types = {field_path.path[0]: schema.field(field_path.path[0]).type for field_path in located.values()}
        self._added = [name for name in self._types if name not in wanted] if wanted else []
        self.columns = wanted + self._added

    def sift(self, batch: RecordBatch) -> RecordBatch:
        batch = self._sieve.sift(batch, self._open)
        for record in batch.values:
            for name in self._added:  # the encoder must see the same record as without --where
                del record[name]
        return batch

    def _open(self, name: str, value: Any) -> Any:
        return plain(as_written(value, self._types[name]) if name in self._types else value)
