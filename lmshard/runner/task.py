"""A task, and the files by which any process on the shared file system knows how it stands.

A task is done when its receipt exists. It writes the receipt last, and frees its inputs only after that, so it may
run twice at once or again later.
"""

import importlib
import os
import socket
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from lmshard.errors import explain
from lmshard.format.atomic import write_file

DONE, RUNNING, FAILED, SCRATCH = "done", "running", "failed", "scratch"
_REPORT_SECONDS = 0.5


class Progress(Struct):
    weight: int = 0  # how much of the task's weight is done
    tokens: int = 0
    host: str = ""


class Receipt(Struct):
    weight: int
    tokens: int
    result: msgspec.Raw


class Task(Struct, frozen=True, gc=False):
    folder: str
    stage: str
    key: str
    work: str  # "module:Class" of a Struct with a method run(report)
    payload: bytes  # that Struct as JSON
    weight: int  # in bytes, roughly
    frees: Sequence[tuple[str, int, int]] = ()  # a file, and the first and last task of this stage to need it

    @property
    def name(self) -> str:
        return f"{self.stage}.{self.key}"

    def path(self, state: str) -> Path:
        return Path(self.folder, DONE, self.stage, self.key) if state == DONE else Path(self.folder, state, self.name)

    def receipt(self) -> bytes | None:
        try:
            return self.path(DONE).read_bytes()
        except FileNotFoundError:
            return None


Listener = Callable[[Progress], None]
Outcomes = Generator[tuple[Task, bytes] | None, None, None]


class Executor(Protocol):
    shares_memory: bool  # whether workers inherit what the driver has loaded

    def run(self, tasks: Sequence[Task]) -> Outcomes:
        """Yield each task with its receipt as it ends, and None now and then. Closing this stops the rest."""

    def close(self) -> None: ...


class Report:
    """How a running task says how far it has got."""

    def __init__(self, task: Task, listener: Listener | None) -> None:
        self._task, self._listener, self._due = task, listener, 0.0
        self.tokens = 0

    def __call__(self, weight: int, tokens: int) -> None:
        self.tokens = tokens
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _REPORT_SECONDS
            progress = Progress(min(weight, self._task.weight), tokens, socket.gethostname())
            scratch = Path(self._task.folder, SCRATCH)
            write_file(self._task.path(RUNNING), msgspec.json.encode(progress), scratch, durable=False)
            if self._listener:
                self._listener(progress)


def run_task(task: Task, listener: Listener | None = None) -> bytes | None:
    """The task's receipt, or None if its job is over."""
    receipt = task.receipt()
    if receipt is None:
        try:
            receipt = _attempt(task, Report(task, listener))
        except Exception as error:
            # A twin may have finished first, and freed what this one was reading.
            receipt = task.receipt()
            if receipt is None and os.path.isdir(os.path.join(task.folder, SCRATCH)):
                raise (explain(error) if isinstance(error, OSError) else error) from None
        finally:
            with suppress(OSError):
                task.path(RUNNING).unlink()
    if receipt is not None:
        free_inputs(task)
    return receipt


def free_inputs(task: Task) -> None:
    done = task.path(DONE).parent
    for name, first, last in task.frees:
        if all((done / str(key)).exists() for key in range(last, first - 1, -1)):
            Path(task.folder, name).unlink(missing_ok=True)


def _attempt(task: Task, report: Report) -> bytes:
    module, _, name = task.work.partition(":")
    work: Any = msgspec.json.decode(task.payload, type=getattr(importlib.import_module(module), name))
    report(0, 0)
    result = msgspec.Raw(msgspec.json.encode(work.run(report)))
    receipt = msgspec.json.encode(Receipt(task.weight, report.tokens, result))
    write_file(task.path(DONE), receipt, Path(task.folder, SCRATCH))
    return receipt


def running(folder: Path, stage: str) -> dict[str, Progress]:
    """The tasks of a stage that have begun and not ended, by key."""
    found = {}
    for path in (folder / RUNNING).glob(f"{stage}.*"):
        with suppress(OSError, msgspec.DecodeError):
            found[path.name.rpartition(".")[2]] = msgspec.json.decode(path.read_bytes(), type=Progress)
    return found
