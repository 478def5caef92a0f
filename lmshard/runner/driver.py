"""Take a job from its request to its manifest, on the executor that was asked for."""

import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.format.atomic import write_file
from lmshard.format.manifest import Manifest
from lmshard.options.jobs import RunOptions
from lmshard.runner.executors.cpus import usable_cpus
from lmshard.runner.executors.local import LocalExecutor
from lmshard.runner.executors.ray import RayExecutor
from lmshard.runner.executors.slurm import Detached, SlurmExecutor, write_private
from lmshard.runner.executors.slurm_client import require_slurm
from lmshard.runner.observer import Observer
from lmshard.runner.stages import STATUS, Stages, read_status
from lmshard.runner.task import Executor
from lmshard.runner.workspace import Request, Workspace, open_workspace

SUCCESSOR_COMMAND = "carry-on"
_CLUSTER_WORKERS = 64  # to size units by, when a cluster's size is not given


class Outcome(NamedTuple):
    state: str  # "finished", "already finished" or "submitted"
    manifest: Manifest | None = None
    jobs: tuple[str, ...] = ()


class Handover(Struct):
    """What a detached run leaves for the Slurm job that takes the driver's place."""

    command: str
    plan: msgspec.Raw
    run: RunOptions


def check_run(run: RunOptions) -> None:
    """Before anything is read or written."""
    if run.executor == "slurm":
        require_slurm()
    elif run.detach:
        raise LmshardError("--detach hands the run to Slurm. Add --executor slurm, or leave it out.")
    elif run.executor == "ray":
        RayExecutor(run.ray_address, run.workers)


def drive(
    out: Path,
    request: Request,
    plan: Any,
    build: Callable[[Any, Stages], Manifest],
    run: RunOptions,
    observer: Observer,
    successor: bool,
) -> Outcome:
    with open_workspace(out, request, run.overwrite and not successor, successor) as workspace:
        if not isinstance(workspace, Workspace):
            return Outcome("already finished", workspace)
        _note_error(workspace, None)
        handover = (
            Handover(request.options["command"], msgspec.Raw(msgspec.json.encode(plan)), run) if run.detach else None
        )
        executor = _executor(workspace, run, handover, successor)
        workers = run.workers or (usable_cpus() if run.executor == "local" else _CLUSTER_WORKERS)
        try:
            return Outcome("finished", build(plan, Stages(workspace, executor, observer, workers, successor)))
        except Detached as detached:
            return Outcome("submitted", jobs=tuple(detached.jobs))
        except Exception as error:
            _note_error(workspace, str(error))
            raise
        finally:
            executor.close()


def _executor(workspace: Workspace, run: RunOptions, handover: Handover | None, successor: bool) -> Executor:
    if run.executor == "local":
        return LocalExecutor(run.workers or usable_cpus())
    if run.executor == "ray":
        return RayExecutor(run.ray_address, run.workers)
    command = None
    if handover:
        path = workspace.folder / "handover.json"
        write_private(path, msgspec.json.encode(handover))
        command = [sys.executable, "-m", "lmshard", SUCCESSOR_COMMAND, str(path)]
    options = run.slurm
    if run.workers and not options.concurrency:
        options = msgspec.structs.replace(options, concurrency=max(1, run.workers // (options.cpus or 1)))
    return SlurmExecutor(workspace.folder, options, command, fresh=not successor)


def _note_error(workspace: Workspace, error: str | None) -> None:
    status = read_status(workspace.folder)
    status.error = error and error.encode(errors="replace").decode()
    with suppress(OSError):  # the disk may be what failed
        write_file(workspace.folder / STATUS, msgspec.json.encode(status), durable=False)
