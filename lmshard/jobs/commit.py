"""Write a shard's files in the work folder, and make a dataset of them at the end."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np
import xxhash
from msgspec import Struct

from lmshard.format import layout
from lmshard.format.atomic import sync_path, write_file
from lmshard.format.layout import Array
from lmshard.format.manifest import (
    FORMAT_VERSION,
    Contents,
    Manifest,
    ShardEntry,
    manifest_checksum,
    shards_fingerprint,
)
from lmshard.format.writing import checksum, write_array
from lmshard.runner.task import SCRATCH
from lmshard.runner.workspace import FINISHED, Workspace, remove_work
from lmshard.version import __version__


class Written(Struct, array_like=True, gc=False):
    key: int  # of its task; 0 is validation
    tokens: int
    padding: int
    trained: int
    documents: int
    checksums: dict[str, str]


def write_shard(
    folder: str,
    key: int,
    dtype: str,
    shape: tuple[int, ...],
    tokens: Iterable[Array],
    index: Array,
    masks: Iterable[Array] | None,
) -> Written:
    real, trained = int((index["end"] - index["start"]).sum()), 0

    def write(name: str, its_dtype: np.dtype[Any], its_shape: tuple[int, ...], chunks: Iterable[Array]) -> str:
        return write_array(Path(folder, FINISHED, f"{name}-{key}"), its_dtype, its_shape, chunks, Path(folder, SCRATCH))

    def counted(chunks: Iterable[Array]) -> Iterator[Array]:
        nonlocal trained
        for chunk in chunks:
            trained += int(np.count_nonzero(chunk))
            yield chunk

    checksums = {
        layout.SHARDS: write(layout.SHARDS, np.dtype(dtype), shape, tokens),
        layout.INDEX: write(layout.INDEX, index.dtype, index.shape, [index]),
    }
    if masks is not None:
        checksums[layout.MASKS] = write(layout.MASKS, np.dtype(bool), shape, counted(masks))
    size = int(np.prod(shape))
    return Written(key, size, size - real, real if masks is None else trained, len(index), checksums)


def commit(workspace: Workspace, contents: Contents, shards: list[Written], files: dict[str, bytes]) -> Manifest:
    """Every step can be repeated after a crash, and the manifest comes last."""
    out, packing = workspace.out, contents["packing"]
    expected = packing["packed_tokens"] if packing else contents["accounting"]["tokens"]
    if (found := sum(shard.tokens - shard.padding for shard in shards)) != expected:
        raise RuntimeError(f"the shards hold {found} tokens, and the accounting says {expected}")
    entries: list[ShardEntry] = [
        {
            "number": number,
            "tokens": s.tokens,
            "padding": s.padding,
            "trained": s.trained,
            "documents": s.documents,
            "checksums": s.checksums,
        }
        for number, s in enumerate(shards, min(shards[0].key, 1))
    ]
    for name, data in files.items():
        (out / name).parent.mkdir(exist_ok=True)
        write_file(out / name, data, workspace.scratch)
    checksums = {name: xxhash.xxh3_128_hexdigest(data) for name, data in files.items()}
    if (out / layout.BAD_RECORDS).exists():
        checksums[layout.BAD_RECORDS] = checksum(out / layout.BAD_RECORDS)

    for folder in sorted(shards[0].checksums):  # shards/ is last
        if (out / folder).is_dir() and any((out / folder).iterdir()):
            continue
        (workspace.folder / folder).mkdir(exist_ok=True)
        for shard, entry in zip(shards, entries):
            target = workspace.folder / layout.shard_file(folder, entry["number"], shard.tokens)
            if not target.exists():
                os.replace(workspace.folder / FINISHED / f"{folder}-{shard.key}", target)
        sync_path(workspace.folder / folder)
        os.replace(workspace.folder / folder, out / folder)
    sync_path(out)

    manifest: dict[str, Any] = {
        "format": "lmshard",
        "format_version": FORMAT_VERSION,
        "written_by": f"lmshard {__version__}",
    }
    manifest |= {"fingerprint": shards_fingerprint(entries), **contents, "files": checksums, "shards": entries}
    manifest["checksum"] = manifest_checksum(manifest)
    write_file(out / layout.MANIFEST, _layout_json(manifest).encode(), workspace.scratch)
    sync_path(out)
    remove_work(out)
    return cast(Manifest, manifest)


def _layout_json(manifest: dict[str, Any]) -> str:
    """One line for each key, input and shard."""

    def text(value: Any) -> str:
        return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]" if isinstance(value, list) else json.dumps(value)

    return "{\n" + ",\n".join(f" {json.dumps(key)}: {text(value)}" for key, value in manifest.items()) + "\n}\n"
