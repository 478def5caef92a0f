"""What stands for a document while copies are looked for, and the files in which tasks pass that on."""

from collections.abc import Iterable

import numpy as np

from lmshard.format import layout
from lmshard.format.layout import Array, KindName
from lmshard.format.manifest import ShardEntry
from lmshard.jobs.tokenize.digests import digests_of, map_shard_file
from lmshard.jobs.tokenize.parts import PartStore
from lmshard.storage import Location, locate

# The two halves of the digest of its tokens, half of its mask's, and its number within its group.
KEY = np.dtype([("high", "<u8"), ("low", "<u8"), ("mask", "<u8"), ("document", "<i8")])
OF_TOKENS = ("high", "low")
OF_DOCUMENT = (*OF_TOKENS, "mask")  # the same tokens under another mask teach something else
_DOCUMENTS_AT_ONCE = 1 << 16
_EDGE = np.dtype("<i8")
_HALF = np.uint64(32)  # of a column's bits


def keys_of(tokens: Array, mask: Array | None, index: Array) -> Array:
    keys = np.zeros(len(index), KEY)
    for first in range(0, len(index), _DOCUMENTS_AT_ONCE):
        some = slice(first, first + _DOCUMENTS_AT_ONCE)
        starts, ends = index["start"][some], index["end"][some]
        keys["high"][some], keys["low"][some] = digests_of(tokens, starts, ends).view("<u8").reshape(-1, 2).T
        if mask is not None:
            keys["mask"][some] = digests_of(mask, starts, ends).view("<u8")[::2]
    return keys


def keys_of_shard(root: Location, kind: KindName, dtype: str, shard: ShardEntry) -> Array:
    tokens = map_shard_file(root, shard, layout.SHARDS, np.dtype(dtype))
    mask = map_shard_file(root, shard, layout.MASKS, np.dtype(bool)) if layout.has_masks(kind) else None
    return keys_of(tokens, mask, map_shard_file(root, shard, layout.INDEX, layout.index_dtype(kind)))


def first_equals(keys: Array, columns: tuple[str, ...]) -> Array:
    """For each key, the place of the first that has the same values in these columns."""
    # One quick sort rules out most keys. Only the others need the slow sort by every column.
    # It sorts 32 bits of the digest with the key's place below them, which is several times faster than argsort.
    tagged = np.sort((keys["low"] << _HALF) | np.arange(len(keys), dtype=np.uint64))
    order = tagged.astype(np.uint32)
    repeats = np.diff(tagged >> _HALF) == 0
    is_suspect = np.zeros(len(keys), bool)
    is_suspect[order[1:][repeats]] = is_suspect[order[:-1][repeats]] = True
    suspects = np.flatnonzero(is_suspect)
    suspects = suspects[np.lexsort([keys[column][suspects] for column in columns])]  # stable, so the first stays first
    opens_run = np.arange(len(suspects)) == 0
    for column in columns:
        opens_run[1:] |= np.diff(keys[column][suspects]) != 0
    firsts = np.arange(len(keys))
    firsts[suspects] = suspects[opens_run][np.cumsum(opens_run) - 1]
    return firsts


def share_of(keys: Array, shares: int) -> Array:
    """Which of so many equal ranges of digests each key lies in."""
    return np.asarray(((keys["high"] >> _HALF) * np.uint64(shares)) >> _HALF)


def write_dealt(store: PartStore, name: str, items: Array, readers: Array, reader_count: int) -> None:
    """One file for many readers: where each one's items begin, and then the items, in their order."""
    readers = readers.astype(np.min_scalar_type(reader_count))  # the narrowest type is the fastest to sort
    counts = np.bincount(readers, minlength=reader_count)
    edges = (reader_count + 1) * _EDGE.itemsize + np.append(0, np.cumsum(counts)) * items.itemsize
    with store.writing(name) as file:
        file.write(edges.astype(_EDGE).data)
        file.write(items.take(np.argsort(readers, kind="stable")).view(np.uint8).data)


def read_dealt(store: PartStore, names: Iterable[str], reader: int, dtype: np.dtype[np.void]) -> list[Array]:
    """One reader's items in each of these files."""

    def read(name: str) -> Array:
        file = store.file(name)
        start, stop = np.frombuffer(file.read(reader * _EDGE.itemsize, (reader + 2) * _EDGE.itemsize), _EDGE).tolist()
        return np.frombuffer(file.read(start, stop) if stop > start else b"", dtype)

    return locate(store.folder).at_once(read, names)
