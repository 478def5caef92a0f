"""The errors and warnings that users are meant to see."""

import errno
import os
import sys
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from types import FrameType


class LmshardError(ValueError):
    """An expected failure. The message names the cause and the remedy."""


class PipeInterrupted(KeyboardInterrupt):
    """Of a run that cannot resume, since its input can be read only once."""


class LmshardWarning(UserWarning):
    """Something was guessed, left out or read twice, and the work went on."""


def warn(message: str) -> None:
    """As a Python warning, at the first line outside lmshard."""
    depth = 1
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("lmshard."):
        frame = frame.f_back
        depth += 1
    warnings.warn(message, LmshardWarning, stacklevel=depth)


def did_you_mean(word: str, known: Iterable[str], likeness: float = 0) -> str:
    """A sentence that offers the known word nearest to a mistyped one."""
    nearest = get_close_matches(word, list(known), n=1, cutoff=likeness)
    return f"Did you mean {nearest[0]!r}?" if nearest else ""


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300].rstrip(".") if lines else type(error).__name__


def explain(error: OSError) -> LmshardError:
    where = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str | bytes | os.PathLike) else ""
    remedy = "Make room on the disk" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Put that right"
    return LmshardError(f"{error.strerror or error}{where}. {remedy}, then run the same command again.")
