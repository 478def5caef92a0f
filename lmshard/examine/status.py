"""How a run stands, from its files."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from lmshard.errors import LmshardError
from lmshard.examine.overview import summarize
from lmshard.format import layout
from lmshard.format.manifest import read_manifest
from lmshard.runner.executors.slurm import failed_tasks, live_jobs
from lmshard.runner.lock import is_locked
from lmshard.runner.stages import read_status
from lmshard.runner.task import DONE, RUNNING, Progress, Receipt, running
from lmshard.runner.workspace import read_job

_SIGN_OF_LIFE_SECONDS = 120


def status(path: str) -> dict[str, Any]:
    out = Path(os.path.abspath(os.path.expanduser(path)))
    job = read_job(out)
    if (out / layout.MANIFEST).exists():
        return {"path": str(out), "state": "done", **summarize(read_manifest(out))}
    if job is None:
        raise LmshardError(f"No lmshard run has begun in {out}. Name the folder that was given to -o.")
    folder = out / layout.WORK / job.run
    stage, jobs = read_status(folder), live_jobs(folder)
    # Where Slurm cannot be asked, a task that has reported lately shows that the run is alive.
    alive = is_locked(out) or bool(jobs) or (jobs is None and _changed_lately(folder / RUNNING))
    receipts = _receipts(folder / DONE / stage.stage, stage.keys)
    active = {key: progress for key, progress in running(folder, stage.stage).items() if alive and key not in receipts}
    counted: list[Receipt | Progress] = [*receipts.values(), *active.values()]
    weight, tokens = sum(item.weight for item in counted), sum(item.tokens for item in counted)
    seconds, done = max(1e-3, time.time() - stage.began), stage.tasks - len(stage.keys) + len(receipts)
    return {
        "path": str(out),
        "state": "running" if alive else "failed" if stage.error else "stopped",
        "command": job.options.get("command"),
        "stage": stage.stage,
        "tasks": stage.tasks,
        "done": done,
        "running": len(active),
        "waiting": max(0, stage.tasks - done - len(active)),
        "failed": failed_tasks(folder, stage.stage, set(receipts)),
        "hosts": sorted({progress.host for progress in active.values()}),
        "slurm_jobs": [found.id for found in jobs or ()],
        "tokens_per_second": tokens / seconds if alive else None,
        "seconds_left": (stage.weight - weight) * seconds / weight if alive and weight > 0 else None,
        "error": stage.error,
    }


def _receipts(folder: Path, keys: list[str]) -> dict[str, Receipt]:
    found = {}
    with suppress(OSError):  # the run may end while we look
        for key in set(os.listdir(folder)).intersection(keys):
            found[key] = msgspec.json.decode((folder / key).read_bytes(), type=Receipt)
    return found


def _changed_lately(folder: Path) -> bool:
    return folder.is_dir() and time.time() - folder.stat().st_mtime < _SIGN_OF_LIFE_SECONDS
