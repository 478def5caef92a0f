"""Forked processes that call one function. They share what their parent has loaded, and die with it."""

import gc
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Generic, TypeVar

from lmshard.errors import LmshardError, explain
from lmshard.runner.process import INTERRUPTS, end_with_parent, how_it_ended, interrupts_held, keep_freed_memory
from lmshard.storage.remote.patience import report_outages_to

A = TypeVar("A")
R = TypeVar("R")
_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class WorkerDied(LmshardError):
    """Says nothing about the work, which may well succeed another time."""


class Pool(Generic[A, R]):
    """A worker is started when there is work and none is idle. Only arguments and results are pickled."""

    def __init__(self, function: Callable[[A], R], most_workers: int, subject_of: Callable[[A], str]) -> None:
        """`subject_of` names the user's files that a call reads, for a message if it dies."""
        self._function = function
        self._most_workers = most_workers
        self._subject_of = subject_of
        self._workers: dict[Any, BaseProcess] = {}  # by our end of the pipe
        self._busy: dict[Any, A] = {}
        gc.freeze()  # a collection in a worker would copy every page that it shares with its parent

    @property
    def is_busy(self) -> bool:
        return bool(self._busy)

    @property
    def has_room(self) -> bool:
        return len(self._busy) < self._most_workers

    def submit(self, argument: A) -> None:
        """Call only if there is room."""
        idle = [pipe for pipe in self._workers if pipe not in self._busy]
        pipe = idle[0] if idle else self._start_worker()
        self._busy[pipe] = argument
        try:
            pipe.send(argument)
        except OSError:
            raise self._death(pipe, argument) from None

    def finished(self, patience: float | None = None) -> Iterator[tuple[A, R]]:
        """The calls that have ended, after waiting so many seconds for the first. Raises what a call raised."""
        ready: list[Any] = wait(list(self._busy), patience)
        for pipe in ready:
            argument = self._busy.pop(pipe)
            try:
                outcome = pipe.recv()
            except (EOFError, OSError):
                raise self._death(pipe, argument) from None
            if isinstance(outcome, Exception):
                raise outcome
            yield argument, outcome

    def close(self) -> None:
        gc.unfreeze()
        for worker in self._workers.values():
            worker.kill()
        for pipe, worker in self._workers.items():
            worker.join()
            pipe.close()

    def _start_worker(self) -> Connection:
        context = multiprocessing.get_context("fork")
        ours, theirs = context.Pipe()
        arguments = (theirs, [*self._workers, ours], self._function, os.getpid())
        worker = context.Process(target=_serve, args=arguments, daemon=True)
        with interrupts_held():
            worker.start()
            self._workers[ours] = worker
        theirs.close()
        return ours

    def _death(self, pipe: Connection, argument: A) -> WorkerDied:
        worker, subject = self._workers[pipe], self._subject_of(argument)
        worker.join(5)
        what = f"A worker {how_it_ended(worker.exitcode or 0)}"
        if subject:
            what += f" while it read {subject}"
        if subject and -(worker.exitcode or 0) in _CRASHES:
            return WorkerDied(f"{what}. That file is probably damaged. Fetch it again, or leave it out.")
        return WorkerDied(f"{what}. Run the same command again to resume, with fewer --workers if memory ran out.")


def _serve(pipe: Connection, parents_ends: list[Connection], function: Callable[[Any], object], parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the driver to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, INTERRUPTS)
    for end in parents_ends:
        end.close()
    end_with_parent(signal.SIGKILL)
    keep_freed_memory()
    report_outages_to(lambda message: None)  # the driver meets them too
    multiprocessing.current_process().daemon = False  # or it could have no pool of its own
    while os.getppid() == parent:
        try:
            argument = pipe.recv()
        except (EOFError, OSError):
            return
        pipe.send(_result_or_error(function, argument))


def _result_or_error(function: Callable[[Any], object], argument: object) -> object:
    """The error is of a type that is sure to cross the pipe."""
    try:
        return function(argument)
    except LmshardError as error:
        return LmshardError(str(error))
    except OSError as error:
        return explain(error)
    except MemoryError:
        return WorkerDied("A worker ran out of memory. Run the same command again with fewer --workers.")
    except Exception:
        return RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
