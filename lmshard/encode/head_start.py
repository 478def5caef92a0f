"""Load the fast engine in a thread. It takes up to seconds and needs no GIL, so a run begins it before all else."""

import threading
from contextlib import suppress
from typing import Any

from lmshard.encode import cache


class FastLoading(threading.Thread):
    tokenizer: Any = None
    error: Exception | None = None

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text
        with suppress(ImportError):  # the thread reports it
            import fastokens  # noqa: F401 (here, since the thread would wait for the GIL at every step)
        self.start()

    def run(self) -> None:
        try:
            import fastokens

            self.tokenizer = fastokens.Tokenizer.from_json_str(self.text)
        except Exception as error:
            self.error = error


_begun: list[FastLoading] = []


def begin(name: str, trust_remote_code: bool) -> None:
    """For the tokenizer that this name stood for last time. Whatever is wrong with the name is reported later."""
    with suppress(OSError, ValueError):
        cache.begin_hub_check(name)
        if found := cache.read(name, trust_remote_code):
            _begun[:] = [FastLoading(found.text)]


def loading_of(text: str) -> FastLoading:
    """The one that was begun, if it is of this tokenizer.json."""
    if _begun:
        begun = _begun.pop()
        if begun.text == text:
            return begun
        begun.join()  # so that no thread is left when the process forks
    return FastLoading(text)
