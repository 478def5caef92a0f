"""Run tasks as Slurm job arrays.

A round is one array, each element of which works through some tasks. When no job of a round is left, whatever has no
receipt goes into the next. With --detach, a continuation job follows each round and takes the driver's place, because a
stage's tasks are known only when the stage before it has ended. A watchdog job then looks after the waiting jobs.

All jobs of a run share a name, so no list of ids can go stale, and sacct is not needed.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from lmshard.errors import LmshardError, tell
from lmshard.interpreter import python_command
from lmshard.options.commands import RunOptions
from lmshard.runner.local import LocalExecutor, WorkerDied, usable_cpus
from lmshard.runner.process import configure_libraries
from lmshard.runner.workspace import FAILED, RUNNING, Completions, Task, receipts_folder
from lmshard.storage import Location, locate

_ATTEMPTS = 3
_ELEMENT_WEIGHT = 4 << 30  # a minute's work or so: an element pays for a queue slot and for loading the tokenizer
_FEWEST_ELEMENTS = 4
_LONGEST_POLL_SECONDS = 30
_FULL_QUEUE_MINUTES = 15  # to wait for room for one element
_RELEASES = 2  # of one job that failed to launch
_WATCHDOG_SECONDS = 600
_NO_ROOM_SECONDS = 60
_ROUNDS = "rounds.json"
_CLUSTERS = re.compile(r"(?:-M|--clusters?(?:=|$))(.*)")
_OUTAGE_SECONDS = 900  # a failover takes 120 by default, and a restart with a long queue takes longer
_LONGEST_PAUSE_SECONDS = 30
_CANCEL_SECONDS = 30
_USUAL_ARRAY_LIMIT = 1000
_OUTAGE = re.compile(
    r"Unable to contact slurm|timed out|standby mode|Zero Bytes|Connection (refused|reset)|Communication \w+ failure"
    r"|Unexpected (message|missing socket)|temporarily|problem talking to the database",
    re.IGNORECASE,
)
_SUBMIT_LIMIT = re.compile(r"\w*(Max|Grp)SubmitJob\w*")
# These describe the job that this process is, or would narrow what a command acts on. The last is set for lmshard's
# own processes, and would break a site's wrapper that imports from its own folder.
_NOT_HANDED_ON = ("SLURM_", "SQUEUE_", "SCANCEL_", "PYTHONSAFEPATH")
_HANDED_ON = ("SLURM_CONF", "SLURM_JWT")


class Detached(Exception):
    """Slurm carries on from here."""

    def __init__(self, jobs: list[str]) -> None:
        self.jobs = jobs


class SlurmExecutor:
    shares_memory = False

    def __init__(
        self,
        folder: Location,
        options: RunOptions,
        continuation: Sequence[str] | None,
        fresh: bool,
        warn: Callable[[str], None],
    ) -> None:
        """With a `continuation` to call, `run` detaches. A `fresh` run forgets earlier failures."""
        self._folder = folder
        self._files = private_folder(folder)
        self._flags = _sbatch_flags(options)
        self._cpus = options.slurm_cpus or 1
        self._concurrency = options.slurm_concurrency
        if options.workers and not self._concurrency:
            self._concurrency = max(1, options.workers // self._cpus)
        self._array_size = options.slurm_array_size
        self._continuation = continuation
        self._warn = warn
        self._files.make_folder()
        self._rounds = Rounds(cluster=_clusters_asked_for(self._flags)) if fresh else Rounds.read(folder)
        self._slurm = Slurm(_job_name(folder), self._rounds.cluster, warn, options_untested=fresh)
        self._monitor = _Monitor(self._slurm, warn, releases={})
        if not fresh:
            with suppress(NoAnswer):  # one that is left ends by itself
                _cancel_watchdogs(self._slurm)

    def run(self, tasks: Sequence[Task]) -> Completions:
        pending = {task.name: task for task in tasks}
        try:
            while pending:
                self._count_failures(pending)
                jobs = self._submit_when_there_is_room(list(pending.values()))
                if self._continuation:
                    time.sleep(1)  # for the scheduler to give its reasons
                    with suppress(NoAnswer):
                        self._monitor.check()
                    raise Detached(jobs)
                yield from self._watch(pending)
        except (Detached, NoAnswer):  # an outage says nothing against the jobs, whose work the next run keeps
            raise
        except BaseException:
            self._cancel()
            raise

    def close(self) -> None:
        """`run` cancels its own jobs, unless it detaches."""

    def _cancel(self) -> None:
        slurm = Slurm(self._slurm.name, self._slurm.cluster, self._warn, timeout=0)  # Ctrl-C must not wait for long
        try:
            slurm.cancel_all()
        except NoAnswer:
            if not self._rounds.job:  # nothing was submitted, perhaps for a cluster that does not exist
                return
            command = shlex.join([*_on_cluster("scancel", slurm.cluster), f"--name={slurm.name}"])
            self._warn(f"Slurm gives no answer, so the run's jobs may go on. End them with `{command}`.")

    def _count_failures(self, pending: dict[str, Task]) -> None:
        """Count one against the task at which each element stopped. One that ran out of time gets further next time."""
        self._raise_failure()
        rounds = self._rounds
        for element, names in enumerate(rounds.elements):
            if name := next((name for name in names if name in pending), None):
                logs = rounds.failures.setdefault(name, [])
                logs.append(f"{self._files}/{rounds.job}_{element}.log")
                if len(logs) >= _ATTEMPTS:
                    self._save()
                    raise _keeps_failing(pending[name].description, logs[-1])
        (self._folder / RUNNING).remove_files((self._folder / RUNNING).names())

    def _raise_failure(self) -> None:
        """An element has met an expected failure, which another attempt would only repeat."""
        if names := (self._folder / FAILED).names():
            raise LmshardError((self._folder / FAILED / min(names)).read().decode())

    def _element_count(self, tasks: list[Task]) -> int:
        weight = sum(task.weight for task in tasks)
        wanted = max(self._concurrency or _FEWEST_ELEMENTS, weight // (_ELEMENT_WEIGHT * self._cpus))
        limits = [-(-len(tasks) // self._cpus), self._slurm.array_limit(), self._array_size, self._rounds.array_size]
        return min(wanted, *filter(None, limits))

    def _submit_when_there_is_room(self, tasks: list[Task]) -> list[str]:
        count = self._element_count(tasks)
        for minute in range(_FULL_QUEUE_MINUTES):
            try:
                return self._submit_what_fits(tasks, count)
            except QueueFull as full:
                if minute == 0:
                    self._warn(
                        f"Slurm's limit on queued jobs ({full.limit}) leaves no room. "
                        f"Trying again for up to {_FULL_QUEUE_MINUTES} minutes."
                    )
                time.sleep(60)
        return self._submit_what_fits(tasks, count)

    def _submit_what_fits(self, tasks: list[Task], count: int) -> list[str]:
        """sbatch does not say what the limit is, and the user's other jobs count towards it. So try smaller arrays."""
        limit = None
        while True:
            try:
                jobs = self._submit_round(tasks, count)
                break
            except QueueFull as full:
                self._slurm.cancel_all()  # the array may have left no room for the jobs that follow it
                if count == 1:
                    raise
                limit, count = full.limit, count * 3 // 4
        if limit:
            self._rounds.array_size = count
            self._save()
            self._warn(
                f"Slurm limits the number of queued jobs ({limit}), so this run's arrays are cut to {count:,}. "
                f"Pass --slurm-array-size {count} to begin there."
            )
        return jobs

    def _submit_round(self, tasks: list[Task], count: int) -> list[str]:
        """The ids of the array, and of the continuation job if there is one."""
        elements = [tasks[len(tasks) * n // count : len(tasks) * (n + 1) // count] for n in range(count)]
        for number, element in enumerate(elements):
            (self._files / f"{number}.tasks").write(msgspec.msgpack.encode(element), durable=False, private=True)
        array = f"--array=0-{count - 1}" + (f"%{self._concurrency}" if self._concurrency else "")
        call = ["lmshard.runner.slurm:run_element", str(self._files)]
        self._save()  # where to look for the array, should this process die before sbatch answers
        job = self._slurm.submit([*self._flags, array], self._files, "%A_%a.log", call)
        self._rounds.job = job
        self._rounds.cluster = self._slurm.cluster
        self._rounds.elements = [[task.name for task in element] for element in elements]
        self._save()
        if not self._continuation:
            return [job]
        # Not afterok: that would wait for ever behind a failed element.
        flags = [*self._flags, f"--dependency=afterany:{job}"]
        following = self._slurm.submit(flags, self._files, "driver-%j.log", self._continuation)
        try:
            Watchdog(str(self._folder), job, self._flags).schedule(self._slurm)
        except QueueFull:
            if count > 1:  # an array that cannot shrink does without
                raise
        return [job, following]

    def _save(self) -> None:
        self._rounds.write(self._folder)

    def _watch(self, pending: dict[str, Task]) -> Completions:
        began, asked, live = time.monotonic(), 0.0, True
        first = next(iter(pending.values()))
        while live:
            # The controller is shared with everyone: ask less often as the wait grows.
            pause = min(_LONGEST_POLL_SECONDS, 0.25 + (time.monotonic() - began) / 30)
            time.sleep(min(pause, 2))
            if time.monotonic() - asked >= pause or not pending:
                asked, live = time.monotonic(), bool(self._monitor.check())
            for key in receipts_folder(self._folder, first.stage).names():
                if (task := pending.get(f"{first.stage}.{key}")) and (receipt := task.receipt()):
                    del pending[task.name]
                    yield task, receipt
            self._raise_failure()
            yield None


def _keeps_failing(task: str, log: str) -> LmshardError:
    if not locate(log).exists():
        return LmshardError(
            f"Task {task} failed {_ATTEMPTS} times on Slurm, and its last job left no log at {log}. Check that the "
            "nodes can start jobs (`sinfo -R`) and can write there; the same command resumes."
        )
    return LmshardError(
        f"Task {task} failed {_ATTEMPTS} times on Slurm. Its log is {log}. "
        "If it ran out of time or memory, raise --slurm-time or --slurm-mem; the same command resumes."
    )


def run_element(folder: str) -> None:
    """The program that one element of a job array runs."""
    configure_libraries()
    element = os.environ["SLURM_ARRAY_TASK_ID"]
    tasks = msgspec.msgpack.decode((locate(folder) / f"{element}.tasks").read(), type=list[Task])
    try:
        for outcome in LocalExecutor(usable_cpus()).run(tasks):
            if outcome:
                print("done", outcome[0].name, flush=True)
    except WorkerDied as error:  # worth another attempt
        sys.exit(str(error))
    except LmshardError as error:
        (locate(tasks[0].folder) / FAILED / element).write(str(error).encode())
        sys.exit(str(error))


# What the user has asked of sbatch.


def _sbatch_flags(options: RunOptions) -> list[str]:
    named = {
        "partition": options.slurm_partition,
        "account": options.slurm_account,
        "time": options.slurm_time,
        "mem": options.slurm_mem,
        "cpus-per-task": options.slurm_cpus,
    }
    flags = [f"--{name}={value}" for name, value in named.items() if value is not None]
    return flags + [word for option in options.slurm_option for word in shlex.split(option)]


def _clusters_asked_for(flags: Sequence[str]) -> str:
    """The value of --clusters: a name, several with commas, "all", or "" for this machine's own cluster."""
    clusters = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS") or ""
    for flag, following in zip(flags, [*flags[1:], ""]):
        if match := _CLUSTERS.fullmatch(flag):
            clusters = match[1] or following
    return clusters


# What Slurm's reasons for a waiting job mean for a run. An unknown one gets a warning.


Outlook = Literal["ordinary", "failed launch", "may clear", "never"]


class Meaning(NamedTuple):
    outlook: Outlook
    advice: str  # "" for ordinary queueing


# The first that matches decides. Newer releases of Slurm write underscores for spaces.
_MEANINGS: list[tuple[str, Outlook, str]] = [
    (  # Free text that ends in the site's own names, so it goes first. It is said of an account, a QOS or a group.
        r"use.this.partition|InvalidQOS|NotAllowed|ReservationDeleted|DependencyNeverSatisfied",
        "never",
        "Check --slurm-account, --slurm-partition and --slurm-option.",
    ),
    (
        r"requeued.held|JobHoldMaxRequeue",
        "failed launch",
        "A node could not start it. Unless lmshard releases it soon, use `scontrol release`.",
    ),
    (
        r"(QOS|Assoc)Min",
        "never",
        "It asks for less than the site's minimum. Raise --slurm-cpus or --slurm-mem, or choose a partition or QOS "
        "for CPU jobs.",
    ),
    (
        r"PartitionTimeLimit|Max\w*(Wall|Minutes)\w*PerJob",
        "never",
        "It asks for more time than the site allows. Lower --slurm-time, or choose another partition or QOS.",
    ),
    (
        r"(QOS|Assoc)Max\w*Per(Job|Node)|MaxMemPerLimit|PartitionConfig|BadConstraints",
        "never",
        "It asks for more than the site allows or has. Lower --slurm-cpus or --slurm-mem, or check --slurm-option.",
    ),
    (
        r"PartitionNodeLimit|Partition(Down|Inactive)|ReqNodeNotAvail|Nodes.required.for.job|NodeDown",
        "may clear",
        "Its nodes may be down, drained or reserved. See `sinfo`; another --slurm-partition may start sooner.",
    ),
    (r"JobHeld|held.state", "may clear", "Someone has held it. It starts after `scontrol release`."),
    (
        r"InvalidAccount|Grp\w*(?<!Run)Minutes|GrpWall",
        "may clear",
        "The account may be out of hours, or unknown to the controller. Ask the site, or change --slurm-account.",
    ),
    (  # Others are ahead of it, or the user's running jobs have reached a limit.
        r"^(None|Priority|Resources|Dependency|BeginTime|Licenses|Reservation|Cleaning|Prolog|SchedDefer|Waiting\w+"
        r"|JobArrayTaskLimit|(QOS|Assoc|Max)\w+)?$",
        "ordinary",
        "",
    ),
]
_UNKNOWN = Meaning("may clear", "If that does not clear, see `scontrol show job`, and check the --slurm options.")


def meaning_of(reason: str) -> Meaning:
    for pattern, outlook, advice in _MEANINGS:
        if re.search(pattern, reason):
            return Meaning(outlook, advice)
    return _UNKNOWN


# Slurm's own commands.


class NoAnswer(LmshardError):
    """The controller gives no answer, so nothing is known of the jobs."""


class QueueFull(LmshardError):
    """sbatch has refused for a limit on the number of queued jobs."""

    def __init__(self, limit: str) -> None:
        super().__init__(
            f"Slurm's limit on queued jobs ({limit}) leaves no room for this run, which needs one job, or three with "
            "--detach. Run the same command again when some of your other jobs have ended."
        )
        self.limit = limit


class QueuedJob(NamedTuple):
    id: str
    state: str
    reason: str
    cluster: str = ""

    @property
    def array_id(self) -> str:
        """The id without the number of an element."""
        return self.id.partition("_")[0]

    @property
    def in_array(self) -> bool:
        return "_" in self.id

    @property
    def meaning(self) -> Meaning:
        return meaning_of(self.reason if self.state == "PENDING" else "")

    @property
    def is_this_process(self) -> bool:
        on_this_cluster = not self.cluster or self.cluster == os.environ.get("SLURM_CLUSTER_NAME")
        return on_this_cluster and self.id == os.environ.get("SLURM_JOB_ID")


def require_slurm() -> None:
    if not shutil.which("sbatch"):
        raise LmshardError("--executor slurm needs sbatch, which is not on the PATH. Run this on a login node.")


def _on_cluster(program: str, cluster: str) -> list[str]:
    return [program, f"--clusters={cluster}"] if cluster else [program]


class Slurm:
    """The jobs of one name. Commands are tried again through an outage of up to `timeout` seconds."""

    def __init__(
        self,
        name: str,
        cluster: str,
        warn: Callable[[str], None],
        timeout: float = _OUTAGE_SECONDS,
        options_untested: bool = False,
    ) -> None:
        """With `options_untested`, a query may fail for a wrong option. After a submission, a failure is an outage."""
        self.name = name
        self.cluster = cluster  # as --clusters takes it; after a submission, the one that sbatch chose
        self._timeout = timeout
        self._options_untested = options_untested
        self._warn = warn

    def submit(self, flags: Sequence[str], logs: Location, log_name: str, call: Sequence[str]) -> str:
        """The new job's id. `call` is a "module:function" and its arguments."""
        output = f"{str(logs).replace('%', '%%')}/{log_name}"
        command, variables = python_command(*call)
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        script = f"#!/bin/sh\nexport {exports}\nexec {shlex.join(command)}\n"
        sbatch, *where = _on_cluster("sbatch", self.cluster)  # after the user's flags, since the last one counts
        arguments = [sbatch, *flags, *where, "--parsable", f"--job-name={self.name}", f"--output={output}"]
        earlier = self._submitted(self._outage())
        outage = self._outage()
        while True:
            try:
                job, _, cluster = _run(arguments, script).split()[-1].partition(";")
                break
            except NoAnswer as error:
                outage.wait(error)
            # sbatch may have lost only the answer, and the controller has the job.
            if taken := self._submitted(outage) - earlier:
                job, cluster = min(taken)
                break
        if outage.began is not None:  # an attempt that was given up may have arrived late
            for duplicate, its_cluster in self._submitted(outage) - earlier:
                if duplicate != job:
                    _try([*_on_cluster("scancel", its_cluster), duplicate])
        self.cluster = cluster or self.cluster
        self._options_untested = False
        return job

    def live_jobs(self, each_element: bool = False) -> list[QueuedJob]:
        """All but this process's own job. Unless `each_element`, waiting elements share an entry."""
        jobs = self._queue(["--array"] if each_element else [], self._outage())
        return [job for job in jobs if not job.is_this_process]

    def release(self, job: QueuedJob) -> None:
        _try([*_on_cluster("scontrol", job.cluster), "release", job.id])

    def cancel(self, job: QueuedJob) -> None:
        _try([*_on_cluster("scancel", job.cluster), job.id])

    def cancel_all(self) -> None:
        """Waits a while for the jobs to leave the queue."""
        deadline = time.monotonic() + _CANCEL_SECONDS
        for command in cancel_commands(self.live_jobs()):
            _try(command)
        while self.live_jobs() and time.monotonic() < deadline:
            time.sleep(0.25)

    def array_limit(self) -> int:
        limits = []
        for cluster in self.cluster.split(","):
            if cluster != "all":  # scontrol asks one cluster at a time
                config = self._ask([*_on_cluster("scontrol", cluster), "show", "config"], self._outage())
                limits += re.findall(r"(?:MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config)
        return max(1, min(map(int, limits), default=_USUAL_ARRAY_LIMIT))

    def _outage(self) -> "_Outage":
        return _Outage(self._timeout, self._warn)

    def _submitted(self, outage: "_Outage") -> set[tuple[str, str]]:
        """The id and cluster of each job, also of those that have ended in the last minutes."""
        return {(job.array_id, job.cluster) for job in self._queue(["--states=all"], outage)}

    def _queue(self, flags: Sequence[str], outage: "_Outage") -> list[QueuedJob]:
        # With the header, because only then does squeue say which cluster each job is on.
        command = [*_on_cluster("squeue", self.cluster), "--all", f"--name={self.name}", "--format=%i|%T|%r", *flags]
        return list(_parse_queue(self._ask(command, outage), self.cluster))

    def _ask(self, command: Sequence[str], outage: "_Outage") -> str:
        while True:
            try:
                return _run(command)
            except LmshardError as error:
                if self._options_untested and not isinstance(error, NoAnswer):
                    raise
                outage.wait(error)


def cancel_commands(jobs: Sequence[QueuedJob]) -> list[list[str]]:
    commands = []
    for cluster in sorted({job.cluster for job in jobs}):
        ids = sorted({job.array_id for job in jobs if job.cluster == cluster})
        commands.append([*_on_cluster("scancel", cluster), *ids])
    return commands


class _Outage:
    def __init__(self, timeout: float, warn: Callable[[str], None]) -> None:
        self.began: float | None = None
        self._timeout = timeout
        self._warn = warn
        self._pause = 1

    def wait(self, error: LmshardError) -> None:
        """Until the next attempt is due."""
        if self.began is None:
            self.began = time.monotonic()
            if self._timeout:
                self._warn(f"Slurm gives no answer. Trying again for up to {self._timeout / 60:.0f} minutes. {error}")
        if time.monotonic() - self.began >= self._timeout:
            raise NoAnswer(f"Slurm gives no answer. {error} Then run the same command again.")
        time.sleep(self._pause)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)


def _parse_queue(text: str, cluster: str) -> Iterator[QueuedJob]:
    for line in map(str.strip, text.splitlines()):
        if line.startswith("CLUSTER:"):
            cluster = line.removeprefix("CLUSTER:").strip()
        elif line[:1].isdigit() and line.count("|") >= 2:
            job, state, reason = line.split("|", 2)
            yield QueuedJob(job, state, reason, cluster)


def _try(command: Sequence[str]) -> None:
    """For a command whose effect the next look at the queue will show."""
    with suppress(LmshardError):
        _run(command)


def _run(command: Sequence[str], script: str = "") -> str:
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_HANDED_ON) or not name.startswith(_NOT_HANDED_ON)
    }
    done = subprocess.run(command, input=script, capture_output=True, text=True, errors="replace", env=environment)
    if done.returncode == 0:
        return done.stdout
    said = " ".join((done.stderr or done.stdout).split()).rstrip(".")
    if limit := _SUBMIT_LIMIT.search(said):
        raise QueueFull(limit[0])
    if _OUTAGE.search(said):
        raise NoAnswer(f"{command[0]} failed: {said}. Check the controller with `scontrol ping`.")
    meaning = meaning_of(said)
    advice = meaning.advice if meaning.advice and meaning != _UNKNOWN else "Check the --slurm options and the cluster."
    raise LmshardError(f"{command[0]} failed: {said}. {advice}")


