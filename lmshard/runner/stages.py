"""Run a job's stages on any executor, reusing the tasks that an earlier run finished.

A job gets its `Stages` from `driving`, and calls `run` with each stage's work. Results come back in order, whichever
task ends first, so what a job makes does not depend on the executor.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from lmshard.display import Observer
from lmshard.errors import clean
from lmshard.options.commands import CONTINUATION_COMMAND, RunOptions
from lmshard.runner.local import LocalExecutor, usable_cpus
from lmshard.runner.ray import RayExecutor, require_ray
from lmshard.runner.slurm import SlurmExecutor, private_folder, require_slurm
from lmshard.runner.workspace import (
    Completions,
    Executor,
    Receipt,
    SharedInput,
    Task,
    TaskProgress,
    Workspace,
    free_inputs,
    receipts_folder,
    report_seconds,
    run_task,
    running,
)
from lmshard.storage import Location
from lmshard.storage.location import StoreError

R = TypeVar("R")
_STATUS = "status.json"
_SHOW_SECONDS = 0.25
_CLUSTER_WORKERS = 64  # to size units by, when a cluster's size is not given


class Assignment(NamedTuple):
    """What a job wants done. It becomes a task of some stage."""

    work: Struct
    weight: int
    key: str | None = None  # its number in the stage, if None
    frees: Sequence[SharedInput] = ()
    here: bool = False  # must, or had better, run in the driver
    subject: str = ""


class StageStatus(Struct):
    """status.json, for `lmshard status`."""

    stage: str = "plan"
    tasks: int = 0
    keys: list[str] = []  # of the tasks that were left to do
    weight: int = 0  # of those
    began: float = 0
    error: str | None = None

    @classmethod
    def read(cls, folder: Location) -> "StageStatus":
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((folder / _STATUS).read(), type=cls)
        return cls()

    def write(self, folder: Location) -> None:
        (folder / _STATUS).write(msgspec.json.encode(self), durable=False)


class Stages:
    def __init__(
        self, workspace: Workspace, executor: Executor, observer: Observer, workers: int, continuing: bool
    ) -> None:
        self.workspace = workspace
        self.executor = executor
        self.observer = observer
        self.workers = workers
        self._continuing = continuing

    def once(self, name: str, result_type: type[R], compute: Callable[[], R]) -> R:
        """Compute a result in the driver, and keep it: the parts that it came from may be gone on a resume."""
        file = once_file(self.workspace.folder, name)
        if file.exists():
            return msgspec.json.decode(file.read(), type=result_type)
        result = compute()
        file.write(msgspec.json.encode(result))
        return result

    def run(
        self,
        stage: str,
        assignments: Sequence[Assignment],
        result_type: type[R],
        retry: Callable[[R], bool] | None = None,
        prepare: Callable[[], object] | None = None,
    ) -> Generator[R, None, None]:
        """Each assignment's result, in order. Closing the iterator stops the tasks that are left.

        A result of an earlier run for which `retry` holds is made again. `prepare` loads what workers will inherit.
        """
        folder = self.workspace.folder
        tasks = [_task(self.workspace, stage, number, assignment) for number, assignment in enumerate(assignments)]
        results = self._earlier_results(stage, tasks, result_type, retry)
        pending = [task for task in tasks if task.key not in results]
        here = {task.key for task, assignment in zip(tasks, assignments) if assignment.here}
        pace = report_seconds(folder, self._concurrency(len(pending)))
        progress = _StageProgress(folder, stage, tasks, pending, self.observer, pace)
        failed = True
        try:
            if pending:
                progress.begin()
                if prepare and self.executor.shares_memory:
                    prepare()
            with closing(self._completions(pending, here, pace)) as completions:
                for task in tasks:
                    while task.key not in results:
                        if completion := next(completions):
                            ended, data = completion
                            results[ended.key], tokens = _unpack(data, result_type)
                            progress.add(ended, tokens)
                        progress.show_now_and_then()
                    yield results.pop(task.key)
                for _ in completions:  # let the executor wind up
                    pass
            progress.show()
            failed = False
        finally:
            self.observer.end(failed)

    def _concurrency(self, tasks: int) -> int:
        if self.executor.shares_memory:
            return min(tasks, self.workers)
        return tasks  # a cluster may have room for all of them

    def _earlier_results(
        self, stage: str, tasks: list[Task], result_type: type[R], retry: Callable[[R], bool] | None
    ) -> dict[str, R]:
        receipts = receipts_folder(self.workspace.folder, stage)
        receipts.make_folder()
        done = set(receipts.names())
        results = {}

        def reuse(task: Task) -> None:
            result, _ = _unpack(task.receipt_file.read(), result_type)
            if retry and not self._continuing and retry(result):
                task.receipt_file.remove()
            else:
                results[task.key] = result
                free_inputs(task)

        receipts.map_concurrently(reuse, (task for task in tasks if task.key in done))
        return results

    def _completions(self, pending: list[Task], here: set[str], pace: float) -> Completions:
        for task in pending:
            if task.key in here:
                receipt = run_task(task, lambda progress: self.observer.advance(progress.weight, progress.tokens))
                assert receipt is not None
                yield task, receipt
        elsewhere = [msgspec.structs.replace(task, report_seconds=pace) for task in pending if task.key not in here]
        if elsewhere:
            yield from self.executor.run(elsewhere)


def require_executor(options: RunOptions) -> None:
    """Call before anything is read or written."""
    if options.executor == "slurm":
        require_slurm()
    elif options.executor == "ray":
        require_ray()


class Handover(Struct, forbid_unknown_fields=True):
    """What a detached run leaves for its continuation job."""

    command: str
    plan: msgspec.Raw


@contextmanager
def driving(
    workspace: Workspace, options: RunOptions, observer: Observer, command: str, plan: object, continuing: bool
) -> Iterator[Stages]:
    """A detached run hands `command` and `plan` to its continuation job. A failure is noted for `lmshard status`."""
    _note_error(workspace, None)
    folder = workspace.folder
    workers = options.workers or (usable_cpus() if options.executor == "local" else _CLUSTER_WORKERS)
    executor: Executor
    if options.executor == "local":
        executor = LocalExecutor(workers)
    elif options.executor == "ray":
        executor = RayExecutor(options.ray_address, options.workers)
    else:
        continuation = _hand_over(folder, command, plan) if options.detach else None
        executor = SlurmExecutor(folder, options, continuation, fresh=not continuing, warn=observer.warn)
    with closing(executor):
        try:
            yield Stages(workspace, executor, observer, workers, continuing)
        except Exception as error:
            _note_error(workspace, clean(str(error)))
            raise


def _hand_over(folder: Location, command: str, plan: object) -> list[str]:
    """Store the plan, and give the call that takes it up."""
    file = private_folder(folder) / "handover.json"
    file.parent.make_folder()
    file.write(msgspec.json.encode(Handover(command, msgspec.Raw(msgspec.json.encode(plan)))), private=True)
    return ["lmshard.__main__:main", CONTINUATION_COMMAND, str(file)]


def _note_error(workspace: Workspace, error: str | None) -> None:
    with suppress(OSError, StoreError):  # the disk or the store may be what failed
        status = StageStatus.read(workspace.folder)
        status.error = error
        status.write(workspace.folder)


class _StageProgress:
    """How far a stage has got, for the observer and for `lmshard status`."""

    def __init__(
        self, folder: Location, stage: str, tasks: list[Task], pending: list[Task], observer: Observer, pace: float
    ) -> None:
        self._folder = folder
        self._stage = stage
        self._observer = observer
        self._task_count = len(tasks)
        self._pending = {task.key for task in pending}
        self._weight = sum(task.weight for task in tasks)
        self._weight_done = self._weight - sum(task.weight for task in pending)
        self._tokens = 0
        self._shown = 0.0
        self._pace = pace  # the seconds between a task's reports
        self._reports: dict[str, TaskProgress] = {}
        self._reports_due = 0.0

    def begin(self) -> None:
        weight_left = self._weight - self._weight_done
        StageStatus(self._stage, self._task_count, sorted(self._pending), weight_left, time.time()).write(self._folder)
        reused = self._task_count - len(self._pending)
        self._observer.begin(self._stage, self._task_count, reused, self._weight, self._weight_done)

    def add(self, task: Task, tokens: int) -> None:
        self._pending.discard(task.key)
        self._weight_done += task.weight
        self._tokens += tokens

    def show_now_and_then(self) -> None:
        if time.monotonic() - self._shown >= _SHOW_SECONDS:
            self.show()

    def show(self) -> None:
        if time.monotonic() >= self._reports_due:
            self._reports = running(self._folder, self._stage)
            self._reports_due = time.monotonic() + self._pace / 2
        under_way = [found for key, found in self._reports.items() if key in self._pending]
        weight = self._weight_done + sum(progress.weight for progress in under_way)
        tokens = self._tokens + sum(progress.tokens for progress in under_way)
        self._observer.advance(weight, tokens)
        self._shown = time.monotonic()


def once_file(folder: Location, name: str) -> Location:
    """Where `Stages.once` keeps its result."""
    return folder / f"{name}.json"


def _unpack(data: bytes, result_type: type[R]) -> tuple[R, int]:
    """A receipt's result and tokens."""
    receipt = msgspec.json.decode(data, type=Receipt)
    return msgspec.json.decode(receipt.result, type=result_type), receipt.tokens


def _task(workspace: Workspace, stage: str, number: int, assignment: Assignment) -> Task:
    work_type = type(assignment.work)
    return Task(
        folder=str(workspace.folder),
        stage=stage,
        key=assignment.key or str(number),
        work=f"{work_type.__module__}:{work_type.__name__}",
        payload=msgspec.json.encode(assignment.work),
        weight=assignment.weight,
        frees=assignment.frees,
        subject=assignment.subject,
        durable=workspace.is_durable,
    )
