"""Different files that seem to hold the same data."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

from lmshard.sources import decoding, names
from lmshard.sources.batches import BrokenFile
from lmshard.sources.inputs import Input
from lmshard.sources.raw import Raw

# What browsers, file managers and people add to the name of a copy.
_COPY_MARK = re.compile(r"( ?\(\d+\)|[ ._-]+(copy( \d+)?|backup|bak|old|orig))$|^copy of ", re.IGNORECASE)
_AFTER_EXTENSION = re.compile(r"(~|\.(\d|bak|backup|old|orig))$", re.IGNORECASE)
_PART_NUMBER = re.compile(r"[._-]+(part[_-]?)?\d+(-of-\d+)?(?=(\.[a-z]\w*)*$)")
_SAMPLE_BYTES = 4096
_MOST_FILES_OPENED = 2000  # for each comparison, so that a folder of a million files is planned as quickly


def find_twins(inputs: list[Input]) -> list[tuple[str, str]]:
    """The name of each file that repeats an earlier one, after that one's."""
    files = list({item.identity or item.name: item for item in inputs if item.size != 0 and not item.pipe}.values())
    local = [item for item in files if not item.is_remote and not item.stream]
    same_size = _groups(local, lambda item: item.size)
    same_name = _groups(local, lambda item: _plain_name(os.path.basename(item.name)))
    mixed = [group for group in same_name if len({names.is_compressed(item.name) for item in group}) > 1]
    groups = [
        *(group for group in _groups(files, _family) if _has_original(group)),
        *_cut_into_parts(files),
        *_groups(_first_files(same_size), stored_sample),
        *_groups(_first_files(mixed), _decompressed_start),
    ]
    originals: dict[str, str] = {}
    for first, *others in groups:
        for other in others:
            if other.name != first.name:  # URLs may differ in their queries alone
                originals.setdefault(other.name, first.name)
    return [(original, twin) for twin, original in originals.items()]


def _groups(items: Iterable[Input], key: Callable[[Input], Hashable]) -> list[list[Input]]:
    by_key = defaultdict(list)
    for item in items:
        by_key[key(item)].append(item)
    return [group for group in by_key.values() if len(group) > 1]


def _first_files(groups: list[list[Input]]) -> Iterator[Input]:
    largest_first = sorted(groups, key=lambda group: group[0].size or 0, reverse=True)
    return itertools.islice(itertools.chain.from_iterable(largest_first), _MOST_FILES_OPENED)


def _plain_name(name: str) -> str:
    """Without the extensions of its compression and its format."""
    if names.is_compressed(name):
        name = name.rpartition(".")[0]
    return name.rpartition(".")[0] if names.suggested_format(name) else name


def _family(item: Input) -> tuple[str, str]:
    """The same for a.jsonl, a.jsonl.gz, a.parquet, a.jsonl.1 and "a (1).jsonl" in one folder."""
    folder, name = os.path.split(item.name)
    unmarked = _AFTER_EXTENSION.sub("", name)
    stem = _plain_name(unmarked if names.suggested_format(unmarked) else name)
    return folder, _COPY_MARK.sub("", stem)


def _has_original(group: list[Input]) -> bool:
    """Without it, a.jsonl.1 and a.jsonl.2 are parts of a series."""
    return any(_plain_name(os.path.basename(item.name)) == _family(item)[1] for item in group)


def _cut_into_parts(files: list[Input]) -> Iterator[list[Input]]:
    """data.jsonl with data-00.jsonl and data-01.jsonl, if their sizes add up to its own."""
    by_name = {item.name: item for item in files}
    for parts in _groups(files, _name_of_whole):
        whole = by_name.get(_name_of_whole(parts[0]))
        parts = [part for part in parts if part is not whole]
        if whole and whole.size == sum(part.size or 0 for part in parts):
            yield [whole, *parts]


def _name_of_whole(item: Input) -> str:
    return _PART_NUMBER.sub("", item.name)


def stored_sample(item: Input) -> Hashable:
    """The size, and bytes from the start, the middle and the end."""
    size = item.size or 0
    try:
        with open(item.location or item.name, "rb") as file:
            places = {0, size // 2, max(0, size - _SAMPLE_BYTES)}
            return size, hash(tuple(os.pread(file.fileno(), _SAMPLE_BYTES, place) for place in sorted(places)))
    except OSError:  # the run reports it
        return item.name


def first_line(item: Input) -> bytes | None:
    """At most 4 kB of it, decompressed. None if the file cannot be read."""
    start = _decompressed_start(item)
    return start.partition(b"\n")[0] if isinstance(start, bytes) else None


def _decompressed_start(item: Input) -> Hashable:
    try:
        head, chunks = decoding.peek(Raw(item).chunks(), _SAMPLE_BYTES)
        if codec := decoding.compression(head):
            head, _ = decoding.peek(decoding.decompress(chunks, codec), _SAMPLE_BYTES)
    except BrokenFile:
        return item.name
    return head[:_SAMPLE_BYTES]
