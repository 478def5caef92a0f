"""Run tasks on a Ray cluster, with only a few queued for each CPU at any time."""

import importlib.util
import itertools
import logging
import os
import runpy
import socket
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from lmshard import interpreter
from lmshard.errors import LmshardError, brief
from lmshard.runner.local import usable_cpus
from lmshard.runner.process import configure_libraries
from lmshard.runner.workspace import Completions, Task, run_task
from lmshard.storage.location import Denied

_RETRIES = 3  # after the loss of a worker or a node
_QUEUED_A_CPU = 2


def require_ray() -> Any:
    # Under `uv run`, Ray would send the working folder, corpus and all, to every node. It reads this on import.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray
    except ImportError:
        raise LmshardError("--executor ray needs Ray. Install lmshard's `ray` extra on every node.") from None
    return ray


class RayExecutor:
    shares_memory = False

    def __init__(self, address: str | None, workers: int | None) -> None:
        self._ray = require_ray()
        self._address = address or os.environ.get("RAY_ADDRESS")
        self._workers = workers
        self._connected = False

    def _connect(self) -> None:
        settings: dict[str, Any] = {
            "address": self._address or "local",
            "logging_level": logging.ERROR,
            "log_to_driver": False,
        }
        if "://" not in settings["address"]:  # Ray Client passes on no folder
            settings["job_config"] = _job_config()
        if settings["address"] == "local":
            os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
            settings |= {"include_dashboard": False, "num_cpus": self._workers or usable_cpus()}
        try:
            self._ray.init(**settings)
        except Exception as error:
            raise LmshardError(
                f"Cannot join Ray at {settings['address']} ({brief(error)}). Check --ray-address or RAY_ADDRESS."
            ) from None
        self._connected = True

    def run(self, tasks: Sequence[Task]) -> Completions:
        ray = self._ray
        if not ray.is_initialized():
            self._connect()
        remote = ray.remote(num_cpus=1, max_retries=_RETRIES)(_portable_run())
        waiting = iter(tasks)
        submitted: dict[Any, Task] = {}
        try:
            while True:
                # Asked each time, because a cluster grows and shrinks. Queued tasks are what makes it grow.
                most = self._workers or _QUEUED_A_CPU * max(1, int(ray.cluster_resources().get("CPU", 0)))
                for task in itertools.islice(waiting, max(0, most - len(submitted))):
                    submitted[remote.remote(msgspec.msgpack.encode(task))] = task
                if not submitted:
                    return
                if ray.wait(list(submitted), timeout=0.5)[0]:
                    for reference in ray.wait(list(submitted), num_returns=len(submitted), timeout=0)[0]:
                        task = submitted.pop(reference)
                        yield task, self._receipt(task, reference)
                else:
                    yield None
        finally:
            for reference in submitted:
                ray.cancel(reference, force=True)

    def _receipt(self, task: Task, reference: Any) -> bytes:
        try:
            outcome: bytes | str = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            cause = brief(getattr(error, "cause", None) or error)
            raise LmshardError(
                f"Task {task.description} failed on Ray ({cause}). Check that every node has this lmshard and "
                "enough memory, then run the same command again to resume."
            ) from None
        if isinstance(outcome, str):
            raise LmshardError(outcome)
        return outcome

    def close(self) -> None:
        if self._connected:
            self._ray.shutdown()


def _run(encoded: bytes) -> bytes | str:
    """A receipt, or the message of an expected failure."""
    interpreter.drop_working_folder()  # which an editable install or the node's PYTHONPATH may name
    configure_libraries()
    task = msgspec.msgpack.decode(encoded, type=Task)
    try:
        return (
            run_task(task)
            or f"A Ray worker cannot see {task.folder}. Put OUT in a store, or on a file system that all nodes share."
        )
    except Denied as error:
        return f"On the Ray node {socket.gethostname()}: {error} Each node needs its own."
    except LmshardError as error:
        return str(error)


def _portable_run() -> Callable[[bytes], bytes | str]:
    """Ray sends a nested function by value. So it reaches a worker where lmshard is a clone, and not installed."""
    file = interpreter.__file__

    def run(encoded: bytes) -> bytes | str:
        if importlib.util.find_spec("lmshard") is None:
            runpy.run_path(file)["import_lmshard"]()
        from lmshard.runner.ray import _run  # not as a global, which would be imported before the line above

        return _run(encoded)

    return run


def _job_config() -> Any:
    """Ray would put the driver's working folder first on each worker's path, and has no setting against it."""
    from ray.job_config import JobConfig

    class NoDriverPath(JobConfig):  # type: ignore[misc]
        _py_driver_sys_path = property(lambda self: [], lambda self, folders: None)

    return NoDriverPath()
