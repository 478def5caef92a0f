"""Which rank this process is."""

import os
import sys
from types import ModuleType

from lmshard.errors import LmshardError
from lmshard.read.options import whole_number


def resolve_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The arguments, else torch.distributed, else RANK and WORLD_SIZE. LOCAL_RANK repeats on every node."""
    distributed = _running_distributed()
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
        raise LmshardError(f"rank {rank} does not fit world_size {world_size}. Pass both, or set RANK and WORLD_SIZE.")
    return rank, world_size


def distributed_world_size() -> int:
    distributed = _running_distributed()
    return int(distributed.get_world_size()) if distributed else 1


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
