"""How a run stands, from the files in its work folder and from Slurm's queue. Any machine that sees OUT can ask."""

import time
from contextlib import suppress
from typing import Any

import msgspec

from lmshard.display import activity
from lmshard.errors import LmshardError, did_you_mean_path
from lmshard.format import layout
from lmshard.format.manifest import read_manifest
from lmshard.jobs.dataset import is_unfinished_append
from lmshard.jobs.find.job import SearchFiles
from lmshard.jobs.summary import summarize
from lmshard.runner.slurm import NoAnswer, QueuedJob, Rounds, failed_tasks, live_jobs
from lmshard.runner.stages import StageStatus
from lmshard.runner.workspace import (
    RUNNING,
    SIGN_OF_LIFE_SECONDS,
    Receipt,
    TaskProgress,
    read_record,
    receipts_folder,
    running,
)
from lmshard.storage import Location, locate
from lmshard.storage.location import unless_denied


def read_status(path: str) -> dict[str, Any]:
    out = locate(path)
    search = SearchFiles(out)
    if unless_denied(lambda: read_record(search.work)):
        return _of_folder(search.home) | {"path": str(out)}
    if unless_denied(out.is_file) and (findings := search.finished()):
        return {"path": str(out), "report": str(search.report), "state": "done", **findings}
    return _of_folder(out)


def _of_folder(out: Location) -> dict[str, Any]:
    record = unless_denied(lambda: read_record(out / layout.WORK))  # first, since the run may end while we look
    if (out / layout.MANIFEST).exists():
        manifest = read_manifest(out)
        if not is_unfinished_append(record, manifest):
            return {"path": str(out), "state": "done", **summarize(manifest)}
    if record is None:
        hint = "" if out.is_remote or out.is_folder() else did_you_mean_path(str(out))
        raise LmshardError(f"No lmshard run has begun in {out}. Name the folder that was given to -o.{hint}")
    folder = out / layout.WORK / record.run
    stage = StageStatus.read(folder)
    try:
        jobs, slurm_error = live_jobs(folder), None
    except NoAnswer as error:
        jobs, slurm_error = None, str(error)
    # Where Slurm cannot be asked, a task that has reported lately shows that the run is alive.
    alive = out.is_locked() or bool(jobs) or (jobs is None and _reported_lately(folder / RUNNING))
    receipts = _receipts(receipts_folder(folder, stage.stage), stage.keys)
    active = {key: progress for key, progress in running(folder, stage.stage).items() if alive and key not in receipts}
    counted: list[Receipt | TaskProgress] = [*receipts.values(), *active.values()]
    weight = sum(item.weight for item in counted)
    tokens = sum(item.tokens for item in counted)
    seconds = max(1e-3, time.time() - stage.began)
    done = stage.tasks - len(stage.keys) + len(receipts)
    state = "failed" if stage.error else "stopped"
    return {
        "path": str(out),
        "state": "running" if alive else state,
        "command": record.options.get("command"),
        "append": record.base is not None,
        "stage": stage.stage,
        "activity": activity(stage.stage),
        "tasks": stage.tasks,
        "done": done,
        "running": len(active),
        "waiting": max(0, stage.tasks - done - len(active)),
        "failed": failed_tasks(folder, stage.stage, set(receipts)),
        "hosts": sorted({progress.host for progress in active.values()}),
        "slurm_jobs": [found.id for found in jobs or ()],
        "slurm_cluster": Rounds.read(folder).cluster or None,
        "slurm_waiting": _waiting(jobs or []),
        "slurm_error": slurm_error,
        "tokens_per_second": tokens / seconds if alive else None,
        "seconds_left": (stage.weight - weight) * seconds / weight if alive and weight > 0 else None,
        "error": stage.error,
    }


def _waiting(jobs: list[QueuedJob]) -> list[dict[str, Any]]:
    """Why jobs wait, by reason."""
    by_reason: dict[str, dict[str, Any]] = {}
    for job in jobs:
        by_design = not job.in_array and job.reason in ("Dependency", "BeginTime")  # a continuation or watchdog job
        if job.state == "PENDING" and job.reason != "None" and not by_design:
            blank: dict[str, Any] = {"reason": job.reason, "jobs": [], "advice": job.meaning.advice or None}
            by_reason.setdefault(job.reason, blank)["jobs"].append(job.id)
    return list(by_reason.values())


def _receipts(folder: Location, keys: list[str]) -> dict[str, Receipt]:
    found = {}
    with suppress(OSError):  # the run may end while we look
        for key in set(folder.names()).intersection(keys):
            found[key] = msgspec.json.decode((folder / key).read(), type=Receipt)
    return found


def _reported_lately(folder: Location) -> bool:
    reports = filter(None, ((folder / name).info() for name in folder.names()))
    return any(time.time() - report.modified < SIGN_OF_LIFE_SECONDS for report in reports)
