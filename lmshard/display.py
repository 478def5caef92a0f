"""Progress and warnings on stderr, and the wording of counts, sizes and times.

A job tells an `Observer` of its stages. `ProgressDisplay` is the one that shows them.
"""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from lmshard.errors import counted, safe, tell

_LOG_SECONDS = 10
_BAR_LAYOUT = "{desc:<21} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
# What each stage does, in words. A stage's own name is for files and for `--json`.
_ACTIVITIES = {
    # tokenize
    "copy": "copying the input",
    "plan": "planning",
    "identify": "recognizing files",
    "digest": "reading validation",
    "encode": "tokenizing",
    "encode-val": "tokenizing validation",
    "sample": "choosing validation",
    "copies": "counting copies",
    "shuffle": "shuffling",
    "assemble": "writing shards",
    # select and annotate
    "scan": "choosing documents",
    "scan-val": "taking validation",
    "draw": "sampling",
    "table": "reading the table",
    "fields": "writing fields",
    # pack
    "check": "checking the dataset",
    "count": "counting exclusions",
    "write": "writing output",
    # find, export and verify
    "sort": "sorting the index",
    "search": "searching",
    "export": "exporting",
    "verify": "verifying",
}
# --dedup has these three stages in each of its rounds, whatever the round is called.
_DEDUP_STEPS = {"hash": "hashing documents", "compare": "finding copies", "filter": "removing copies"}


class Observer:
    """How a job reports to whoever started it. This base class ignores every event."""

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


def tell_warning(message: str) -> None:
    tell(f"warning: {message}")


def by_reason(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason.replace('_', ' ')}" for reason, count in counts.items())


def table(heading: str, rows: Iterable[tuple[str, str]]) -> list[str]:
    lines = [heading] + [f"  {name:<10} {text}" for name, text in rows]
    return [safe(line) for line in lines]


def short(number: float, unit: str = "") -> str:
    """1234567 as 1.23M, or with the unit "B" as 1.23 MB."""
    prefixes = ("", "k", "M", "G" if unit else "B", "T")
    for power in range(len(prefixes)):
        if number < 999.5 * 1000**power:  # anything larger would round to four digits
            break
    space = " " if unit else ""
    return f"{number / 1000**power:.3g}{space}{prefixes[power]}{unit}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    if minutes:
        return f"{minutes}m {rest:02}s"
    return f"{seconds:.1f}s"


def activity(stage: str) -> str:
    """A stage in words. One that has none keeps its name."""
    if stage in _ACTIVITIES:
        return _ACTIVITIES[stage]
    name, _, step = stage.rpartition("-")
    if step in _DEDUP_STEPS:
        return _DEDUP_STEPS[step]
    if stage.startswith("draw-"):  # which has rounds for each part
        return _ACTIVITIES["draw"]
    if name in _ACTIVITIES and step.isdecimal():  # passes are numbered from 0, and most runs have only one
        return _ACTIVITIES[name] if step == "0" else f"{_ACTIVITIES[name]}, pass {int(step) + 1}"
    return stage


class ProgressDisplay(Observer):
    """A progress bar on a terminal or in a notebook, and plain log lines elsewhere."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._shown: _Bar | _Log | None = None

    def warn(self, message: str) -> None:
        with self.paused():
            tell_warning(message)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """So that something else can be written to stderr."""
        if isinstance(self._shown, _Bar):
            self._shown.clear()
        yield

    def begin(self, stage: str, tasks: int, reused: int, weight: int, weight_done: int) -> None:
        if self._quiet or sys.stderr is None:
            return
        in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
        redraws = in_notebook or sys.stderr.isatty()
        doing = activity(stage)
        opening = f"{doing}: {counted(tasks, 'task')}"
        if reused:
            tell(f"{opening}, resuming with {reused:,} done already")
        elif not redraws:
            tell(opening)
        self._began = time.monotonic()
        self._shown = (_Bar if redraws else _Log)(doing, max(1, weight), weight_done)

    def advance(self, weight_done: int, tokens: int) -> None:
        if self._shown:
            seconds = max(1e-3, time.monotonic() - self._began)
            rate = f"{short(tokens)} tokens, {short(tokens / seconds)} tokens/s" if tokens else ""
            self._shown.update(weight_done, seconds, rate)

    def end(self, failed: bool) -> None:
        if self._shown:
            self._shown.close(failed)
        self._shown = None


class _Bar:
    def __init__(self, doing: str, weight: int, weight_done: int) -> None:
        from tqdm import tqdm

        class Unmonitored(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # which starts no thread: workers are forked

        self._bar: Any = Unmonitored(
            desc=doing,
            total=weight,
            initial=weight_done,
            bar_format=_BAR_LAYOUT,
            smoothing=0,
            dynamic_ncols=True,
            mininterval=0,
            miniters=0,
        )

    def update(self, weight_done: int, seconds: float, rate: str) -> None:
        self._bar.set_postfix_str(rate, refresh=False)
        self._bar.update(min(weight_done, self._bar.total) - self._bar.n)

    def clear(self) -> None:
        """Until the next update."""
        self._bar.clear()

    def close(self, failed: bool) -> None:
        self._bar.close()


class _Log:
    def __init__(self, doing: str, weight: int, weight_done: int) -> None:
        self._doing = doing
        self._weight = weight
        self._weight_before = weight_done
        self._logged_at = 0.0
        self._unlogged = ""

    def update(self, weight_done: int, seconds: float, rate: str) -> None:
        phrases = [f"{weight_done / self._weight:.0%} in {duration(seconds)}"]
        if rate:
            phrases.append(rate)
        gained = weight_done - self._weight_before
        if gained > 0 and weight_done < self._weight:
            phrases.append(f"{duration((self._weight - weight_done) * seconds / gained)} left")
        self._unlogged = f"{self._doing}: {', '.join(phrases)}"
        if seconds - self._logged_at >= _LOG_SECONDS:
            tell(self._unlogged)
            self._logged_at = seconds
            self._unlogged = ""

    def close(self, failed: bool) -> None:
        if self._unlogged and not failed:
            tell(self._unlogged)
