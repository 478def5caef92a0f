"""A job's work folder and its tasks. All that a resumed run needs is in these files, for any process to read.

A task is done when its receipt exists. It writes the receipt last, and frees its inputs only after that, so it may run
twice at once or again later.
"""

import importlib
import re
import socket
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import msgspec
from msgspec import Struct

from lmshard.errors import LmshardError, explain
from lmshard.storage import Location, locate
from lmshard.storage.location import StoreError, waiting_out_outages
from lmshard.version import __version__

T = TypeVar("T")

# Raise this whenever a task would give another result, or its files change shape. A run resumes only under its own.
WORK_FORMAT = 11
PARTS = "parts"  # what one stage hands to the next
FINISHED = "finished"  # what the job will move into place
RECORD = "job.json"  # without it, nothing in the work folder is resumed
RUN_NAME = re.compile(r"[0-9a-f]{12}")
DONE, RUNNING, FAILED = "done", "running", "failed"
_IN_USE = "in-use"  # a file that goes with the work folder, by which a straggler learns that its job is over
_SHORTEST_REPORT_SECONDS, _LONGEST_REPORT_SECONDS = 0.5, 30
_SHORTEST_REMOTE_REPORT_SECONDS = 3  # a task waits for each, and a store charges for it
_REMOTE_QUIET_SECONDS = 1  # a shorter task makes none there
_REPORTS_A_SECOND = 32  # from all workers together: each is a create and a rename, perhaps on a shared file system
SIGN_OF_LIFE_SECONDS = 4 * _LONGEST_REPORT_SECONDS  # a report that is younger shows that its task is alive


class TaskProgress(Struct):
    weight: int = 0  # how much of the task's weight is done
    tokens: int = 0  # only counted here, to show a rate
    host: str = ""


class Receipt(Struct):
    weight: int
    tokens: int
    result: msgspec.Raw


class SharedInput(NamedTuple):
    """A file below the work folder that tasks `first` to `last` of a stage read. The last of them to end removes it."""

    name: str
    first: int
    last: int


class Task(Struct, frozen=True, gc=False):
    folder: str
    stage: str
    key: str
    work: str  # "module:Class" of a Struct with a method run(report)
    payload: bytes  # that Struct as JSON
    weight: int  # in bytes, roughly
    frees: Sequence[SharedInput] = ()
    subject: str = ""  # the user's files that it reads, for a message if it dies
    report_seconds: float = _SHORTEST_REPORT_SECONDS
    durable: bool = True  # whether its receipt is flushed

    @property
    def name(self) -> str:
        return f"{self.stage}.{self.key}"

    @property
    def description(self) -> str:
        return f"{self.name} (reading {self.subject})" if self.subject else self.name

    @property
    def receipt_file(self) -> Location:
        return receipts_folder(locate(self.folder), self.stage) / self.key

    @property
    def progress_file(self) -> Location:
        return locate(self.folder) / RUNNING / self.name

    def receipt(self) -> bytes | None:
        try:
            return self.receipt_file.read()
        except FileNotFoundError:
            return None


Listener = Callable[[TaskProgress], None]
Completions = Generator[tuple[Task, bytes] | None, None, None]


class Executor(Protocol):
    """Runs tasks somewhere: on this machine, on Ray or on Slurm."""

    shares_memory: bool  # whether workers inherit what the driver has loaded

    def run(self, tasks: Sequence[Task]) -> Completions:
        """Yield each task with its receipt as it ends, and None now and then. Closing this stops the rest."""

    def close(self) -> None: ...


class Report:
    """How a running task says how far it has got."""

    def __init__(self, task: Task, listener: Listener | None) -> None:
        self.tokens = 0
        self._task = task
        self._listener = listener
        self._file = task.progress_file
        self._is_written = False
        self._due = time.monotonic() + _REMOTE_QUIET_SECONDS if self._file.is_remote else 0.0

    def __call__(self, weight: int, tokens: int) -> None:
        self.tokens = tokens
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self._task.report_seconds
        progress = TaskProgress(min(weight, self._task.weight), tokens, socket.gethostname())
        self._is_written = True
        self._file.write(msgspec.json.encode(progress), durable=False)
        if self._listener:
            self._listener(progress)

    def withdraw(self) -> None:
        if self._is_written:
            with suppress(OSError, StoreError):
                self._file.remove()


def report_seconds(folder: Location, concurrency: int) -> float:
    """The time between one task's reports, when so many tasks may be running."""
    shortest = _SHORTEST_REMOTE_REPORT_SECONDS if folder.is_remote else _SHORTEST_REPORT_SECONDS
    return min(_LONGEST_REPORT_SECONDS, max(shortest, concurrency / _REPORTS_A_SECOND))


def receipts_folder(folder: Location, stage: str) -> Location:
    return folder / DONE / stage


@waiting_out_outages()
def run_task(task: Task, listener: Listener | None = None) -> bytes | None:
    """The task's receipt, or None if its job is over."""
    receipt = task.receipt()
    if receipt is None:
        report = Report(task, listener)
        try:
            receipt = _attempt(task, report)
        except StoreError:
            raise
        except Exception as error:
            # Another attempt at this task may have finished first, and freed what this one was reading.
            receipt = task.receipt()
            if receipt is None and (locate(task.folder) / _IN_USE).is_file():
                raise (explain(error) if isinstance(error, OSError) else error) from None
        finally:
            report.withdraw()
    if receipt is not None:
        free_inputs(task)
    return receipt


