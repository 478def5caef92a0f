"""Start and set up lmshard's own processes. A caller's environment and signal handlers are never changed."""

import atexit
import ctypes
import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTS = {signal.SIGINT, signal.SIGTERM}
# Workers are the parallelism. A library's threads in each would overrun the CPUs, and would not survive a fork.
LIBRARY_SETTINGS = {
    "FASTOKENS_BPE_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def become_driver() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's polite end is cleaned up after too
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    configure_libraries()
    keep_freed_memory()
    # Most objects are modules and tokenizers, which last. Searching them for cycles costs a short run 0.1 s.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def configure_libraries() -> None:
    """Call before they are imported."""
    os.environ.update(LIBRARY_SETTINGS)
    # Arrow's own allocator gives each batch's memory back to the kernel, which has to clear it for the next.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


def download_quietly() -> None:
    """For --quiet. The hub's client reads this when it is imported."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


@contextmanager
def interrupts_held() -> Iterator[None]:
    """For starting a child: they wait until the parent knows of it, and until it has set its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def end_with_parent(how: signal.Signals) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, how)


def keep_freed_memory() -> None:
    """Reuse each batch's buffers, which glibc would hand back to the kernel and fault in again."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)
        libc.mallopt(_M_TOP_PAD, 16 << 20)


def how_it_ended(exit_code: int) -> str:
    if exit_code < 0:
        return f"was killed by {signal.Signals(-exit_code).name}"
    return f"exited with status {exit_code}"
