"""`seen`: the steps of a plan that served each document of a list.

The index says where a document's tokens lie, and the plan's schedule, run backwards, at which steps.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lmshard.format.layout import Array, file_and_row, origins_of
from lmshard.jobs.plans import open_run
from lmshard.read.exclude import WHOLE, Excluded, checked_list, excluded_by, items_of_file, matching_inputs
from lmshard.read.plan import Plan

_DOCUMENTS_AT_ONCE = 1 << 20
_Steps = dict[int, dict[int, set[int]]]  # by an input's number, and then by row


def seen(path: str, list_path: str, step: int | None, state: str | None, warn: Callable[[str], None]) -> dict[str, Any]:
    """Before `step`; else before the state's step; else in the whole run."""
    plan, today, saved_step, _ = open_run(path, state, warn)
    step = plan.checked_step(next(each for each in (step, saved_step, plan.steps) if each is not None))
    items = list(items_of_file(list_path, "the list"))
    listed = checked_list(items)
    matches = matching_inputs(listed, list(today.sources.values()), warn)
    if unknown := [source.name for source, inputs in matches.items() if source.content and not inputs]:
        warn(
            f"No source of the plan was made from {unknown[0]} as the list knows it, so its documents count as not "
            f"served. That holds for {len(unknown):,} of the list's {len(matches):,} inputs."
        )
    wanted = excluded_by(listed, matches, len(plan.sources))
    found = [_steps_of(plan, source, its, step) if its else {} for source, its in enumerate(wanted)]

    steps: dict[tuple[str, int], set[int]] = defaultdict(set)
    for source, inputs in matches.items():
        by_row = [found[dataset].get(file, {}) for dataset, file in inputs]
        rows = listed.rows[source].tolist()
        for row in sorted({*rows}.union(*by_row) - {WHOLE}) if rows[0] == WHOLE else rows:
            steps[source.name, row].update(*(each.get(row, ()) for each in by_row))
    records: dict[tuple[str, int], list[int]] = {
        (item["source"], item.get("row")): item["records"] for _, _, item in items if _has_records(item)
    }
    documents: list[dict[str, Any]] = [
        {"source": key[0], "row": key[1], "steps": sorted(its)} | ({"records": records[key]} if key in records else {})
        for key, its in steps.items()
    ]
    served = [document for document in documents if document["steps"]]
    met = sorted({record for document in served for record in document.get("records", ())})
    return {"step": step, "listed": len(documents), "served": len(served), "records": met, "documents": documents}


def _has_records(item: dict[str, Any]) -> bool:
    """The test records that `find --overlap` matched it with."""
    return isinstance(records := item.get("records"), list) and all(type(record) is int for record in records)


def _steps_of(plan: Plan, source: int, wanted: Excluded, before: int) -> _Steps:
    """Of each wanted document that the source's training split holds, whole or in pieces."""
    origins, starts, stops = np.concatenate([np.empty((3, 0), np.int64), *_spans(plan, source, wanted)], axis=1)
    found: _Steps = defaultdict(dict)
    sets = [found[file].setdefault(row, set()) for file, row in map(file_and_row, origins.tolist())]
    spans, steps = plan.schedule.steps_serving(source, starts, stops, before)
    for span, step in zip(spans.tolist(), steps.tolist()):
        sets[span].add(step)
    return found


def _spans(plan: Plan, source: int, wanted: Excluded) -> Iterator[Array]:
    split = list(plan.sources.values())[source].split("train")
    for first in range(0, len(split.index), _DOCUMENTS_AT_ONCE):
        entries = split.entries(first, first + _DOCUMENTS_AT_ONCE)
        entries = entries[wanted.holds(entries) & (entries["start"] < entries["end"])]
        yield np.stack([origins_of(entries), entries["start"], entries["end"]])
