"""Take a planned job to its manifest."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Struct

from lmshard.format.manifest import Manifest
from lmshard.jobs.output import claim
from lmshard.jobs.request import Request
from lmshard.observer import Observer
from lmshard.options.commands import RunOptions
from lmshard.runner.driver import driving
from lmshard.runner.executors.slurm.arrays import Detached
from lmshard.runner.stages import Stages
from lmshard.runner.workspace import Workspace


class Plan(Protocol):
    """A job with every default decided. It can be stored as JSON, and carried on from another machine."""

    @property
    def options(self) -> RunOptions: ...
    @property
    def request(self) -> Request: ...


P = TypeVar("P", bound=Plan)


class Outcome(NamedTuple):
    state: Literal["finished", "already finished", "submitted"]
    manifest: Manifest | None = None
    slurm_jobs: tuple[str, ...] = ()
    is_append: bool = False  # to a dataset that was there before


class Handover(Struct, forbid_unknown_fields=True):
    """What a detached run leaves for the Slurm job that takes the driver's place."""

    command: str
    plan: msgspec.Raw


def run_plan(plan: P, build: Callable[[P, Stages], Manifest], observer: Observer, successor: bool = False) -> Outcome:
    options, request = plan.options, plan.request
    is_append = request.base is not None

    def handover() -> bytes:
        return msgspec.json.encode(Handover(request.recipe.command, msgspec.Raw(msgspec.json.encode(plan))))

    with claim(options.target, request, options.overwrite and not successor, successor, observer) as claimed:
        if not isinstance(claimed, Workspace):
            return Outcome("already finished", claimed, is_append=is_append)
        with driving(claimed, options, observer, handover, successor) as stages:
            try:
                return Outcome("finished", build(plan, stages), is_append=is_append)
            except Detached as detached:
                return Outcome("submitted", slurm_jobs=tuple(detached.jobs), is_append=is_append)