def free_inputs(task: Task) -> None:
    folder = locate(task.folder)
    receipts = receipts_folder(folder, task.stage)

    def is_free(shared: SharedInput) -> bool:
        if shared.first == shared.last:  # the task itself, which is done
            return True
        if not (folder / shared.name).is_file():  # or resuming would look at every receipt for every task
            return False
        readers = range(shared.last, shared.first - 1, -1)  # the last is the likeliest not to be done
        return all((receipts / str(key)).is_file() for key in readers)

    folder.remove_files(shared.name for shared in task.frees if is_free(shared))


def _attempt(task: Task, report: Report) -> bytes:
    module, _, name = task.work.partition(":")
    work: Any = msgspec.json.decode(task.payload, type=getattr(importlib.import_module(module), name))
    report(0, 0)
    result = msgspec.Raw(msgspec.json.encode(work.run(report)))
    receipt = msgspec.json.encode(Receipt(task.weight, report.tokens, result))
    task.receipt_file.write(receipt, durable=task.durable)
    return receipt


def running(folder: Location, stage: str) -> dict[str, TaskProgress]:
    """The tasks of a stage that have begun and not ended, by key."""

    def progress_of(key: str) -> TaskProgress | None:
        with suppress(OSError, msgspec.DecodeError):  # it may end while we look
            return msgspec.json.decode((folder / RUNNING / f"{stage}.{key}").read(), type=TaskProgress)
        return None

    names = (name.rpartition(".") for name in (folder / RUNNING).names())
    keys = [key for its_stage, _, key in names if its_stage == stage]
    return {key: progress for key, progress in zip(keys, folder.map_concurrently(progress_of, keys)) if progress}


# The job's record, and its folder.


class BadInput(LmshardError):
    """The run stopped on its input. The remedy is to change that or a flag, so the next run may."""


class JobRecord(Struct):
    """job.json: what an unfinished run was asked for, and what it has decided since."""

    version: str
    work_format: int
    run: str  # the folder of this job's tasks: those of a job that was overwritten find theirs gone
    options: dict[str, Any] = {}
    inputs: list[Any] = []
    digest: str | None = None  # of whatever else must be the same on a resume
    settled: dict[str, Any] = {}  # see `Workspace.settle`
    stopped_on_input: bool = False
    boot: str | None = None  # the machine's boot id, while some parts are not flushed
    base: str | None = None  # identifies the finished work that this job adds to

    @classmethod
    def fresh(cls) -> "JobRecord":
        return cls(__version__, WORK_FORMAT, new_run_name())

    @property
    def is_of_this_version(self) -> bool:
        return (self.version, self.work_format) == (__version__, WORK_FORMAT)

    @property
    def may_have_lost_parts(self) -> bool:
        return self.boot not in (None, _boot())


def new_run_name() -> str:
    return uuid.uuid4().hex[:12]


def read_record(work: Location) -> JobRecord | None:
    try:
        return msgspec.json.decode((work / RECORD).read(), type=JobRecord)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except msgspec.DecodeError:
        return JobRecord(version="unknown", work_format=0, run="unknown")


class Workspace:
    """The folder of one job's tasks, and the record beside it."""

    def __init__(self, work: Location, record: JobRecord) -> None:
        self.folder = work / record.run
        self.parts = self.folder / PARTS
        self.finished = self.folder / FINISHED
        self._work = work
        self._record = record

    @contextmanager
    def in_use(self, keep_failures: bool) -> Iterator[None]:
        """Clear away what a dead run left half done, and note how this one ends."""
        self._record.stopped_on_input = False
        self._save()
        self._work.remove_unfinished()
        (self.folder / RUNNING).remove_tree()
        if not keep_failures:
            (self.folder / FAILED).remove_tree()
        for name in (RUNNING, FAILED, DONE, PARTS, FINISHED):
            (self.folder / name).make_folder()
        (self.folder / _IN_USE).write(b"", durable=False)
        try:
            yield
        except BadInput:
            self._record.stopped_on_input = True
            self._save()
            raise
        except KeyboardInterrupt:
            with suppress(OSError):  # a pre-empted job may come back on another machine
                self.flush_parts()
            raise

    def settle(self, name: str, value: T) -> T:
        """`value` the first time, and the same on every resume."""
        if name not in self._record.settled:
            self.revise(name, value)
        return cast(T, self._record.settled[name])

    def revise(self, name: str, value: object) -> None:
        self._record.settled[name] = value
        self._save()

    def rely_on_memory(self) -> bool:
        """Leave parts and receipts unflushed. After a reboot, or on another machine, the job then starts again."""
        self._record.boot = _boot()
        self._save()
        return not self.is_durable

    @property
    def is_durable(self) -> bool:
        return self._record.boot is None

    def flush_parts(self) -> None:
        """Stop relying on this machine's memory."""
        if self.is_durable:
            return
        for folder in self.parts, *(receipts_folder(self.folder, stage) for stage in (self.folder / DONE).names()):
            for name in folder.names():
                (folder / name).flush()
        self._record.boot = None
        self._save()

    def free(self, parts: Iterable[str]) -> None:
        self.parts.remove_files(parts)

    def _save(self) -> None:
        (self._work / RECORD).write(msgspec.json.encode(self._record))


def _boot() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None
