"""Let go of maps when the process has too many."""

import os
import threading
import weakref
from collections import deque
from typing import NamedTuple, Protocol

# Linux allows 65,530 maps, and page tables grow to 0.2% of the bytes mapped.
_MAX_MAPS = 16_384
_MAX_MAPPED_BYTES = 256 << 30
_MOST_COUNTED_BYTES = 4 << 30  # of one file, or a huge one would never stay mapped


class MapOwner(Protocol):
    def let_go(self, number: int) -> None: ...


class _Mapped(NamedTuple):
    owner: "weakref.ref[MapOwner]"
    number: int
    size: int


class _MapBudget:
    """The first to go are the maps that their owners can do without. Among equals, the oldest goes."""

    def __init__(self) -> None:
        self._optional: deque[_Mapped] = deque()
        self._needed: deque[_Mapped] = deque()
        self._bytes = 0
        self._has_orphans = False
        self._lock = threading.Lock()
        release = self._lock.release
        os.register_at_fork(before=self._lock.acquire, after_in_parent=release, after_in_child=release)

    def add(self, owner: MapOwner, number: int, size: int, is_optional: bool) -> None:
        mapped = _Mapped(weakref.ref(owner, self._note_orphans), number, min(size, _MOST_COUNTED_BYTES))
        with self._lock:
            if self._has_orphans:
                self._forget_orphans()
            (self._optional if is_optional else self._needed).append(mapped)
            self._bytes += mapped.size
            while len(self._optional) + len(self._needed) > _MAX_MAPS or self._bytes > _MAX_MAPPED_BYTES:
                oldest = (self._optional or self._needed).popleft()
                self._bytes -= oldest.size
                if (its_owner := oldest.owner()) is not None:
                    its_owner.let_go(oldest.number)

    def _note_orphans(self, _: object) -> None:
        """The collector may call this while the lock is held."""
        self._has_orphans = True

    def _forget_orphans(self) -> None:
        self._has_orphans = False
        self._optional = deque(mapped for mapped in self._optional if mapped.owner() is not None)
        self._needed = deque(mapped for mapped in self._needed if mapped.owner() is not None)
        self._bytes = sum(mapped.size for mapped in (*self._optional, *self._needed))


budget = _MapBudget()
