"""Tells which trainer is calling, where its habits would otherwise lose data in silence. None is imported here."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType


def called_by_hugging_face_trainer() -> bool:
    return any(frame.f_globals.get("__name__") == "transformers.trainer" for frame in _callers())


class LightningFetcher:
    """Lightning draws a batch ahead from a loader that has no length, and no hook tells the loader so."""

    def __init__(self, fetcher: object) -> None:
        self._fetcher = weakref.ref(fetcher)

    @classmethod
    def that_is_calling(cls) -> "LightningFetcher | None":
        for frame in _callers():
            if frame.f_globals.get("__name__") in (
                "lightning.pytorch.loops.fetchers",
                "pytorch_lightning.loops.fetchers",
            ):
                return cls(frame.f_locals["self"])
        return None

    @property
    def draws_ahead(self) -> bool:
        fetcher = self._fetcher()
        return hasattr(fetcher, "batches") and getattr(fetcher, "length", 0) is None


def batches_lightning_has_counted() -> int:
    """Of the epoch that it is resuming. It ends an epoch by this count, whatever the size of those batches was."""
    for frame in _callers():
        if frame.f_globals.get("__name__", "").endswith((".pytorch.loops.fit_loop", "_lightning.loops.fit_loop")):
            with suppress(AttributeError, KeyError):
                loop = frame.f_locals["self"]
                return int(loop.epoch_loop.batch_progress.current.processed) if loop.restarted_mid_epoch else 0
    return 0


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back
