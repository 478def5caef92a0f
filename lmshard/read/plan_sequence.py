"""The sequence of samples that a loader serves under a plan: for training, or for validation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lmshard.errors import LmshardError, keyword
from lmshard.read.dataset import Dataset
from lmshard.read.options import SampleOptions
from lmshard.read.plan import Plan
from lmshard.read.plan_state import resume_plan, save_plan_state
from lmshard.read.sequence import Cursor, Position, SampleSequence
from lmshard.read.state import Resumed, since_saved

_REMEDIES = {
    "seq_len": "Give it in the stages",
    "seed": "Give it in the plan",
    "epochs": "Give the stages their steps or tokens, and cap a source with max_epochs",
    "max_samples": "Give the stages their steps or tokens",
    "shuffle": "Leave it out",
}


def open_sequence(options: SampleOptions, pins: Mapping[str, str] = {}) -> SampleSequence:
    if not isinstance(options.data, Plan):
        return SampleSequence(options, pins)
    return _validation(options.data, options) if options.split == "val" else PlanSequence(options.data, options)


class PlanSequence(SampleSequence):
    """A position counts the rows of all steps so far. Only its cursor moves: the plan's schedule has all else."""

    def __init__(self, plan: Plan, options: SampleOptions) -> None:
        for name, remedy in _REMEDIES.items():
            given = getattr(options, name)
            if given != getattr(SampleOptions, name) and not (name == "seed" and given == plan.seed):
                raise decided_by_plan(keyword(name, given), remedy)
        self.plan = plan
        data = dict.fromkeys(plan.sources.values(), 1.0)
        super().__init__(
            replace(options, data=data, seq_len=plan.max_seq_len, seed=plan.seed), names=list(plan.sources)
        )

    def _sample_length(self, dataset: Dataset) -> int:
        return dataset.seq_len or self.seq_len

    def end(self, position: Position) -> int:
        return self.plan.schedule.edges[-1]

    def step_at(self, position: Position) -> int:
        return self.plan.schedule.step_at(position.cursor.sample)

    def before_step(self, step: int) -> Position:
        cursor = Cursor(self.plan.schedule.position_of(self.plan.checked_step(step)))
        return Position.start(self.weights)._replace(cursor=cursor)

    @property
    def _exclusions(self) -> dict[str, str]:
        return {name: source.excluded.digest for name, source in zip(self.names, self.sources) if source.excluded}

    def save(self, position: Position) -> dict[str, Any]:
        return save_plan_state(self.plan, self.step_at(position), self._exclusions)

    def resume(self, state: Any) -> Resumed:
        plan, step, exclusions, changes = resume_plan(self.plan, state)
        if changed := self.other_exclusions(exclusions):
            changes.append(f"the exclusion list differs for {', '.join(changed)}")
        sequence = self.under(plan)
        return Resumed(sequence, sequence.before_step(step), since_saved(changes))

    def under(self, plan: Plan) -> "PlanSequence":
        """Its own plan, as it was before some appends. The exclusion list may still name what those added."""
        sequence = self.with_contents([dataset.fingerprint for dataset in plan.sources.values()])
        sequence.plan = plan
        return sequence

    def other_exclusions(self, saved: Mapping[str, str]) -> list[str]:
        """The sources of which a state had other documents excluded."""
        exclusions = self._exclusions
        return [name for name, digest in saved.items() if digest != exclusions.get(name, "")]


def decided_by_plan(what: str, remedy: str) -> LmshardError:
    return LmshardError(f"A plan decides the rows of every step, so its loader takes no {what}. {remedy}.")


def _validation(plan: Plan, options: SampleOptions) -> SampleSequence:
    """Each source in turn, under the name and number that it has in the plan."""
    length = options.seq_len or plan.max_seq_len
    left_out = {
        name: "has no val split" if "val" not in dataset.splits else f"is packed in rows of {dataset.seq_len}"
        for name, dataset in plan.sources.items()
        if "val" not in dataset.splits or dataset.seq_len not in (None, length)
    }
    causes = "; ".join(f"{name} {cause}" for name, cause in left_out.items())
    scored = {name: dataset for name, dataset in plan.sources.items() if name not in left_out}
    if not scored:
        raise LmshardError(
            f"No source of the plan has validation in rows of {length}: {causes}. Pass a packed source's "
            f"{keyword('seq_len')}, or tokenize with --val-tokens."
        )
    data = dict.fromkeys(scored.values(), 1.0)
    sequence = SampleSequence(replace(options, data=data, seq_len=length), names=list(scored))
    sequence.source_ids = np.array([number for number, name in enumerate(plan.sources) if name in scored])
    if left_out:
        sequence.warnings.append(f"Validation in rows of {length} leaves out some of the plan's sources: {causes}.")
    return sequence
