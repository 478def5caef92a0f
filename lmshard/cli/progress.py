"""A progress bar on a terminal, and plain log lines elsewhere."""

import sys
import time
from typing import Any

from lmshard.cli.terminal import duration, safe, short, tell
from lmshard.runner.observer import Observer

_LOG_SECONDS = 10


class Progress(Observer):
    def __init__(self, quiet: bool) -> None:
        self._quiet, self._active = quiet, False
        self._bar: Any = None

    def warn(self, message: str) -> None:
        if self._bar is None:
            tell(f"warning: {message}")
        else:
            self._bar.write(safe(f"warning: {message}"), file=sys.stderr)

    def begin(self, stage: str, tasks: int, reused: int, weight: int, weight_done: int) -> None:
        self._stage, self._weight, self._weight_before, self._active = (
            stage,
            max(1, weight),
            weight_done,
            not self._quiet,
        )
        self._began = self._logged = time.monotonic()
        self._line = ""
        if self._active and (reused or not sys.stderr.isatty()):
            tell(
                f"{stage}: {tasks:,} task{'s' * (tasks != 1)}"
                + f", resuming with {reused:,} done already" * bool(reused)
            )
        if self._active and sys.stderr.isatty():
            from tqdm import tqdm

            tqdm.monitor_interval = 0  # no thread: workers are forked
            layout = "{desc:<9} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
            self._bar = tqdm(
                desc=stage,
                total=self._weight,
                initial=weight_done,
                bar_format=layout,
                smoothing=0,
                dynamic_ncols=True,
                mininterval=0,
                miniters=0,
            )

    def advance(self, weight_done: int, tokens: int) -> None:
        if not self._active:
            return
        now = time.monotonic()
        seconds, gained = max(1e-3, now - self._began), weight_done - self._weight_before
        rate = f"{short(tokens)} tokens, {short(tokens / seconds)} tokens/s" if tokens else ""
        if self._bar is not None:
            self._bar.set_postfix_str(rate, refresh=False)
            self._bar.update(min(weight_done, self._weight) - self._bar.n)
            return
        left = (
            f"{duration((self._weight - weight_done) * seconds / gained)} left"
            if gained > 0 and weight_done < self._weight
            else ""
        )
        self._line = f"{self._stage}: " + ", ".join(
            filter(None, [f"{weight_done / self._weight:.0%} in {duration(seconds)}", rate, left])
        )
        if now - self._logged >= _LOG_SECONDS:
            tell(self._line)
            self._logged, self._line = now, ""

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._active and self._line and sys.exc_info()[0] is None:
            tell(self._line)
        self._bar, self._active = None, False
