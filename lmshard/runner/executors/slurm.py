"""Tasks as Slurm job arrays.

A round is one array, each element of which works through a run of tasks. When no job of a round is left, whatever has
no receipt goes into the next. Detached, a round is followed by a job that takes the driver's place, because a stage's
tasks are known only when the stage before it has ended.
"""

import shutil
import sys
import time
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from lmshard.errors import LmshardError
from lmshard.options.commands import RunOptions
from lmshard.runner.executors import slurm_client as slurm
from lmshard.runner.task import FAILED, RUNNING, Completions, Task, receipts_folder
from lmshard.storage import Location

ATTEMPTS = 3
_ROUNDS = "rounds.json"
_ELEMENT_WEIGHT = 4 << 30  # a minute's work or so: an element pays for a queue slot and for loading the tokenizer
_FEWEST_ELEMENTS = 4
_LONGEST_POLL_SECONDS = 30


class Detached(Exception):
    """Slurm carries on from here."""

    def __init__(self, jobs: list[str]) -> None:
        self.jobs = jobs


class _Rounds(Struct):
    job: str = ""
    elements: list[list[str]] = []
    strikes: dict[str, list[str]] = {}  # the logs of the elements that ended at this task


def job_name(folder: Location) -> str:
    return f"lmshard-{folder.name}"


def live_jobs(folder: Location) -> list[slurm.QueuedJob] | None:
    """The Slurm jobs of the run in `folder`. None if it has used Slurm and this machine cannot ask."""
    if not (folder / "slurm").is_folder():
        return []
    return slurm.live_jobs(job_name(folder)) if shutil.which("squeue") else None


def failed_tasks(folder: Location, stage: str, done: set[str]) -> list[dict[str, str | int]]:
    """Those of a stage that have failed on Slurm and are not done yet."""
    try:
        rounds = msgspec.json.decode((folder / "slurm" / _ROUNDS).read(), type=_Rounds)
    except FileNotFoundError:
        return []
    return [
        {"task": name, "attempts": len(logs), "log": logs[-1]}
        for name, logs in rounds.strikes.items()
        if name.rpartition(".")[0] == stage and name.rpartition(".")[2] not in done
    ]


class SlurmExecutor:
    shares_memory = False

    def __init__(self, folder: Location, options: RunOptions, successor: Sequence[str] | None, fresh: bool) -> None:
        """With a `successor` command, `run` detaches. A `fresh` run forgets the failures of earlier ones."""
        self._folder = folder
        self._files = folder / "slurm"
        self._name = job_name(folder)
        self._flags = slurm.sbatch_flags(options)
        self._cpus = options.slurm_cpus or 1
        self._concurrency = options.slurm_concurrency
        if options.workers and not self._concurrency:
            self._concurrency = max(1, options.workers // self._cpus)
        self._successor = successor
        self._files.make_folder()
        self._state = self._files / _ROUNDS
        self._rounds = _Rounds() if fresh else msgspec.json.decode(self._state.read(), type=_Rounds)

    def run(self, tasks: Sequence[Task]) -> Completions:
        pending = {task.name: task for task in tasks}
        try:
            while pending:
                self._judge_round(pending)
                self._submit(list(pending.values()))
                if self._successor:
                    self._detach(self._successor)
                yield from self._watch(pending)
        except Detached:
            raise
        except BaseException:
            slurm.cancel(self._name)
            raise

    def close(self) -> None:
        """`run` leaves no job behind, unless it was to."""

    def _judge_round(self, pending: dict[str, Task]) -> None:
        """Blame the task at which each element stopped. An element that only ran out of time stops further on."""
        self._raise_failure()
        rounds = self._rounds
        for element, names in enumerate(rounds.elements):
            if name := next((name for name in names if name in pending), None):
                logs = rounds.strikes.setdefault(name, [])
                logs.append(f"{self._files}/{rounds.job}_{element}.log")
                if len(logs) >= ATTEMPTS:
                    self._save()
                    raise LmshardError(
                        f"Task {name} failed {ATTEMPTS} times on Slurm. Its log is {logs[-1]}. "
                        "If it ran out of time or memory, raise --slurm-time or --slurm-mem; the same command resumes."
                    )
        for name in (self._folder / RUNNING).names():
            (self._folder / RUNNING / name).remove()

    def _raise_failure(self) -> None:
        """An element has met an expected failure, which another attempt would only repeat."""
        if failures := (self._folder / FAILED).names():
            raise LmshardError((self._folder / FAILED / min(failures)).read().decode())

    def _submit(self, tasks: list[Task]) -> None:
        cpus = self._cpus
        weight = sum(task.weight for task in tasks)
        wanted = max(self._concurrency or _FEWEST_ELEMENTS, weight // (_ELEMENT_WEIGHT * cpus))
        count = min(wanted, -(-len(tasks) // cpus), slurm.array_limit())
        elements = [tasks[len(tasks) * n // count : len(tasks) * (n + 1) // count] for n in range(count)]
        for number, element in enumerate(elements):
            (self._files / f"{number}.tasks").write(msgspec.msgpack.encode(element), durable=False, private=True)
        array = f"--array=0-{count - 1}" + (f"%{self._concurrency}" if self._concurrency else "")
        command = [sys.executable, "-m", "lmshard.runner.executors.slurm_element", str(self._files)]
        self._rounds.job = slurm.submit(self._name, [*self._flags, array], self._files, "%A_%a.log", command)
        self._rounds.elements = [[task.name for task in element] for element in elements]
        self._save()

    def _save(self) -> None:
        self._state.write(msgspec.json.encode(self._rounds))

    def _detach(self, successor: Sequence[str]) -> None:
        # Not afterok: that would wait for ever behind a failed element.
        flags = [*self._flags, f"--dependency=afterany:{self._rounds.job}"]
        following = slurm.submit(self._name, flags, self._files, "driver-%j.log", successor)
        time.sleep(1)  # for the scheduler to give its reasons
        self._live()
        raise Detached([self._rounds.job, following])

    def _live(self) -> bool:
        jobs = slurm.live_jobs(self._name)
        if stuck := next((job for job in jobs if job.stuck), None):
            raise LmshardError(f"Slurm will never start job {stuck.id} ({stuck.reason}). Check the --slurm options.")
        return bool(jobs)

    def _watch(self, pending: dict[str, Task]) -> Completions:
        began, asked, live = time.monotonic(), 0.0, True
        first = next(iter(pending.values()))
        while live:
            # The controller is shared with everyone: ask less often as the wait grows.
            pause = min(_LONGEST_POLL_SECONDS, 0.25 + (time.monotonic() - began) / 30)
            time.sleep(min(pause, 2))
            if time.monotonic() - asked >= pause or not pending:
                asked, live = time.monotonic(), self._live()
            for key in receipts_folder(self._folder, first.stage).names():
                if (task := pending.get(f"{first.stage}.{key}")) and (receipt := task.receipt()):
                    del pending[task.name]
                    yield task, receipt
            self._raise_failure()
            yield None
