"""What the commands that take a plan share: opening it as its run knew it, and the figures that `inspect` gives."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from lmshard.errors import LmshardError
from lmshard.inputs.input import is_url
from lmshard.read.options import SampleOptions
from lmshard.read.plan import Plan
from lmshard.read.plan_sequence import open_sequence
from lmshard.read.plan_state import resume_plan
from lmshard.storage import locate


class Run(NamedTuple):
    plan: Plan  # with each source as the run serves it
    today: Plan  # with what was appended since
    step: int | None  # this and the rest are of the state, if one was given
    exclusions: dict[str, str]


def open_run(path: str, state_path: str | None, warn: Callable[[str], None]) -> Run:
    today = Plan(path)
    run = Run(today, today, None, {})
    if state_path:
        plan, step, exclusions, _ = resume_plan(today, read_state_file(state_path))
        run = Run(plan, today, step, exclusions)
    unknown = [name for name in today.sources if name not in run.exclusions]  # to the state
    if grown := [name for name in unknown if today.sources[name].has_grown]:
        warn(
            f"This takes {', '.join(grown)} with all that was appended. A run that had it before an append has other "
            "steps: for those, pass its latest state with --state."
        )
    return run


def read_state_file(path: str) -> Any:
    try:
        return json.loads(locate(path).read() if is_url(path) else Path(path).read_bytes())
    except (OSError, json.JSONDecodeError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not JSON")
        raise LmshardError(
            f"Cannot read {path} ({cause}). Save it with json.dump(loader.state_dict(), file)."
        ) from None


def describe_plan(path: str, state_path: str | None, warn: Callable[[str], None]) -> dict[str, Any]:
    """A stage's usage is what it adds, of the sources that it gives weight."""
    plan = open_run(path, state_path, warn).plan
    sequence = open_sequence(SampleOptions(plan))
    for warning in sequence.warnings_without_strict():
        warn(warning)
    stages, before = [], _usage(plan, 0)
    for stage in plan.stages:
        after = _usage(plan, stage.stop)
        added = {
            name: {key: value - before[name][key] for key, value in used.items()}
            for name, used in after.items()
            if stage.weights.get(name)
        }
        stages.append(asdict(stage) | {"tokens": stage.tokens, "usage": added})
        before = after
    sources = {
        name: {"path": str(dataset.location), "tokens": len(dataset.tokens()), "max_epochs": plan.max_epochs[name]}
        for name, dataset in plan.sources.items()
    }
    totals = {"steps": plan.steps, "tokens": plan.tokens, "seed": plan.seed, "max_seq_len": plan.max_seq_len}
    return {"path": path, **totals, "sources": sources, "stages": stages, "usage": before}


def _usage(plan: Plan, step: int) -> dict[str, Any]:
    return dict(plan.usage(step))
