"""The errors and warnings that users are meant to see.

Each passes through `clean`, so a message may quote a URL, a file name or another library's error as it stands.
"""

import errno
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType, TracebackType

# Control characters but for tab and newline, surrogates, and the marks that reorder a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_WEB = r"https?(?::[/\\]+|//)"  # also mistyped, or with the one slash that a Path leaves
_SCHEME = rf"(?:{_WEB}|://|\b(?:s3|gs|az|hf)(?::/|//))"
_USER = r"[^\s/?#:\[]*"
_CLOSING = r"'\"`)\].,:;"  # at the end of a word, these belong to the sentence
_REST = rf"\S*[^\s{_CLOSING}]"
# In this order, each match is replaced by its group. In a store's URL, a bare ? is a wildcard and a bare user is a
# container, so both stay.
_SECRETS = (
    rf"(\S)\?[\w.%&-]+={_REST}",  # ?name=value
    rf"({_SCHEME}){_USER}:(?!\s|:|\d*/)(?:\S*|(?!\d+\b)[^\n/@]*)@",  # user:password@, even with a raw / ? # @ or space
    rf"({_WEB})[^\s/?#]*@",  # token@
    rf"((?:{_WEB}|url: /)[^\s?#]*)[?#]{_REST}",  # any other query or fragment; requests quotes it without the host
    rf"({_SCHEME}){_USER}:(?!\d+\b)[^\s/]*[^\s/{_CLOSING}](?=[{_CLOSING}]*(?:\s|$))",  # a password cut short
)
_spellings: ContextVar[Mapping[str, str]] = ContextVar("spellings")


def safe(text: str) -> str:
    """The text with each character that could control a terminal written as its Python escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0]).strip("'"), text)


def clean(message: str) -> str:
    """The message made safe, and without the credentials, query or fragment of any URL in it."""
    message = safe(message)
    for secret in _SECRETS:
        message = re.sub(secret, r"\1", message, flags=re.IGNORECASE)
    return message


class LmshardError(ValueError):
    """An expected failure. The message names the cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        super().__init__(clean(message))


class ConditionError(LmshardError):
    """A value does not fit the test that --where makes of it."""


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
    warnings.warn(clean(message), LmshardWarning, stacklevel=depth)


def tell(message: str) -> None:
    """On stderr, where progress and warnings go."""
    if sys.stderr:
        print(clean(message), file=sys.stderr, flush=True)


def tell_crash(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """The `sys.excepthook` of lmshard's own processes."""
    import traceback

    tell("".join(traceback.format_exception(kind, error, frames)).rstrip())


def counted(number: int, noun: str) -> str:
    plural = "" if number == 1 else "s"
    return f"{number:,} {noun}{plural}"


def keyword(name: str, value: object = None) -> str:
    """One of the reader's keywords, as the user of this message writes it: split='val', or --split val."""
    spelled = _spellings.get({}).get(name, name)
    if value is None:
        return spelled
    return f"{spelled} {value}" if spelled.startswith("--") else f"{spelled}={value!r}"


@contextmanager
def keywords_spelled(spellings: Mapping[str, str]) -> Iterator[None]:
    """For a caller of the reader whose user has other names for its keywords, such as flags."""
    token = _spellings.set(spellings)
    try:
        yield
    finally:
        _spellings.reset(token)


def did_you_mean(word: str, known: Iterable[str], likeness: float = 0) -> str:
    """A sentence that offers the known word nearest to a mistyped one."""
    from difflib import get_close_matches  # not before `python -m lmshard` has dropped the working folder

    nearest = get_close_matches(word, list(known), n=1, cutoff=likeness)
    return f"Did you mean {nearest[0]!r}?" if nearest else ""


def did_you_mean_path(path: str) -> str:
    """For a local path that does not exist: a space and a sentence that offers one that does, if a name is close."""
    from difflib import get_close_matches

    found = "/" if path.startswith("/") else ""
    try:
        for name in filter(None, path.split("/")):
            if not os.path.exists(os.path.join(found, name)):
                name = get_close_matches(name, os.listdir(found or "."), n=1, cutoff=0.65)[0]
            found = os.path.join(found, name)
    except (OSError, IndexError, ValueError):
        return ""
    return "" if os.path.lexists(path) else f" Did you mean {found}?"


def brief(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return clean(lines[0])[:300].rstrip(".") if lines else type(error).__name__


def explain(error: OSError) -> LmshardError:
    where = f" ({os.fsdecode(error.filename)})" if isinstance(error.filename, str | bytes | os.PathLike) else ""
    remedy = "Make room on the disk" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Put that right"
    return LmshardError(f"{error.strerror or error}{where}. {remedy}, then run the same command again.")
