"""Run a stage's tasks on any executor, reusing those that an earlier run finished."""

import os
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from lmshard.format.atomic import write_file
from lmshard.runner.observer import Observer
from lmshard.runner.task import DONE, Executor, Outcomes, Receipt, Task, free_inputs, run_task, running
from lmshard.runner.workspace import Workspace

R = TypeVar("R")
STATUS = "status.json"
_LOOK_SECONDS = 0.25


class Step(NamedTuple):
    """A task before it has a place."""

    work: Struct
    weight: int
    key: str | None = None  # its number in the stage, if None
    frees: Sequence[tuple[str, int, int]] = ()
    here: bool = False  # must, or had better, run in the driver


class Status(Struct):
    """status.json, for `lmshard status`."""

    stage: str = "plan"
    tasks: int = 0
    keys: list[str] = []  # of the tasks that were left to do
    weight: int = 0  # of those
    began: float = 0
    error: str | None = None


def read_status(folder: Path) -> Status:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / STATUS).read_bytes(), type=Status)
    return Status()


class Stages:
    def __init__(
        self, workspace: Workspace, executor: Executor, observer: Observer, workers: int, successor: bool
    ) -> None:
        self.workspace, self.executor, self.observer, self.workers = workspace, executor, observer, workers
        self._successor = successor

    def once(self, name: str, kind: type[R], compute: Callable[[], R]) -> R:
        """For the driver's own conclusions, which outlive the parts that they were drawn from."""
        path = self.workspace.folder / f"{name}.json"
        if path.exists():
            return msgspec.json.decode(path.read_bytes(), type=kind)
        result = compute()
        write_file(path, msgspec.json.encode(result), self.workspace.scratch)
        return result

    def run(
        self,
        stage: str,
        steps: Sequence[Step],
        kind: type[R],
        retry: Callable[[R], bool] | None = None,
        prepare: Callable[[], object] | None = None,
    ) -> Generator[R, None, None]:
        """Each step's result, in order. Closing the iterator stops the steps that are left.

        A result of an earlier run for which `retry` holds is made again. `prepare` loads what workers will inherit.
        """
        folder = self.workspace.folder
        tasks = [_task(str(folder), stage, number, step) for number, step in enumerate(steps)]
        (folder / DONE / stage).mkdir(exist_ok=True)
        present = set(os.listdir(folder / DONE / stage))
        results: dict[str, R] = {}

        def accept(task: Task, data: bytes) -> int:
            receipt = msgspec.json.decode(data, type=Receipt)
            results[task.key] = msgspec.json.decode(receipt.result, type=kind)
            return receipt.tokens

        for task in tasks:
            if task.key in present:
                accept(task, task.path(DONE).read_bytes())
                if retry and not self._successor and retry(results[task.key]):
                    del results[task.key]
                    task.path(DONE).unlink()
                else:
                    free_inputs(task)
        pending = [(task, step.here) for task, step in zip(tasks, steps) if task.key not in results]
        total, left = sum(task.weight for task in tasks), sum(task.weight for task, _ in pending)
        if pending:
            status = Status(stage, len(tasks), [task.key for task, _ in pending], left, time.time())
            write_file(folder / STATUS, msgspec.json.encode(status), self.workspace.scratch, durable=False)
            self.observer.begin(stage, len(tasks), len(results), total, total - left)
            if prepare and self.executor.shares_memory:
                prepare()
        weight, tokens, looked = total - left, 0, 0.0
        try:
            with closing(self._outcomes(pending)) as outcomes:
                for task in tasks:
                    while task.key not in results:
                        if outcome := next(outcomes):
                            tokens, weight = tokens + accept(*outcome), weight + outcome[0].weight
                        if time.monotonic() - looked >= _LOOK_SECONDS:
                            partial = [p for key, p in running(folder, stage).items() if key not in results]
                            self.observer.advance(
                                weight + sum(p.weight for p in partial), tokens + sum(p.tokens for p in partial)
                            )
                            looked = time.monotonic()
                    yield results.pop(task.key)
                for _ in outcomes:  # let the executor wind up
                    pass
                self.observer.advance(weight, tokens)
        finally:
            self.observer.end()

    def _outcomes(self, pending: list[tuple[Task, bool]]) -> Outcomes:
        for task in (task for task, here in pending if here):
            receipt = run_task(task, lambda progress: self.observer.advance(progress.weight, progress.tokens))
            assert receipt is not None
            yield task, receipt
        if elsewhere := [task for task, here in pending if not here]:
            yield from self.executor.run(elsewhere)


def _task(folder: str, stage: str, number: int, step: Step) -> Task:
    work: Any = type(step.work)
    name = f"{work.__module__}:{work.__name__}"
    return Task(folder, stage, step.key or str(number), name, msgspec.json.encode(step.work), step.weight, step.frees)
