"""Apply --where to the tables of one parquet or Arrow file."""

from typing import Any

import numpy as np

from lmshard.sources.where.arrow_columns import ArrowColumns, FieldPath, locate_field
from lmshard.sources.where.judge import Verdict, judge
from lmshard.sources.where.lacking import Lacking, LacksFields, listed
from lmshard.sources.where.sieve import Sieve


def locate_fields(schema: Any, fields: list[str], names: list[str]) -> dict[str, FieldPath]:
    """`names` are those of the schema, for the message if it lacks a field."""
    found = {field: field_path for field in fields if (field_path := locate_field(schema, field))}
    if lacking := [field for field in fields if field not in found]:
        raise LacksFields(Lacking(lacking, names))
    return found


class ArrowSieve:
    def __init__(self, sieve: Sieve, schema: Any, names: list[str]) -> None:
        self._sieve = sieve
        self._columns = schema.names
        self._names = names
        self._located = locate_fields(schema, sieve.fields, names)
        self.paths = [field_path.path for field_path in self._located.values()]

    def verdict(self, table: Any) -> Verdict:
        columns = ArrowColumns(table, self._located)
        unseen = [field for field in self._sieve.unseen if not columns.has(field)]
        self._sieve.note_lacking(unseen, self._names if unseen else [])
        passed, misfit = judge(self._sieve.condition, columns, len(table))
        if not np.all(passed):
            self._sieve.note_rejected(self._columns)
        return Verdict(passed, misfit and f"{misfit}. {listed(self._names)}")
