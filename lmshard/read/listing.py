"""Find a dataset's shards, and fail at the start if one is missing or cut short."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.manifest import Manifest, fingerprint
from lmshard.format.mapping import RESTORE, map_array, read_header

# Past this, every rank asking for every size would swamp a shared file system. Shards are checked when mapped too.
_MAX_SIZE_CHECKS = 20_000
_HEADER_BYTES = 128  # what numpy writes for a plain array


class Shard(NamedTuple):
    number: int
    path: str
    tokens: int
    padding: int = 0
    documents: int = 0


def listed_shards(root: Path, manifest: Manifest) -> list[Shard]:
    folders = manifest["shards"][0]["checksums"] if manifest["shards"] else ()
    for folder in folders:
        present = set(os.listdir(root / folder)) if (root / folder).is_dir() else set()
        for entry in manifest["shards"]:
            name = layout.shard_file(folder, entry["number"], entry["tokens"])
            if name[len(folder) + 1 :] not in present:
                raise LmshardError(f"{root / name} is missing. {RESTORE}")
    shards = [
        Shard(
            entry["number"],
            f"{root}/{layout.shard_file(layout.SHARDS, entry['number'], entry['tokens'])}",
            entry["tokens"],
            entry["padding"],
            entry["documents"],
        )
        for entry in manifest["shards"]
    ]
    _check_sizes(shards, np.dtype(manifest["dtype"]))
    return shards


def bare_shards(root: Path) -> tuple[list[Shard], np.dtype[Any], str]:
    """The shards, type and fingerprint of a folder that has no manifest."""
    shards = sorted(
        Shard(int(match[1]), f"{root}/{name}", int(match[2]))
        for name in os.listdir(root)
        if (match := layout.SHARD_NAME.search(name)) and not name.startswith(".")
    )
    if not shards:
        raise LmshardError(
            f"{root} holds neither a {layout.MANIFEST} nor _i_<idx>_t_<count>.npy shards, so it is no finished "
            "dataset. Name the folder that `lmshard tokenize -o` wrote, or one that holds shards."
        )
    for expected, shard in enumerate(shards, min(shards[0].number, 1)):
        if shard.number < expected:
            raise LmshardError(f"{root} has two shards numbered {shard.number}. Keep one dataset in a folder.")
        if shard.number > expected:
            raise LmshardError(f"Shard {expected} (_i_{expected:06}_) is missing, before {shard.path}. {RESTORE}")
    dtype = read_header(Path(shards[0].path))[0]
    if dtype.kind not in "iu":
        raise LmshardError(f"{shards[0].path} holds {dtype}, and token ids are integers. Convert the shards.")
    _check_sizes(shards, dtype)
    ends = [map_array(Path(shard.path), dtype, shard.tokens)[:1024].tolist() for shard in (shards[0], shards[-1])]
    return shards, dtype, fingerprint([[shard.tokens for shard in shards], ends])


def _check_sizes(shards: list[Shard], dtype: np.dtype[Any]) -> None:
    for shard in shards[:_MAX_SIZE_CHECKS]:
        if os.stat(shard.path).st_size != _HEADER_BYTES + shard.tokens * dtype.itemsize:
            map_array(Path(shard.path), dtype, shard.tokens)  # says what is wrong, unless only the header is unusual
