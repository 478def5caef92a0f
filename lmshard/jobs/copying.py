"""What the jobs that copy tokens share: a fast copy of many short ranges, a check of the source, and --exclude."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from msgspec import Struct

from lmshard.display import Observer
from lmshard.errors import counted
from lmshard.format.layout import Array
from lmshard.format.manifest import ShardEntry, fingerprint, read_manifest, shard_checksums, was_annotated_since
from lmshard.format.writing import require_checksum
from lmshard.options.values import Exclude
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import Excluded, match_exclusions, read_exclusions
from lmshard.runner.stages import Assignment, Stages
from lmshard.runner.workspace import BadInput, Report
from lmshard.storage import Location, locate
from lmshard.storage.arrays import REQUEST_BYTES, Items, Ranges, are_remote, in_memory

_CHUNK_BYTES = 1 << 20
_CHUNK_RANGES = 1 << 14  # each takes 300 bytes as Python objects, however short it is
# Of remote arrays, so much is held at once. Ranges in no order are spread over all that they come from, which is
# fetched once for each such batch.
_BATCH_BYTES, _SHUFFLED_BATCH_BYTES = 32 << 20, 512 << 20


def copy_ranges(arrays: Sequence[Items], which: Array, starts: Array, ends: Array) -> Iterator[Array]:
    """`arrays[which[i]][starts[i] : ends[i]]` for each i, in chunks that are worth a write and stay in the cache."""
    if not len(which):
        return
    ranges = Ranges(*_join_neighbours(which, starts, ends))
    local = [array for array in arrays if isinstance(array, np.ndarray)]
    if len(local) == len(arrays):
        yield from _copy_local(local, *ranges)
        return
    item_bytes = arrays[0].dtype.itemsize
    ranges = ranges.cut_to(REQUEST_BYTES // item_bytes)
    batch_bytes = _BATCH_BYTES if _are_in_order(ranges.take(are_remote(arrays, ranges))) else _SHUFFLED_BATCH_BYTES
    for low, high in itertools.pairwise(_chunk_edges(ranges.ends - ranges.starts, batch_bytes // item_bytes)):
        local, batch = in_memory(arrays, ranges.take(slice(low, high)))
        yield from _copy_local(local, *_join_neighbours(*batch))
        local.clear()  # before the next batch is fetched


def _are_in_order(ranges: Ranges) -> bool:
    steps = np.diff(ranges.which)
    return bool(((steps > 0) | ((steps == 0) & (np.diff(ranges.starts) > 0))).all())


def _copy_local(arrays: Sequence[Array], which: Array, starts: Array, ends: Array) -> Iterator[Array]:
    dtype = arrays[0].dtype
    views = [array.data for array in arrays]
    step = _CHUNK_BYTES // dtype.itemsize
    for low, high in itertools.pairwise(_chunk_edges(np.maximum(ends - starts, step // _CHUNK_RANGES), step)):
        ranges = zip(which[low:high].tolist(), starts[low:high].tolist(), ends[low:high].tolist())
        pieces = [views[number][start:end] for number, start, end in ranges]
        if len(pieces) > 1:
            yield np.frombuffer(b"".join(pieces), dtype)
        else:  # a long range needs no copy
            yield from (np.frombuffer(pieces[0][at : at + step], dtype) for at in range(0, len(pieces[0]), step))


def laid_end_to_end(entries: Array, start: int = 0, columns: tuple[str, str] = ("start", "end")) -> Array:
    """Index entries for documents that are copied, in this order, to a new file from `start` on."""
    moved = entries.copy()
    first, last = columns
    lengths = entries[last] - entries[first]
    moved[last] = start + np.cumsum(lengths)
    moved[first] = moved[last] - lengths
    return moved


def load_documents(array: Items, entries: Array) -> tuple[Array, Array, Array]:
    """An array in memory or mapped, and where these documents of `array` start and end in it. Only they are read."""
    if isinstance(array, np.ndarray):
        return array, entries["start"], entries["end"]
    chunks = copy_ranges([array], np.zeros(len(entries), np.int64), entries["start"], entries["end"])
    moved = laid_end_to_end(entries)
    return np.concatenate([np.empty(0, array.dtype), *chunks]), moved["start"], moved["end"]


def _join_neighbours(which: Array, starts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Merge the ranges that follow each other in one array."""
    breaks = np.flatnonzero((which[1:] != which[:-1]) | (starts[1:] != ends[:-1]))
    firsts = np.append(0, breaks + 1)
    lasts = np.append(breaks, len(ends) - 1)
    return which[firsts], starts[firsts], ends[lasts]


