"""Tasks on this machine, in forked workers that share the driver's loaded tokenizer and die with it."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from lmshard.errors import LmshardError
from lmshard.runner.task import Outcomes, Task, run_task

_TICK_SECONDS = 0.25
_INTERRUPTS = {signal.SIGINT, signal.SIGTERM}
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class WorkerDied(LmshardError):
    """Says nothing about the task, which may well succeed another time."""


class LocalExecutor:
    shares_memory = True

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def run(self, tasks: Sequence[Task]) -> Outcomes:
        context, waiting = multiprocessing.get_context("fork"), iter(range(len(tasks)))
        workers: dict[Any, BaseProcess] = {}
        busy: dict[Any, int] = {}

        def hand_out(pipe: Connection) -> None:
            if (number := next(waiting, None)) is not None:
                busy[pipe] = number
                pipe.send(number)

        gc.freeze()  # a collection in a worker would copy every page that it shares with the driver
        try:
            for _ in range(min(self._workers, len(tasks))):
                ours, theirs = context.Pipe()
                worker = context.Process(
                    target=_serve, args=(theirs, [*workers, ours], tasks, os.getpid()), daemon=True
                )
                with _interrupts_held():
                    worker.start()
                    workers[ours] = worker
                theirs.close()
                hand_out(ours)
            while busy:
                ready: list[Any] = wait(list(busy), _TICK_SECONDS)
                if not ready:
                    yield None
                for pipe in ready:
                    task = tasks[busy.pop(pipe)]
                    try:
                        outcome = pipe.recv()
                        hand_out(pipe)
                    except (EOFError, OSError):
                        raise _death(workers[pipe]) from None
                    if isinstance(outcome, Exception):
                        raise outcome
                    yield task, outcome
        finally:
            gc.unfreeze()
            for process in workers.values():
                process.kill()
            for pipe, process in workers.items():
                process.join()
                pipe.close()

    def close(self) -> None:
        """Workers last for one stage, so nothing is left."""


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Until the driver knows of a new worker, and the worker has set its own handlers."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _INTERRUPTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)


def _death(worker: BaseProcess) -> WorkerDied:
    worker.join(5)
    code = worker.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    return WorkerDied(f"A worker {how}. Run the same command again to resume, with fewer --workers if memory ran out.")


def _serve(pipe: Connection, drivers_ends: list[Connection], tasks: Sequence[Task], driver: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _INTERRUPTS)
    for end in drivers_ends:
        end.close()
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if hasattr(libc, "mallopt"):  # reuse each batch's buffers, which glibc would hand back and fault in again
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
    while os.getppid() == driver:
        try:
            task = tasks[pipe.recv()]
        except (EOFError, OSError):
            return
        outcome: Any
        try:
            outcome = run_task(task) or LmshardError(
                f"{task.folder} was removed during the run. Run the command again."
            )
        except LmshardError as error:
            outcome = LmshardError(str(error))
        except MemoryError:
            outcome = WorkerDied("A worker ran out of memory. Run the same command again with fewer --workers.")
        except Exception:
            outcome = RuntimeError(f"task {task.name} failed:\n{traceback.format_exc()}")
        pipe.send(outcome)