# What a run has given to Slurm, as a continuation job, `lmshard status` or a second run finds it.


class Rounds(Struct):
    job: str = ""  # the latest array
    elements: list[list[str]] = []  # the names of its tasks
    failures: dict[str, list[str]] = {}  # the logs of the elements that ended at this task
    cluster: str = ""  # for --clusters
    array_size: int | None = None  # that a limit on queued jobs has forced

    @classmethod
    def read(cls, folder: Location) -> "Rounds":
        try:
            return msgspec.json.decode((_slurm_folder(folder) / _ROUNDS).read(), type=cls)
        except FileNotFoundError:
            return cls()

    def write(self, folder: Location) -> None:
        (_slurm_folder(folder) / _ROUNDS).write(msgspec.json.encode(self))


def _slurm_folder(folder: Location) -> Location:
    return folder / "slurm"


def private_folder(folder: Location) -> Location:
    """For logs, which Slurm writes only to files, and for tasks, whose inputs' URLs may hold secrets."""
    return locate(f"~/.lmshard/slurm/{folder.name}") if folder.is_remote else _slurm_folder(folder)


def _job_name(folder: Location) -> str:
    return f"lmshard-{folder.name}"


def live_jobs(folder: Location) -> list[QueuedJob] | None:
    """The Slurm jobs of the run in `folder`. None if it has used Slurm and this machine has no squeue."""
    if not _slurm_folder(folder).is_folder():
        return []
    if not shutil.which("squeue"):
        return None
    return Slurm(_job_name(folder), Rounds.read(folder).cluster, warn=tell, timeout=0).live_jobs()


