"""Know a document again by a 128-bit hash of its tokens.

Tokens are all that every dataset stores of a document, so the digests of any shard can be made afterwards. A table of
them is a sorted array in the work folder, which each worker maps.
"""

import functools
from typing import Any

import numpy as np
import xxhash
from msgspec import Struct

from lmshard.encode.documents import Encoded
from lmshard.format import layout
from lmshard.format.arrays import map_array
from lmshard.format.events import Event
from lmshard.format.keys import is_among
from lmshard.format.layout import Array, KindName
from lmshard.format.manifest import Manifest, ShardEntry
from lmshard.format.writing import check_shard, write_array
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.task import Report
from lmshard.storage import Location, locate

_DIGEST = np.dtype("S16")
_DOCUMENTS_AT_ONCE = 1 << 16
_FEW_TOKENS = 1 << 27  # are read by the driver, sooner than a cluster would start a worker


def digests_of(tokens: Array, starts: Array, ends: Array) -> Array:
    view = tokens.data
    digests = [xxhash.xxh3_128_digest(view[start:end]) for start, end in zip(starts.tolist(), ends.tolist())]
    return np.frombuffer(b"".join(digests), _DIGEST)


class DigestTable(Struct, frozen=True):
    file: str
    count: int

    def holds(self, digests: Array) -> Array:
        return is_among(digests, _mapped(self))


@functools.lru_cache(maxsize=1)
def _mapped(table: DigestTable) -> Array:
    return map_array(locate(table.file), _DIGEST, table.count, scattered=True)


def map_shard_file(root: Location, shard: ShardEntry, folder: str, dtype: np.dtype[Any]) -> Array:
    items = shard["documents"] if folder == layout.INDEX else shard["tokens"]
    return map_array(root / layout.shard_file(folder, shard["number"], shard["tokens"]), dtype, items)


class DigestShard(Struct, frozen=True):
    root: str
    kind: KindName
    dtype: str
    shard: ShardEntry
    target: str

    def run(self, report: Report) -> int:
        """How many distinct documents there are."""
        root, shard = locate(self.root), self.shard
        check_shard(root, shard)  # a damaged document would not know its copy
        tokens = map_shard_file(root, shard, layout.SHARDS, np.dtype(self.dtype))
        index = map_shard_file(root, shard, layout.INDEX, layout.index_dtype(self.kind))
        digests = np.empty(len(index), _DIGEST)
        for first in range(0, len(index), _DOCUMENTS_AT_ONCE):
            some = slice(first, first + _DOCUMENTS_AT_ONCE)
            digests[some] = digests_of(tokens, index["start"][some], index["end"][some])
        table = np.unique(digests)
        write_array(locate(self.target), _DIGEST, table.shape, [table])
        report(0, shard["tokens"])
        return len(table)


def digest_validation(root: Location, manifest: Manifest, stages: Stages) -> DigestTable | None:
    """None if the dataset has no shard 0."""
    shard = manifest["shards"][0]
    if shard["number"]:
        return None
    file = str(stages.workspace.folder / "validation-digests.npy")
    work = DigestShard(str(root), manifest["kind"], manifest["dtype"], shard, file)
    weight = shard["tokens"] * np.dtype(manifest["dtype"]).itemsize
    (count,) = stages.run("digest", [Assignment(work, weight, here=shard["tokens"] <= _FEW_TOKENS)], int)
    return DigestTable(file, count)


def without_validation(encoded: Encoded, validation: DigestTable) -> Encoded:
    """A record that loses all its documents is skipped. One that loses only some turns is noted."""
    ends = np.cumsum(encoded.lengths)
    is_copy = validation.holds(digests_of(encoded.tokens, ends - encoded.lengths, ends))
    if not is_copy.any():
        return encoded
    kept = encoded.keeping(~is_copy)
    rows_left = set(kept.rows.tolist())
    for row in np.unique(encoded.rows[is_copy]).tolist():
        kept.events.append(Event(row, "turn_in_validation" if row in rows_left else "in_validation"))
    return kept
