"""Tasks on this machine, in forked workers that share the driver's loaded tokenizer and die with it."""

import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from lmshard.errors import LmshardError
from lmshard.runner.process import INTERRUPTS, end_with_parent, how_it_ended, interrupts_held, keep_freed_memory
from lmshard.runner.task import Completions, Task, run_task
from lmshard.storage.remote.patience import report_outages_to

_TICK_SECONDS = 0.25
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class WorkerDied(LmshardError):
    """Says nothing about the task, which may well succeed another time."""


class LocalExecutor:
    shares_memory = True

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def run(self, tasks: Sequence[Task]) -> Completions:
        context = multiprocessing.get_context("fork")
        waiting = iter(range(len(tasks)))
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
                with interrupts_held():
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
                        raise _death(workers[pipe], task) from None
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


def _death(worker: BaseProcess, task: Task) -> WorkerDied:
    worker.join(5)
    what = f"A worker {how_it_ended(worker.exitcode or 0)}"
    if task.subject:
        what += f" while it read {task.subject}"
    if task.subject and -(worker.exitcode or 0) in _CRASHES:
        return WorkerDied(f"{what}. That file is probably damaged. Fetch it again, or leave it out.")
    return WorkerDied(f"{what}. Run the same command again to resume, with fewer --workers if memory ran out.")


def _serve(pipe: Connection, drivers_ends: list[Connection], tasks: Sequence[Task], driver: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)
    for end in drivers_ends:
        end.close()
    end_with_parent(signal.SIGKILL)
    keep_freed_memory()
    report_outages_to(lambda message: None)  # the driver meets them too
    while os.getppid() == driver:
        try:
            task = tasks[pipe.recv()]
        except (EOFError, OSError):
            return
        pipe.send(_receipt_or_error(task))


def _receipt_or_error(task: Task) -> bytes | Exception:
    """The error is of a type that is sure to cross the pipe."""
    try:
        return run_task(task) or LmshardError(f"{task.folder} was removed during the run. Run the command again.")
    except LmshardError as error:
        return LmshardError(str(error))
    except MemoryError:
        return WorkerDied("A worker ran out of memory. Run the same command again with fewer --workers.")
    except Exception:
        return RuntimeError(f"task {task.name} failed:\n{traceback.format_exc()}")
