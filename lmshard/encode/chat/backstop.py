"""A limit on a template's CPU time, for slow work that the budget does not count, such as sorting in a loop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lmshard.encode.chat.budget import Budget, Runaway

SECONDS = 10
_STEPS_A_SECOND = 100_000  # a long conversation may take more steps, and so gets more time
_TICK_SECONDS = 1.0
_STUCK_SECONDS = 120


@contextmanager
def backstop(budget: Budget) -> Iterator[None]:
    """Interrupt any one rendering in this block that takes too long. Only the main thread can be interrupted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    rendering = ticks = 0

    def tick(*_: object) -> None:
        nonlocal rendering, ticks
        # Python cannot interrupt one operation in C. If that keeps this handler from running, SIGPROF ends the process.
        signal.setitimer(signal.ITIMER_PROF, _STUCK_SECONDS)
        ticks = ticks + 1 if budget.running and budget.renderings == rendering else 0
        rendering = budget.renderings
        if ticks * _TICK_SECONDS < SECONDS:
            return
        budget.measure()
        seconds = SECONDS + budget.added_steps // _STEPS_A_SECOND
        if ticks * _TICK_SECONDS >= seconds:
            raise Runaway(f"takes over {seconds:,} s of CPU time")

    handler = signal.signal(signal.SIGVTALRM, tick)
    stuck_timer = signal.setitimer(signal.ITIMER_PROF, _STUCK_SECONDS)
    tick_timer = signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *tick_timer)
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, *stuck_timer)
