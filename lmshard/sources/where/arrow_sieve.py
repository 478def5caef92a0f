"""Apply --where to the tables of one parquet or Arrow file."""

from typing import Any

import numpy as np

from lmshard.sources.where.arrow_columns import Address, ArrowColumns, address_of
from lmshard.sources.where.judge import Verdict, judge
from lmshard.sources.where.lacking import Lacking, LacksFields, listed
from lmshard.sources.where.sieve import Sieve


def addresses_in(schema: Any, fields: list[str], names: list[str]) -> dict[str, Address]:
    """`names` are those of the schema, for the message if it lacks a field."""
    found = {field: address for field in fields if (address := address_of(schema, field))}
    if lacking := [field for field in fields if field not in found]:
        raise LacksFields(Lacking(lacking, names))
    return found


class ArrowSieve:
    def __init__(self, sieve: Sieve, schema: Any, names: list[str]) -> None:
        self._sieve = sieve
        self._columns = schema.names
        self._names = names
        self._addresses = addresses_in(schema, sieve.fields, names)
        self.paths = [address.path for address in self._addresses.values()]

    def verdict(self, table: Any) -> Verdict:
        columns = ArrowColumns(table, self._addresses)
        unseen = [field for field in self._sieve.unseen if not columns.has(field)]
        self._sieve.note_lacking(unseen, self._names if unseen else [])
        passed, misfit = judge(self._sieve.condition, columns, len(table))
        if not np.all(passed):
            self._sieve.note_rejected(self._columns)
        return Verdict(passed, misfit and f"{misfit}. {listed(self._names)}")
