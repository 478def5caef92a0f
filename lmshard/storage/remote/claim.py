"""One driver at a time on a folder in a store.

A claim is an object that is created only if there is none. Its holder's courier rewrites it every few seconds, and
removes it when the holder ends, however that happens. If the whole machine dies, the object stops changing. A second
run watches it, so no two clocks are compared.
"""

import os
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lmshard.errors import LmshardError
from lmshard.storage.lock import LOCK
from lmshard.storage.remote.address import root_and_key
from lmshard.storage.remote.line import held_claims
from lmshard.storage.remote.patience import Denied, StoreError, outage_seconds, report, waiting_out_outages
from lmshard.storage.remote.reply import ask
from lmshard.storage.remote.wire import CLAIM_BEAT_SECONDS, CLAIM_LAPSE_SECONDS, Errand, HeldClaim, Holder

_LOOK_SECONDS = 0.5
_SURELY_DEAD_SECONDS = 3600  # beyond any difference of clocks that a store accepts


@contextmanager
def claimed(folder: str, patience: float) -> Iterator[None]:
    root, key = root_and_key(f"{folder}/{LOCK}")
    claim = HeldClaim(root, key, f"{socket.gethostname()}, process {os.getpid()} ({uuid.uuid4().hex})")
    try:
        _take(claim, folder, patience)
    except Denied as error:
        raise Denied(f"{error} This command must write there.") from None
    held_claims.add(claim)
    try:
        with waiting_out_outages():
            yield
    finally:
        held_claims.discard(claim)
        with suppress(StoreError):  # it lapses then
            ask(Errand(root, "release", key, (claim.owner,))).wait()


def _take(claim: HeldClaim, folder: str, patience: float) -> None:
    deadline = time.monotonic() + patience
    watched: str | None = None  # the version of the other's claim
    lapsed: str | None = None
    looks = 0  # that found it unchanged. They count in place of seconds, which would pass in an outage too.
    while True:
        holder: Holder | None = ask(Errand(claim.root, "claim", claim.key, (claim.owner, lapsed))).value()
        if holder is None:
            return
        who = holder.owner.rpartition(" (")[0]
        if watched not in (None, holder.info.version) and time.monotonic() >= deadline:
            raise LmshardError(
                f"Another run is already writing to {folder} ({who}). Wait for it, or choose another -o."
            )
        looks = looks + 1 if holder.info.version == watched else 0
        watched = holder.info.version
        if looks * _LOOK_SECONDS == 2 * CLAIM_BEAT_SECONDS:
            report(
                f"The run that claimed {folder} ({who}) shows no sign of life. Its claim lapses in "
                f"{CLAIM_LAPSE_SECONDS - looks * _LOOK_SECONDS:.0f} s, and this run then goes on."
            )
        is_old = time.time() - holder.info.modified > _SURELY_DEAD_SECONDS + outage_seconds()
        lapsed = watched if is_old or looks * _LOOK_SECONDS >= CLAIM_LAPSE_SECONDS else None
        time.sleep(_LOOK_SECONDS)
