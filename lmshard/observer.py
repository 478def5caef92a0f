"""How a job speaks to whoever started it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Observer:
    """Hears nothing. display/progress.py has one that does."""

    def warn(self, message: str) -> None:
        """Something that the user should know of, though the job goes on."""

    def begin(self, stage: str, tasks: int, reused: int, weight: int, weight_done: int) -> None:
        """A stage begins, with `reused` of its tasks finished by an earlier run."""

    def advance(self, weight_done: int, tokens: int) -> None:
        """`tokens` counts those of this run alone."""

    def end(self, failed: bool) -> None:
        """The stage is over."""

    @contextmanager
    def stage(self, name: str, tasks: int, tokens: int) -> Iterator[Callable[[int], None]]:
        """A whole stage that goes once through so many tokens. Call what it yields with each count that is done."""
        done = 0

        def add(count: int) -> None:
            nonlocal done
            done += count
            self.advance(done, done)

        self.begin(name, tasks, 0, tokens, 0)
        try:
            yield add
        finally:
            self.end(failed=done < tokens)
