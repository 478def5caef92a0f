"""Let a process fork while loaders are at work in it.

A child has only the thread that forked. Whatever another thread was in the middle of would stay half done there, with
its locks held for ever. So a fork waits until every loader is at rest.
"""

import os
import threading
import weakref
from typing import Protocol


class Pausable(Protocol):
    def _pause(self) -> None: ...
    def _resume(self) -> None: ...


_loaders: "weakref.WeakSet[Pausable]" = weakref.WeakSet()
_paused: list[Pausable] = []
_lock = threading.RLock()


def pause_for_forks(loader: Pausable) -> None:
    with _lock:
        _loaders.add(loader)


def _before_fork() -> None:
    _lock.acquire()
    for loader in list(_loaders):
        loader._pause()
        _paused.append(loader)


def _after_fork() -> None:
    while _paused:
        _paused.pop()._resume()
    _lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
