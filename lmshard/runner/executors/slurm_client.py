"""Slurm's own commands. All jobs of a run share a name, so no list of ids can go stale, and sacct is not needed."""

import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Sequence
from typing import NamedTuple

from lmshard.errors import LmshardError
from lmshard.options.commands import RunOptions
from lmshard.storage import Location

_QUERY_ATTEMPTS = 5
# Reasons for which a pending job never starts unless someone steps in.
_STUCK = re.compile(
    r"DependencyNeverSatisfied|Partition(TimeLimit|NodeLimit|Config|Inactive)|BadConstraints|Invalid(Account|QOS)"
    r"|(QOS|Assoc)M(ax|in)\w*Per(Job|Node)\w*|AccountNotAllowed|QOSNotAllowed|MaxMemPerLimit|requeued.held|JobHoldMaxRequeue"
)


class QueuedJob(NamedTuple):
    id: str
    state: str
    reason: str

    @property
    def array_id(self) -> str:
        """The id without the number of an element."""
        return self.id.partition("_")[0]

    @property
    def stuck(self) -> bool:
        return self.state == "PENDING" and _STUCK.search(self.reason) is not None


def sbatch_flags(options: RunOptions) -> list[str]:
    named = {
        "partition": options.slurm_partition,
        "account": options.slurm_account,
        "time": options.slurm_time,
        "mem": options.slurm_mem,
        "cpus-per-task": options.slurm_cpus,
    }
    flags = [f"--{name}={value}" for name, value in named.items() if value is not None]
    return flags + [word for option in options.slurm_option for word in shlex.split(option)]


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise LmshardError("--executor slurm needs sbatch, which is not on the PATH. Run this on a login node.")


def _run(command: Sequence[str], script: str = "", attempts: int = 1) -> str:
    # Inside a job, these describe that job, and would be handed on to the next.
    environment = {
        k: v
        for k, v in os.environ.items()
        if not k.startswith(("SLURM_", "SQUEUE_")) or k.startswith(("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS"))
    }
    for attempt in range(attempts):
        time.sleep(2 * attempt)
        done = subprocess.run(command, input=script, capture_output=True, text=True, env=environment)
        if done.returncode == 0:
            return done.stdout
    raise LmshardError(
        f"{command[0]} failed: {' '.join(done.stderr.split()).rstrip('.')}. Check the --slurm options and the cluster."
    )


def submit(name: str, flags: Sequence[str], logs: Location, log_name: str, command: Sequence[str]) -> str:
    output = f"{str(logs).replace('%', '%%')}/{log_name}"
    script = f"#!/bin/sh\nexec {shlex.join(command)}\n"
    answer = _run(["sbatch", *flags, "--parsable", f"--job-name={name}", f"--output={output}"], script)
    return answer.split()[-1].partition(";")[0]


def live_jobs(name: str) -> list[QueuedJob]:
    """Those of a run, but for the one that this process is."""
    lines = _run(["squeue", "--noheader", "--all", f"--name={name}", "--format=%i|%T|%r"], attempts=_QUERY_ATTEMPTS)
    jobs = [QueuedJob(*line.strip().split("|", 2)) for line in lines.splitlines() if line.count("|") >= 2]
    return [job for job in jobs if job.id != os.environ.get("SLURM_JOB_ID")]


def cancel(name: str, seconds: float = 30) -> None:
    """Cancel a run's jobs, and give them time to leave the queue."""
    deadline = time.monotonic() + seconds
    if ids := sorted({job.array_id for job in live_jobs(name)}):
        subprocess.run(["scancel", *ids], capture_output=True)
        while live_jobs(name) and time.monotonic() < deadline:
            time.sleep(0.25)


def array_limit() -> int:
    config = _run(["scontrol", "show", "config"], attempts=_QUERY_ATTEMPTS)
    limits = re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, limits), default=1000))
