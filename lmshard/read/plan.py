"""`lmshard.Plan`: a run's declaration (plan_file.py), checked against its data, with its order (schedule.py)."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from lmshard.errors import LmshardError, keywords_spelled
from lmshard.read.dataset import Dataset
from lmshard.read.options import SampleOptions, token_count, whole_number
from lmshard.read.plan_file import read_declaration, stages_of
from lmshard.read.samples import Questions, open_samples
from lmshard.read.schedule import Schedule, Source, Stage, Used
from lmshard.read.sequence import Usage, require_one_tokenizer
from lmshard.storage import PathLike
from lmshard.storage.location import opening_together


class PlanUsage(Usage):
    skipped_tokens: int  # passed over where the length changed. They count in `epochs`.


class Plan:
    """A whole run: its sources, and each stage's length, batch size and weights. See docs/plans.md."""

    def __init__(self, plan: PathLike | Mapping[str, Any]) -> None:
        declared = read_declaration(plan)
        self.seed = declared.seed
        self.max_epochs = {name: source.max_epochs for name, source in declared.sources.items()}
        with opening_together(len(declared.sources)):
            self.sources = {name: _open(name, source.path) for name, source in declared.sources.items()}
        self.stages = stages_of(declared, {name: dataset.seq_len for name, dataset in self.sources.items()})
        self.max_seq_len = declared.max_seq_len or max(stage.seq_len for stage in self.stages)
        self.steps = self.stages[-1].stop
        self.tokens = sum(stage.tokens for stage in self.stages)
        _require_distinct(self.sources)
        require_one_tokenizer(list(self.sources.values()))
        for stage in self.stages:
            self._require_fit(stage)
        self._lay_out()

    def _require_fit(self, stage: Stage) -> None:
        if self.max_seq_len % stage.seq_len:
            fitting = math.lcm(*(each.seq_len for each in self.stages))
            raise LmshardError(
                f"Stage {stage.name} has seq_len {stage.seq_len}, which does not divide the plan's max_seq_len of "
                f"{self.max_seq_len}. Choose a length that does or, for a run that has not begun, set max_seq_len to "
                f"{fitting}."
            )
        for name, weight in stage.weights.items():
            if weight and (own := self.sources[name].seq_len) not in (None, stage.seq_len):
                raise LmshardError(
                    f"Stage {stage.name} has seq_len {stage.seq_len}, and {name} is packed in rows of {own}, which are "
                    "never cut. Take it out of that stage's weights, or pack it at that length too, as another source."
                )

    def _lay_out(self) -> None:
        sources = [self._source(name, dataset) for name, dataset in self.sources.items()]
        self.schedule = Schedule(self.stages, sources, self.seed)
        if any(cap is not None for cap in self.max_epochs.values()):
            _require_within_caps(self.schedule, list(self.max_epochs.values()), self._note_on_appends())

    def _note_on_appends(self) -> str:
        """An append changes a source's share of trained tokens, and with it the rows that the others get."""
        grown = [name for name, dataset in self.sources.items() if dataset.has_grown]
        if not grown or all(stage.weights_by == "tokens" for stage in self.stages):
            return ""
        return f" To resume a run from before the append to {grown[0]}, raise max_epochs: its steps do not change."

    def _source(self, name: str, dataset: Dataset) -> Source:
        window = dataset.seq_len or self.max_seq_len
        try:
            with keywords_spelled({"seq_len": "max_seq_len"}):
                samples = open_samples(dataset, SampleOptions(dataset), window, None)
        except LmshardError as error:
            raise LmshardError(f"Source {name}: {error}") from None
        if isinstance(samples, Questions):
            raise LmshardError(f"Source {name} holds questions, and a plan serves windows or packed rows. Pack it.")
        return Source(name, dataset.fingerprints[0], samples.count, window, samples.trained_share)

    def as_it_was(self, fingerprints: Mapping[str, str]) -> "Plan":
        """With the named sources as they were before an append."""
        if all(self.sources[name].fingerprint == its for name, its in fingerprints.items()):
            return self
        plan = copy.copy(self)
        plan.sources = self.sources | {name: self.sources[name].as_it_was(its) for name, its in fingerprints.items()}
        plan._lay_out()
        return plan

    def stage_at(self, step: int) -> Stage:
        """The end of the run, `steps`, counts as being in the last stage."""
        return self.stages[self.schedule.stage_of_step(self.checked_step(step))]

    def checked_step(self, step: int) -> int:
        if whole_number("step", step, 0) > self.steps:
            raise LmshardError(
                f"The plan has {self.steps:,} steps, so step {step:,} lies past its end. Check the number."
            )
        return int(step)

    def step_after(self, tokens: float | str) -> int:
        """How many whole steps fit in so many tokens."""
        left = token_count(tokens)
        for stage in self.stages:
            if left < stage.tokens:
                return stage.start + left // (stage.tokens // stage.steps)
            left -= stage.tokens
        return self.steps

    def usage(self, step: int | None = None) -> dict[str, PlanUsage]:
        """What the steps before this one take of each source, on all ranks together. By default, the whole run."""
        used = self.schedule.used_before(self.steps if step is None else self.checked_step(step))
        return {
            source.name: PlanUsage(
                samples=its.rows,
                tokens=its.tokens,
                trained_tokens=round(its.tokens * source.trained_share),
                epochs=float(_epochs(source, its)),
                skipped_tokens=its.skipped,
            )
            for source, its in zip(self.schedule.sources, used)
        }

    def require_divisible(self, world_size: int, first: int = 0, stop: float = math.inf, remedy: str = "") -> None:
        """That so many ranks can share each of the steps [first, stop)."""
        stages = [stage for stage in self.stages if stage.stop > first and stage.start < stop]
        for stage in stages:
            if stage.global_batch_size % world_size:
                common = math.gcd(*(each.global_batch_size for each in stages))
                raise LmshardError(
                    f"Stage {stage.name} has global_batch_size {stage.global_batch_size}, which {world_size} ranks do "
                    f"not divide. Make it a multiple of {world_size}, or use a number of ranks that divides {common}. "
                    f"{remedy}".strip()
                )

    def __repr__(self) -> str:
        stages = [stage.name for stage in self.stages]
        size = f"{self.steps:,} steps, {self.tokens:,} tokens"
        return f"<lmshard.Plan: {size}, sources {list(self.sources)}, stages {stages}>"


