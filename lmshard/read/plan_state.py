"""The state of a loader under a plan, and whether another plan gives the same steps so far."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lmshard.errors import LmshardError
from lmshard.format.stored import Malformed, from_stored, require
from lmshard.read.mixture import Mixture, are_weights
from lmshard.read.plan import Plan
from lmshard.read.state import PLAN_STATE_VERSION, damaged_state, state_version


@dataclass(frozen=True)
class SavedPlan:
    """What `state_dict` returns. As with `SavedState`, its keys can never change, and it holds no mapping."""

    version: int
    step: int
    seed: int
    max_seq_len: int
    # For each source of the plan. Those that have a slot come first, in its order.
    names: list[str]
    datasets: list[str]  # fingerprints
    exclusions: list[str]  # digests
    # For each stage that has begun.
    starts: list[int]
    seq_lens: list[int]
    global_batch_sizes: list[int]
    weights: list[list[float]]  # of the rows, by slot


def save_plan_state(plan: Plan, step: int, exclusions: Mapping[str, str]) -> dict[str, Any]:
    """`exclusions` are by the source's name."""
    schedule, names = plan.schedule, list(plan.sources)
    names = list(dict.fromkeys([*(names[number] for number in schedule.slots), *names]))
    stages = [stage for stage in plan.stages if stage.start < step]
    state = SavedPlan(
        version=PLAN_STATE_VERSION,
        step=step,
        seed=plan.seed,
        max_seq_len=plan.max_seq_len,
        names=names,
        datasets=[plan.sources[name].fingerprint for name in names],
        exclusions=[exclusions.get(name, "") for name in names],
        starts=[stage.start for stage in stages],
        seq_lens=[stage.seq_len for stage in stages],
        global_batch_sizes=[stage.global_batch_size for stage in stages],
        weights=[list(mixture.weights) for mixture in schedule.mixtures[: len(stages)]],
    )
    return dict(vars(state))


def _read(stored: Any) -> SavedPlan:
    if state_version(stored) != PLAN_STATE_VERSION:
        raise LmshardError(
            "This loader state was saved without a plan, so it has no step of one. Build the loader as it was built "
            "then, or start the plan without the state."
        )
    try:
        saved = from_stored(SavedPlan, stored)
        require(len(saved.names) == len(saved.datasets) == len(saved.exclusions), "datasets")
        edges = [*saved.starts, saved.step]
        require(edges[0] == 0 and edges == sorted(set(edges)), "step")
        require(
            len(saved.starts) == len(saved.seq_lens) == len(saved.global_batch_sizes) == len(saved.weights), "starts"
        )
        require(all(are_weights(each) and len(each) <= len(saved.names) for each in saved.weights), "weights")
    except Malformed as error:
        raise damaged_state(error) from None
    return saved


class ResumedPlan(NamedTuple):
    plan: Plan  # with each source as the run knew it
    step: int
    exclusions: dict[str, str]  # as they were saved, by the names of this plan
    changes: list[str]  # to warn of


def resume_plan(opened: Plan, stored: Any) -> ResumedPlan:
    saved = _read(stored)
    numbers = _saved_numbers(opened, saved)
    plan = opened.as_it_was({name: saved.datasets[number] for name, number in numbers.items()})
    if difference := next(_differences(plan, saved, numbers), None):
        raise LmshardError(
            f"This loader state was saved before step {saved.step:,}, and the plan does not give the same steps so "
            f"far. {difference} Only what comes from that step on may be edited."
        )
    changes = [
        f"{name} was appended to, and is served as it was"
        for name in numbers
        if plan.sources[name].fingerprint != opened.sources[name].fingerprint
    ]
    return ResumedPlan(plan, saved.step, {name: saved.exclusions[number] for name, number in numbers.items()}, changes)


def _saved_numbers(plan: Plan, saved: SavedPlan) -> dict[str, int]:
    """Where the state lists each source that it knows. A source is known by its content, and copies by their names."""
    candidates = [
        (name != saved.names[number], fingerprint != dataset.fingerprint, number, name)
        for name, dataset in plan.sources.items()
        for number, fingerprint in enumerate(saved.datasets)
        if fingerprint in dataset.fingerprints
    ]
    numbers: dict[str, int] = {}
    for _, _, number, name in sorted(candidates):
        if name not in numbers and number not in numbers.values():
            numbers[name] = number
    return numbers


def _differences(plan: Plan, saved: SavedPlan, numbers: Mapping[str, int]) -> Iterator[str]:
    """In the order of their steps, each with its remedy. Where stages begin does not matter, nor do their names."""
    if saved.step and plan.seed != saved.seed:
        yield f"Its seed is {plan.seed}, and the run's was {saved.seed}. Set it back."
    schedule, names = plan.schedule, list(plan.sources)
    known_as = {number: name for name, number in numbers.items()}
    starts = {*saved.starts, *(stage.start for stage in plan.stages)}
    for step in sorted(start for start in starts if start < min(saved.step, plan.steps)):
        now, then = schedule.stage_of_step(step), sum(start <= step for start in saved.starts) - 1
        stage, mixture, weights = plan.stages[now], schedule.mixtures[now], saved.weights[then]
        where = f"At step {step:,}, stage {stage.name} has"
        for key, value in ("seq_len", saved.seq_lens[then]), ("global_batch_size", saved.global_batch_sizes[then]):
            if getattr(stage, key) != value:
                yield f"{where} {key} {getattr(stage, key)}, and the run had {value}. Set it back."
        for number in range(len(weights)):
            if number not in known_as:
                cause = "is other data now, or lacks an append" if saved.names[number] in names else "is not in it"
                yield f"The source {saved.names[number]}, which the run had from step {step:,}, {cause}. Restore it."
        slots = [names[number] for number in schedule.slots[: len(mixture.weights)]]
        saved_slots = [known_as[number] for number in range(len(weights))]
        if slots != saved_slots or mixture.rates() != Mixture.fresh(weights).rates():
            yield (
                f"{where} the weights {_shares(slots, mixture.weights, saved_slots, weights)}, as shares of its rows, "
                f"and the run had {_shares(saved_slots, weights, slots, mixture.weights)}. Set them back."
            )
        if plan.max_seq_len != saved.max_seq_len and not all(plan.sources[name].seq_len for name in slots):
            yield (
                f"Its max_seq_len is {plan.max_seq_len}, which by default is its longest seq_len, and the run's data "
                f"was cut into windows of {saved.max_seq_len}. Write max_seq_len: {saved.max_seq_len} in the plan, "
                "and give no stage longer rows."
            )
    if plan.steps < saved.step:
        yield f"It ends after {plan.steps:,} steps, with stage {plan.stages[-1].name}. Lengthen it."


def _shares(names: Sequence[str], weights: Sequence[float], others: Sequence[str], theirs: Sequence[float]) -> str:
    """Of the sources whose shares differ most from the others'."""
    mine, other = ({n: w / sum(ws) for n, w in zip(ns, ws)} for ns, ws in ((names, weights), (others, theirs)))
    most = sorted(sorted(mine | other), key=lambda name: -abs(mine.get(name, 0) - other.get(name, 0)))[:4]
    return ", ".join(f"{name} {mine.get(name, 0):.6g}" for name in sorted(most))