def failed_tasks(folder: Location, stage: str, done: set[str]) -> list[dict[str, str | int]]:
    """Those of a stage that have failed on Slurm and are not done yet."""
    return [
        {"task": name, "attempts": len(logs), "log": logs[-1]}
        for name, logs in Rounds.read(folder).failures.items()
        if name.rpartition(".")[0] == stage and name.rpartition(".")[2] not in done
    ]


# Look after a run's waiting jobs, so that trouble with one never costs the others.


class _Monitor:
    def __init__(self, slurm: Slurm, warn: Callable[[str], None], releases: dict[str, int]) -> None:
        """`releases` counts them by job, and is kept up to date."""
        self._slurm = slurm
        self._warn = warn
        self._releases = releases
        self._warned: set[str] = set()

    def check(self) -> list[QueuedJob]:
        """The jobs that are in the queue and may yet run."""
        jobs = self._slurm.live_jobs()
        if any(job.meaning.outlook == "failed launch" for job in jobs):
            jobs = self._slurm.live_jobs(each_element=True)
        # A job that may use several partitions shows one's reason, though another is taking its elements.
        some_element_runs = any(job.in_array and job.state == "RUNNING" for job in jobs)
        runnable = []
        for job in jobs:
            outlook, advice = job.meaning
            if outlook == "never" and not some_element_runs:
                raise LmshardError(f"Slurm will never start job {job.id} ({job.reason}). {advice}")
            if outlook == "may clear" and advice not in self._warned:
                self._warned.add(advice)
                self._warn(f"Slurm job {job.id} is waiting ({job.reason}), and the run waits for it. {advice}")
            if outlook != "failed launch" or self._unblock(job):
                runnable.append(job)
        return runnable

    def _unblock(self, job: QueuedJob) -> bool:
        """False for a job that stays held."""
        count = self._releases.get(job.id, 0)
        self._releases[job.id] = count + 1
        if count < _RELEASES:
            if count == 0:
                self._warn(f"Slurm could not start job {job.id} ({job.reason}). Releasing it to try again.")
            self._slurm.release(job)
            return True
        if not job.in_array:  # nothing would replace a detached run's driver
            return False
        if count == _RELEASES:
            self._warn(f"Slurm still cannot start job {job.id}. Cancelling it: its tasks go into the next array.")
        self._slurm.cancel(job)
        return True