def _open(name: str, path: str) -> Dataset:
    try:
        return Dataset(path)
    except LmshardError as error:
        raise type(error)(f"Source {name}: {error}") from None


def _require_distinct(sources: Mapping[str, Dataset]) -> None:
    named: dict[str, str] = {}
    for name, dataset in sources.items():
        if (other := named.setdefault(str(dataset.location), name)) != name:
            raise LmshardError(
                f"The sources {other} and {name} are both {dataset.location}, so each would serve all of it. Name it "
                "once, with the sum of their weights."
            )


def _epochs(source: Source, used: Used) -> Fraction:
    return Fraction(used.tokens + used.skipped, source.windows * source.window)


def _require_within_caps(schedule: Schedule, caps: Sequence[float | None], note: str) -> None:
    for number, stage in enumerate(schedule.stages):
        for source, (used, cap) in enumerate(zip(schedule.used_before(stage.stop), caps)):
            if cap is not None and _epochs(schedule.sources[source], used) > (exact := Fraction(str(cap))):
                name = schedule.sources[source].name
                in_all = _epochs(schedule.sources[source], schedule.used_before(schedule.stages[-1].stop)[source])
                raise LmshardError(
                    f"Stage {stage.name} takes {name} past its max_epochs of {cap:g}, and the run would take "
                    f"{math.ceil(in_all * 1000) / 1000:g}. {_what_fits(schedule, number, source, exact)}{note}"
                )


def _what_fits(schedule: Schedule, number: int, source: int, cap: Fraction) -> str:
    """For the stage of this number, and those after it that keep its weights."""
    stages, name = schedule.stages, schedule.sources[source].name
    stage = stages[number]
    stop = next((at for at in range(number, len(stages)) if stages[at].weights is not stage.weights), len(stages))
    others = math.fsum(stage.weights.values()) - stage.weights[name]

    def fits(edited: Sequence[Stage]) -> bool:
        used = Schedule([*stages[:number], *edited], schedule.sources, schedule.seed).used_before(edited[-1].stop)
        return _epochs(schedule.sources[source], used[source]) <= cap

    def with_weight(weight: float) -> list[Stage]:
        return [replace(each, weights=stage.weights | {name: weight}) for each in stages[number:stop]]

    if not others:
        steps = _largest(stage.steps, lambda steps: fits([replace(stage, steps=steps)]))
        remedy = "Shorten it, or add a source" if steps else "Shorten an earlier stage, or raise max_epochs"
        return f"It is that stage's only source, so no weight helps: {steps:,} steps fit. {remedy}."
    later = stages[stop:] if fits([*with_weight(0), *stages[stop:]]) else []
    exponent = math.floor(math.log10(stage.weights[name])) - 2
    for scale in range(exponent, exponent - 12, -2):  # in ever smaller units, until the weight has three digits
        most = min(math.ceil(stage.weights[name] / 10**scale), 10_000)
        units = _largest(most, lambda units: fits([*with_weight(float(f"{units}e{scale}")), *later]))  # noqa: B023
        if units >= 100:
            break
    weight = float(f"{units}e{scale}") if units >= 100 else 0
    rest = "" if later or stop == len(stages) else " Later stages need less of it too."
    return (
        f"The largest weight that fits in that stage is {weight:g}, with the others as they are: a share of "
        f"{weight / (weight + others):.2%}. Lower it, or raise max_epochs.{rest}"
    )


def _largest(high: int, fits: Callable[[int], bool]) -> int:
    """Of the numbers between 0 and `high`, by bisection. It is 0 if none fits."""
    low = 0
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