def _chunk_edges(lengths: Array, step: int) -> list[int]:
    """Where to cut the list of ranges: about every `step` items, and on both sides of any range that long."""
    long = np.flatnonzero(lengths >= step)
    regular = np.flatnonzero(np.diff(np.cumsum(lengths) // step)) + 1
    return list(np.unique(np.concatenate([[0, len(lengths)], regular, long, long + 1])).tolist())


# Check a dataset's files before they are copied. A copy gets checksums of its own, which would hide the damage.


class CheckShard(Struct, frozen=True):
    root: str
    checksums: dict[str, str]  # by file
    tokens: int

    def run(self, report: Report) -> None:
        for name, expected in self.checksums.items():
            require_checksum(locate(self.root) / name, expected)
        report(0, self.tokens)


def require_not_annotated(root: Location, checksum: str, doing: str) -> None:
    """Call once a job has read all the fields that it needs: after an annotation, some would be old and some new."""
    if was_annotated_since(read_manifest(root), checksum):
        raise BadInput(f"{root} was annotated while it was being {doing}. Run the command again.")


@contextmanager
def reading_fields(root: Location, checksum: str, doing: str) -> Iterator[None]:
    """Checks after a failure too, since an annotation may have given a field a type that cannot be copied."""
    try:
        yield
    except Exception:
        require_not_annotated(root, checksum, doing)
        raise
    require_not_annotated(root, checksum, doing)


def check_shards(root: Location, shards: list[ShardEntry], stages: Stages, here: bool = False) -> None:
    def assignment(shard: ShardEntry) -> Assignment:
        checksums = shard_checksums(shard)
        infos = list(filter(None, ((root / name).info() for name in checksums)))
        # A resumed run checks again the files that have changed since.
        key = fingerprint([checksums, [info.version for info in infos]])
        weight = sum(info.size for info in infos)
        return Assignment(CheckShard(root.pinned, checksums, shard["tokens"]), weight, key, here=here)

    for _ in stages.run("check", root.map_concurrently(assignment, shards), type(None)):
        pass


# --exclude, for the jobs that copy a dataset.


def excluded_from(dataset: Dataset, given: Exclude | None, observer: Observer) -> Excluded | None:
    if given is None:
        return None
    (excluded,) = match_exclusions(read_exclusions(given), [dataset], observer.warn)
    if excluded is None:
        observer.warn("--exclude leaves nothing out: its list is empty.")
    return excluded


def warn_of_no_match(excluded: Excluded, dataset: Dataset, observer: Observer, appending: bool = False) -> None:
    """For a job that has met none of the list's documents."""
    document = "new document" if appending else "document"
    observer.warn(
        f"--exclude leaves nothing out: its list of {counted(len(excluded.keys), 'item')} names no {document} of "
        f"{dataset.location}. Check the rows, which count from 1 in each source, as `lmshard show` prints them."
    )


class ExcludedFile(Struct, frozen=True):
    """How a task finds the excluded documents. The user's list may change in mid-run, or not be on its machine."""

    path: str

    @classmethod
    def write(cls, folder: Location, excluded: Excluded) -> "ExcludedFile":
        file = folder / f"excluded-{excluded.digest}"
        file.write(excluded.to_bytes())
        return cls(str(file))

    def read(self) -> Excluded:
        return Excluded.from_bytes(locate(self.path).read())
