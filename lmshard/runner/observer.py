"""How a job speaks to whoever started it."""


class Observer:
    """Hears nothing. The command line has one that does."""

    def warn(self, message: str) -> None:
        """Something that the user should know of, though the job goes on."""

    def begin(self, stage: str, tasks: int, reused: int, weight: int, weight_done: int) -> None:
        """A stage begins, with `reused` of its tasks finished by an earlier run."""

    def advance(self, weight_done: int, tokens: int) -> None:
        """`tokens` counts those of this run alone."""

    def end(self) -> None:
        """The stage is over, for whatever reason."""
