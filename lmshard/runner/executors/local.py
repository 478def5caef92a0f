"""Tasks on this machine, in forked workers that share the driver's loaded tokenizer."""

from collections import deque
from collections.abc import Sequence
from contextlib import closing

from lmshard.errors import LmshardError
from lmshard.runner.pool import Pool
from lmshard.runner.task import Completions, Task, run_task

_TICK_SECONDS = 0.25


class LocalExecutor:
    shares_memory = True

    def __init__(self, workers: int) -> None:
        self._workers = workers

    def run(self, tasks: Sequence[Task]) -> Completions:
        waiting = deque(range(len(tasks)))
        pool: Pool[int, bytes] = Pool(lambda at: _receipt(tasks[at]), self._workers, lambda at: tasks[at].subject)

        def hand_out() -> None:
            while waiting and pool.has_room:
                pool.submit(waiting.popleft())

        with closing(pool):
            hand_out()
            while pool.is_busy:
                for number, receipt in pool.finished(_TICK_SECONDS):
                    hand_out()
                    yield tasks[number], receipt
                yield None

    def close(self) -> None:
        """Workers last for one stage, so nothing is left."""


def _receipt(task: Task) -> bytes:
    receipt = run_task(task)
    if receipt is None:
        raise LmshardError(f"{task.folder} was removed during the run. Run the command again.")
    return receipt
