"""Find a field in a record: by its name, by that name in another letter case, or by a dotted path."""

from collections.abc import Iterable
from typing import Any

MISSING = object()


def match_name(names: Iterable[Any], wanted: str) -> str | None:
    """`wanted`, or the only name that differs from it in letter case or surrounding space alone."""
    fits = [name for name in names if isinstance(name, str) and name.strip().casefold() == wanted.casefold()]
    if wanted in fits:
        return wanted
    return fits[0] if len(fits) == 1 else None


def find_path(record: Any, field: str) -> tuple[str, ...] | None:
    """The keys that lead to a field. A name that itself holds dots wins over a nested one."""
    if not isinstance(record, dict):
        return None
    if (name := match_name(record, field)) is not None:
        return (name,)
    head, _, rest = field.partition(".")
    if rest and (name := match_name(record, head)) is not None and (path := find_path(record[name], rest)):
        return (name, *path)
    return None


def lookup(record: dict[str, Any], field: str) -> Any:
    """A field's value, or MISSING. What lies below a null is null."""
    if field in record:
        return record[field]
    if (name := match_name(record, field)) is not None:
        return record[name]
    head, dot, rest = field.partition(".")
    parent = lookup(record, head) if dot else MISSING
    if isinstance(parent, dict):
        return lookup(parent, rest)
    return None if parent is None else MISSING


def field_of(record: dict[str, Any], field: str) -> Any:
    """A field's value, for callers to whom a missing field is as good as a null."""
    value = lookup(record, field)
    return None if value is MISSING else value