class Watchdog(Struct):
    """A short job that monitors a detached round now and then, since no driver is watching it.

    An element that is held after a failed launch would keep the continuation job waiting for ever. `--no-requeue` is no
    way out: Slurm 22.05 then leaves that element RUNNING, with no process behind it.
    """

    folder: str  # the run's
    array: str
    flags: list[str]
    releases: dict[str, int] = {}

    def schedule(self, slurm: Slurm) -> None:
        call = [f"{__name__}:run_watchdog", msgspec.json.encode(self).decode()]
        flags = [*self.flags, f"--begin=now+{_WATCHDOG_SECONDS}"]
        slurm.submit(flags, private_folder(locate(self.folder)), "watchdog-%j.log", call)

    def run(self) -> None:
        folder = locate(self.folder)
        slurm = Slurm(_job_name(folder), Rounds.read(folder).cluster, tell)
        monitor = _Monitor(slurm, tell, self.releases)
        while Rounds.read(folder).job == self.array and monitor.check():
            try:
                self.schedule(slurm)
                return
            except QueueFull:  # so stay, and be the next watchdog too
                time.sleep(_NO_ROOM_SECONDS)


def _cancel_watchdogs(slurm: Slurm) -> None:
    """For a continuation job, whose round has ended."""
    for job in slurm.live_jobs():
        if job.state == "PENDING" and not job.in_array:
            slurm.cancel(job)


def run_watchdog(watchdog: str) -> None:
    try:
        msgspec.json.decode(watchdog, type=Watchdog).run()
    except LmshardError as error:
        sys.exit(str(error))
