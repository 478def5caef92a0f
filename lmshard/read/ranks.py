"""Which rank this process is, and the checks that no two processes serve the same samples."""

import os
import socket
import sys
from collections import defaultdict
from contextlib import suppress
from types import ModuleType
from typing import Any

from lmshard.errors import LmshardError, keyword, warn
from lmshard.format.manifest import fingerprint
from lmshard.read.options import whole_number
from lmshard.read.plan_sequence import PlanSequence
from lmshard.read.sequence import SampleSequence

_served: defaultdict[str, list[str]] = defaultdict(list)  # the values that each subject has had here, in turn
_names: dict[str, socket.socket] = {}
_pid = os.getpid()  # kept, to spare each batch a system call
_forked_from_rank = False  # if so, torch.distributed looks started, but its connections are the parent's


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The arguments, else torch.distributed, else RANK and WORLD_SIZE. LOCAL_RANK repeats on every node."""
    distributed = _running_distributed()
    otherwise = ", or set WORLD_SIZE" if world_size is None and not distributed else ""
    if world_size is None:
        world_size = distributed.get_world_size() if distributed else _from_environment("WORLD_SIZE")
    world_size = whole_number("world_size", 1 if world_size is None else world_size)
    if rank is None:
        rank = distributed.get_rank() if distributed else _from_environment("RANK")
        launched = distributed is not None or "WORLD_SIZE" in os.environ
        if world_size == 1 and (launched or rank is None):
            rank = 0  # world_size=1 asks for all the data, on any rank
    if rank is None:
        raise LmshardError(
            f"world_size is {world_size}, and the rank is unknown. Pass rank=, set RANK, or make the loader once "
            "torch.distributed has started."
        )
    rank = whole_number("rank", rank, 0)
    if rank >= world_size:
        raise LmshardError(
            f"{keyword('rank')} {rank} does not fit {keyword('world_size')} {world_size}, since ranks count from 0. "
            f"Pass the run's {keyword('rank')} and {keyword('world_size')}{otherwise}."
        )
    return rank, world_size


def require_same_rank(rank: int | None, taken: tuple[int, int]) -> None:
    """For a loader that was given no world size, and so has `taken` a rank and size from its surroundings."""
    if _running_distributed() and (now := resolve_rank(rank, None)) != taken:
        raise LmshardError(
            f"This loader was made before torch.distributed started, as rank {taken[0]} of {taken[1]}, and this "
            f"process is now rank {now[0]} of {now[1]}. Ranks would repeat each other's batches. Make it afterwards "
            "(in Lightning, in train_dataloader), or pass rank and world_size. world_size=1 reads all the data."
        )


def require_one_worker(batches: object) -> None:
    """Raises if another worker of this DataLoader serves the same `batches`, which is any JSON that identifies them.

    Each worker takes a name for what it serves, and then looks for its siblings' names. Linux's abstract sockets
    make names that need no file, and that end with their process.
    """
    worker = _data_loader_worker()
    if not worker or worker.num_workers == 1:
        return
    base = "\0lmshard-" + fingerprint([os.getppid(), worker.seed - worker.id, batches])
    if base not in _names:
        _names[base] = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        with suppress(OSError):  # this worker's forerunner, in an earlier loop, may still have it
            _names[base].bind(f"{base}-{worker.id}")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        if any(probe.connect_ex(f"{base}-{other}") == 0 for other in range(worker.num_workers) if other != worker.id):
            raise LmshardError(
                f"This loader is used in {worker.num_workers} DataLoader workers, which would serve the same batches. "
                "Loop over lmshard.torch.Loader itself, which reads ahead with no DataLoader, or give the DataLoader "
                "an lmshard.torch.Dataset."
            )


def surroundings() -> tuple[int, bool]:
    """While this stays the same, the checks need not be made again."""
    return _pid, _running_distributed() is not None


def require_same_data(sequence: SampleSequence, world_size: int | None = None, start: object = None) -> None:
    """Ranks that see other data have other orders, and so repeat each other's samples.

    The first rank to serve a run leaves its data's fingerprints in torch.distributed's key-value store, and the others
    compare theirs. Nobody waits, so a rank need not have a loader. Ranks know a run by its options and `start`, and by
    what its datasets were before any append, since each machine may have a copy under another path.
    """
    distributed = _running_distributed()
    if distributed is None or world_size == 1 or _forked_from_rank or _data_loader_worker():
        return
    datasets = [source.dataset for source in sequence.sources]
    contents = fingerprint(sorted(dataset.fingerprint for dataset in datasets))
    identities = [sorted(dataset.fingerprints[0] for dataset in datasets)]
    if world_size in (None, distributed.get_world_size()):  # else a path may well hold each machine's own data
        identities.append(sorted(str(dataset.location) for dataset in datasets))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlasts a restart
    options, names = sequence.options, ", ".join(sequence.names)
    plan = sequence.plan if isinstance(sequence, PlanSequence) else None
    run = [options.split, None if plan else sequence.seq_len, world_size, start, attempt]
    if not all(_agrees(distributed, [identity, options.seed, run], contents) for identity in identities):
        raise LmshardError(
            f"Another rank has other data for {names}, so they would repeat each other's samples. It was appended to "
            "or replaced while the ranks opened it, or a machine has an old copy. Bring all copies up to date, and "
            "start the run again."
        )
    what, order = ("plan", plan.schedule.order) if plan else ("seed", options.seed)
    if options.order and not _agrees(distributed, [contents, run], fingerprint(order)):
        warn(
            f"Another rank reads {names} with another {what}. If they are of one run, they will repeat each other's "
            f"samples: give all ranks the same {what}, and each gets its own share of one order."
        )


def _agrees(distributed: ModuleType, subject: object, value: str) -> bool:
    """With the first rank to speak of `subject`. A process may go on to other values, as long as all ranks do."""
    key = fingerprint(subject)
    if value not in _served[key]:
        _served[key].append(value)
    try:
        store = distributed.distributed_c10d._get_default_store()
        return bool(store.compare_set(f"lmshard/{key}/{_served[key].index(value)}", "", value).decode() == value)
    except (AttributeError, RuntimeError):  # MPI and fake process groups have no such store
        return True


def _data_loader_worker() -> Any:
    data = sys.modules.get("torch.utils.data")
    return data and data.get_worker_info()


def _note_fork() -> None:
    global _pid, _forked_from_rank
    _pid, _forked_from_rank = os.getpid(), _running_distributed() is not None


os.register_at_fork(after_in_child=_note_fork)


def _running_distributed() -> ModuleType | None:
    """torch.distributed, if the program has started it. It is never imported here."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed
    return None


def _from_environment(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not value.isdecimal():
        raise LmshardError(f"The environment variable {name} is {value!r}. Set it to a whole number.")
    return int(value) if value else None
