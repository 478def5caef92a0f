"""Check a dataset's files against its manifest, and against each other."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from lmshard.errors import LmshardError
from lmshard.examine.retokenize import compare_with_source
from lmshard.format import layout
from lmshard.format.layout import Array
from lmshard.format.manifest import Manifest, ShardEntry, manifest_checksum, read_manifest
from lmshard.format.mapping import map_array
from lmshard.format.writing import checksum
from lmshard.read.dataset import Dataset
from lmshard.runner.executors.cpus import usable_cpus


def verify(path: str, against_source: int = 0, seed: int = 0, workers: int | None = None) -> dict[str, Any]:
    """Each problem names its file."""
    root = Path(os.path.abspath(os.path.expanduser(path)))
    # Not Dataset(root), which stops at the first missing file.
    manifest = read_manifest(root) if (root / layout.MANIFEST).exists() else Dataset(root).require_manifest("verify")
    compared = 0
    if manifest_checksum(manifest) != manifest["checksum"]:
        problems = [f"{root / layout.MANIFEST} does not match its own checksum"]
    else:
        with ThreadPoolExecutor(workers or usable_cpus()) as pool:  # hashing and numpy release the interpreter's lock
            by_shard = pool.map(lambda shard: list(_check_shard(root, manifest, shard)), manifest["shards"])
            problems = [*_check_listing(root, manifest), *(problem for found in by_shard for problem in found)]
    if against_source and not problems:
        compared, problems = compare_with_source(Dataset(root), against_source, seed)
    return {
        "path": str(root),
        "ok": not problems,
        "shards": len(manifest["shards"]),
        "compared_with_source": compared,
        "problems": problems,
    }


def _check_file(path: Path, expected: str) -> Iterator[str]:
    try:
        if checksum(path) != expected:
            yield f"{path} does not match its checksum"
    except OSError as error:
        yield (
            f"{path} is missing"
            if isinstance(error, FileNotFoundError)
            else f"{path} cannot be read ({error.strerror})"
        )


def _check_listing(root: Path, manifest: Manifest) -> Iterator[str]:
    shards, accounting, packing = manifest["shards"], manifest["accounting"], manifest["packing"]
    for name, expected in manifest["files"].items():
        yield from _check_file(root / name, expected)
    for folder in shards[0]["checksums"]:
        listed = {root / layout.shard_file(folder, shard["number"], shard["tokens"]) for shard in shards}
        present = (root / folder).iterdir() if (root / folder).is_dir() else ()
        yield from (f"{path} is extra: the manifest does not list it" for path in sorted(present) if path not in listed)
    tokens = sum(shard["tokens"] - shard["padding"] for shard in shards)
    balances = [accounting["records"] - accounting["documents"] - sum(accounting["skipped"].values())]
    if packing:
        balances += [
            packing["packed_tokens"] - tokens,
            packing["input_tokens"] - tokens - packing["cut_tokens"] - packing["dropped_tokens"],
        ]
    else:
        balances += [
            accounting["tokens"] - tokens,
            accounting["documents"] - sum(shard["documents"] for shard in shards),
        ]
    if any(balances):
        yield f"{root / layout.MANIFEST} has accounting that does not add up"


def _check_shard(root: Path, manifest: Manifest, shard: ShardEntry) -> Iterator[str]:
    paths = {
        folder: root / layout.shard_file(folder, shard["number"], shard["tokens"]) for folder in shard["checksums"]
    }
    if damaged := [
        problem for folder, path in paths.items() for problem in _check_file(path, shard["checksums"][folder])
    ]:
        yield from damaged
        return
    packing = manifest["packing"]
    try:
        tokens = map_array(paths[layout.SHARDS], np.dtype(manifest["dtype"]), shard["tokens"])
        index = map_array(paths[layout.INDEX], layout.index_dtype(manifest["kind"], bool(packing)), shard["documents"])
        mask = map_array(paths[layout.MASKS], np.dtype(bool), shard["tokens"]) if layout.MASKS in paths else None
    except LmshardError as error:
        yield str(error)
        return
    if (largest := tokens.max()) >= manifest["tokenizer"]["vocab_size"]:
        yield f"{paths[layout.SHARDS]} holds the id {largest}, which is outside the vocabulary"
    if mask is not None and np.count_nonzero(mask) != shard["trained"]:
        yield f"{paths[layout.MASKS]} does not mark the {shard['trained']} tokens that the manifest counts"
    if not _boundaries_hold(index, shard, packing["seq_len"] if packing else None, len(manifest["inputs"])):
        yield f"{paths[layout.INDEX]} has boundaries or sources that do not fit its shard"
    elif not packing:
        for role, places in (("bos_id", index["start"]), ("eos_id", index["end"] - 1)):
            token = dict(manifest["tokenizer"])[role]
            if token is not None and (tokens[places] != token).any():
                yield f"{paths[layout.SHARDS]} has a document without its {role[:3].upper()}"


def _boundaries_hold(index: Array, shard: ShardEntry, seq_len: int | None, files: int) -> bool:
    starts, ends = index["start"], index["end"]
    follows = starts == np.append(0, ends[:-1])
    if seq_len:
        follows |= (starts % seq_len == 0) & (starts > np.append(0, ends[:-1]))
        follows &= starts // seq_len == (ends - 1) // seq_len
    sound = follows & (starts < ends) & (index["file"] >= 0) & (index["file"] < files) & (index["row"] >= 1)
    return bool(
        sound.all() and ends[-1] <= shard["tokens"] and (ends - starts).sum() == shard["tokens"] - shard["padding"]
    )
