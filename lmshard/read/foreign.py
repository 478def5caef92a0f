"""Megatron's and llm.c's files, read where they lie."""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.arrays import missing
from lmshard.format.foreign import (
    LLMC_HEADER_BYTES,
    MEGATRON_DTYPES,
    MEGATRON_HEADER_BYTES,
    MEGATRON_VERSION,
    LlmcHeader,
    MegatronHeader,
)
from lmshard.format.layout import Array
from lmshard.format.manifest import InputEntry, fingerprint
from lmshard.read.shards import Shard, ShardSet
from lmshard.storage import Location
from lmshard.storage.arrays import Items, LazyArray, Pending
from lmshard.storage.location import FileInfo, Section, unless_denied

_SAMPLES, _SAMPLE_BYTES = 8, 2048
_MOST_ID = np.iinfo(np.int32).max
_SUFFIXES = (".idx", ".bin")
_INT32, _INT64 = np.dtype("<i4"), np.dtype("<i8")
_REMEDY = "Fetch the pair again, or build it again."
_NUMBERED = re.compile(r"(.*?)(\d+)\.bin")


def sampled_digest(file: Location, size: int) -> str:
    """What stands in for a checksum: a digest of a few stretches of a file, from its start to its end."""
    starts = np.linspace(0, max(0, size - _SAMPLE_BYTES), _SAMPLES, dtype=np.int64).tolist()
    stretches = file.map_concurrently(lambda start: file.read(start, start + _SAMPLE_BYTES), starts)
    return hashlib.sha256(b"".join(stretches)).hexdigest()


@dataclass
class _MegatronIndex(LazyArray):
    """A Megatron .idx as index entries. They are made as they are asked for, since it may list billions."""

    first_sequences: Items  # of each document, and then the count of sequences
    offsets: Items  # of each sequence, in bytes
    lengths: Items  # of each sequence, in tokens
    token_bytes: int
    tokens: int
    damage: LmshardError

    dtype = layout.index_dtype("text")
    reads_ahead = False  # an entry that is not wanted must not be found damaged

    def __len__(self) -> int:
        return len(self.first_sequences) - 1

    def request(self, start: int, stop: int) -> Pending:
        return _PendingEntries(self, start, stop)

    def __getitem__(self, key: slice) -> Array:
        first, last, _ = key.indices(len(self))
        sequences = self.first_sequences[first : last + 1]
        low, high = self.range_of(sequences)
        offsets = self.offsets[low:high]
        lengths = self.lengths[low:high][:-1].astype(np.int64)
        if (np.diff(offsets) != lengths * self.token_bytes).any():
            raise self.damage
        return self.entries_from(first, sequences, offsets)

    def range_of(self, sequences: Array) -> tuple[int, int]:
        """The offsets that documents with these first sequences need. There is at least one."""
        count = len(self.offsets)
        if sequences[0] < 0 or sequences[-1] > count or (sequences[1:] < sequences[:-1]).any():
            raise self.damage
        return min(int(sequences[0]), count - 1), min(int(sequences[-1]) + 1, count)

    def entries_from(self, first: int, sequences: Array, offsets: Array) -> Array:
        low = min(int(sequences[0]), len(self.offsets) - 1)
        end = self.tokens * self.token_bytes  # where the sequence after the last would lie
        edges, odd_bytes = np.divmod(np.append(offsets, end)[sequences - low], self.token_bytes)
        if odd_bytes.any() or edges[0] < 0 or edges[-1] > self.tokens or (edges[1:] < edges[:-1]).any():
            raise self.damage
        entries = np.zeros(len(edges) - 1, self.dtype)
        entries["start"] = edges[:-1]
        entries["end"] = edges[1:]
        entries["row"] = np.arange(first + 1, first + len(edges))
        return entries


class _PendingEntries:
    """Two requests, of which the second is sent when the first is answered."""

    def __init__(self, index: _MegatronIndex, first: int, last: int) -> None:
        self._index = index
        self._first = first
        self._sequences = _request(index.first_sequences)(first, last + 1)
        self._offsets: Pending | None = None
        self._entries: Array | None = None

    @property
    def is_ready(self) -> bool:
        return self._sequences.is_ready and self._ask_for_offsets().is_ready

    def items(self) -> Array:
        if self._entries is None:
            offsets = self._ask_for_offsets().items()
            self._entries = self._index.entries_from(self._first, self._sequences.items(), offsets)
        return self._entries

    def _ask_for_offsets(self) -> Pending:
        if self._offsets is None:
            self._offsets = _request(self._index.offsets)(*self._index.range_of(self._sequences.items()))
        return self._offsets


def _request(array: Items) -> Callable[[int, int], Pending]:
    assert isinstance(array, LazyArray)
    return array.request


class MegatronShards(ShardSet):
    """A .bin and its .idx, which are one shard of training documents."""

    what = "a Megatron dataset"
    is_foreign = True
    index_dtype = layout.index_dtype("text")
    has_empty_documents = True

    @staticmethod
    def recognizes(root: Location) -> bool:
        """Megatron keeps its caches in a folder that is named as the prefix, so such a folder does not count."""
        if root.name.endswith(_SUFFIXES) and root.is_file():
            return True
        if str(root.parent) == str(root):
            return False
        if not _beside(root, ".idx").is_file():
            return not root.is_remote and not root.exists() and _beside(root, ".bin").is_file()  # to say what it lacks
        return not any(
            name == layout.WORK or layout.SHARD_NAME.search(name) for name in unless_denied(root.names) or ()
        )

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        is_prefix = not (root.name.endswith(_SUFFIXES) and root.is_file())
        prefix = root if is_prefix else root.parent / root.name.rpartition(".")[0]
        self._idx, self._bin = _beside(prefix, ".idx"), _beside(prefix, ".bin")
        self._idx_info, self._bin_info = self._noted(self._idx), self._noted(self._bin)
        header = self._header = self._read_header()
        self.dtype = MEGATRON_DTYPES[header.type_code]
        self.shards = [Shard(1, self._count_tokens(), documents=header.documents)]
        sizes = {self._idx: self._idx_info.size, self._bin: self._bin_info.size}
        self.fingerprint = fingerprint([[size, sampled_digest(file, size)] for file, size in sizes.items()])

    def tokens(self, shard: Shard, scattered: bool) -> Items:
        return self._files.section(self._bin, Section(self.dtype, 0, shard.tokens), self._bin_info.size, scattered)

    def index(self, shard: Shard) -> Items:
        header = self._header
        return _MegatronIndex(
            self._of_idx(_INT64, header.first_sequences_at, header.documents + 1),
            self._of_idx(_INT64, header.offsets_at, header.sequences),
            self._of_idx(_INT32, MEGATRON_HEADER_BYTES, header.sequences),
            self.dtype.itemsize,
            shard.tokens,
            self.damaged_index(shard),
        )

    def overlapping(self, index: Any, low: int, high: int) -> Array:
        """numpy's own search would copy the arrays, which are not aligned."""
        first_sequence = bisect_right(index.offsets, low * index.token_bytes) - 1
        stop_sequence = bisect_left(index.offsets, high * index.token_bytes)
        first = bisect_right(index.first_sequences, first_sequence) - 1
        last = bisect_left(index.first_sequences, stop_sequence)
        if not 0 <= first < last <= len(index):
            raise index.damage
        entries: Array = index[first:last]
        return entries

    def sources(self) -> list[str]:
        return [str(self._bin)]

    def inputs(self) -> list[InputEntry]:
        return [{"name": str(self._bin), "size": self._bin_info.size, "version": self._bin_info.version}]

    def damaged_index(self, shard: Shard) -> LmshardError:
        return LmshardError(f"{self._idx} is damaged: its documents do not fit {self._bin.name}. {_REMEDY}")

    def _of_idx(self, dtype: np.dtype[Any], offset: int, count: int) -> Items:
        return self._files.section(self._idx, Section(dtype, offset, count), self._idx_info.size)

    def _noted(self, file: Location) -> FileInfo:
        info = file.info()
        if info is None:
            raise LmshardError(
                f"{file} is missing, and a Megatron dataset is a .bin with its .idx. Put it beside the other; for "
                "llm.c's files, name their folder."
            )
        self._files.note(file, info)
        return info

    def _read_header(self) -> MegatronHeader:
        file, size = self._idx, self._idx_info.size
        header = MegatronHeader.from_bytes(file.read(0, MEGATRON_HEADER_BYTES))
        if header is None or header.version != MEGATRON_VERSION:
            raise LmshardError(f"{file} is no index of Megatron's mmap format. Build it with megatron-core.")
        if header.type_code not in MEGATRON_DTYPES:
            raise LmshardError(f"{file} has the type code {header.type_code}, which is no integer's. Name token files.")
        if header.sequences and size == header.file_bytes + header.sequences:
            raise LmshardError(f"{file} is multimodal, and lmshard serves only text. Name another dataset.")
        if size != header.file_bytes:
            raise LmshardError(f"{file} has {size:,} bytes, and its header calls for {header.file_bytes:,}. {_REMEDY}")
        if header.sequences and header.documents < 1:
            raise LmshardError(f"{file} lists no documents. Build it again, and call end_document after each.")
        return header

    def _count_tokens(self) -> int:
        """Checks the ends of the index. The rest is checked as it is used."""
        header, size = self._header, self._bin_info.size
        if not header.sequences or not size:
            raise LmshardError(f"{self._bin} holds no tokens. Name another dataset.")
        lengths = self._of_idx(_INT32, MEGATRON_HEADER_BYTES, header.sequences)
        offsets = self._of_idx(_INT64, header.offsets_at, header.sequences)
        first_sequences = self._of_idx(_INT64, header.first_sequences_at, header.documents + 1)
        expected = int(offsets[-1:][0]) + int(lengths[-1:][0]) * self.dtype.itemsize
        if size != expected:
            raise LmshardError(f"{self._bin} has {size:,} bytes, and its .idx calls for {expected:,}. {_REMEDY}")
        if offsets[:1][0] != 0 or first_sequences[:1][0] != 0 or first_sequences[-1:][0] != header.sequences:
            raise LmshardError(
                f"{self._idx} has sequences that belong to no document. Build it again, and call end_document after "
                "each, the last included."
            )
        return size // self.dtype.itemsize


def _beside(prefix: Location, suffix: str) -> Location:
    return prefix.parent / f"{prefix.name}{suffix}"


class _TokenFile(NamedTuple):
    name: str
    header: LlmcHeader
    info: FileInfo


class LlmcShards(ShardSet):
    """A folder of llm.c .bin files, as nanoGPT's descendants use too. One with `val` in its name is for validation."""

    what = "a folder of llm.c files"
    is_foreign = True

    @staticmethod
    def recognizes(root: Location) -> bool:
        names = root.names()
        is_another_format = layout.WORK in names or any(map(layout.SHARD_NAME.search, names))
        return not is_another_format and any(map(_is_bin, names))

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        all_names = root.names()
        if indexes := sorted(name for name in all_names if name.endswith(".idx")):
            raise LmshardError(
                f"{root} holds Megatron files, of which each pair is a dataset. Name one, such as {root / indexes[0]}; "
                "a mixture takes several."
            )
        names = sorted(filter(_is_bin, all_names), key=_natural_order)
        self.warnings = _gaps(root, names)
        if tests := [name for name in names if _split_of(name) == "test"]:
            self.warnings.append(f"Left out of {root}, as test data: {', '.join(tests)}.")
        names = [name for name in names if name not in tests]
        if names:
            self._read_header(names[0])  # so that other .bin files are refused before all are fetched
        root.download(names)
        files = [file for file in root.map_concurrently(self._read_header, names) if file.header.tokens]
        if not files:
            raise LmshardError(f"{root} holds no tokens for training or validation. Name another folder.")
        self.dtype = files[0].header.dtype
        for file in files:
            if file.header.dtype != self.dtype:
                raise LmshardError(
                    f"{root / file.name} holds {file.header.dtype}, and {files[0].name} holds {self.dtype}, so their "
                    "tokenizers differ. Keep one dataset in a folder."
                )
            self._files.note(root / file.name, file.info)
        val = [file for file in files if _split_of(file.name) == "val"]
        train = [file for file in files if _split_of(file.name) == "train"]
        self.shards = [Shard(0, file.header.tokens, name=file.name) for file in val]
        self.shards += [Shard(number, file.header.tokens, name=file.name) for number, file in enumerate(train, 1)]
        ends = [*val[:1], *train[:1], *train[-1:]]
        samples = [sampled_digest(root / file.name, file.info.size) for file in ends]
        self.fingerprint = fingerprint([[[shard.number, shard.tokens] for shard in self.shards], samples])

    def tokens(self, shard: Shard, scattered: bool) -> Items:
        size = LlmcHeader(self.dtype, shard.tokens).file_bytes
        section = Section(self.dtype, LLMC_HEADER_BYTES, shard.tokens)
        return self._files.section(self.root / shard.name, section, size, scattered)

    def _read_header(self, name: str) -> _TokenFile:
        file = self.root / name
        info = file.info()
        if info is None:
            raise missing(file)
        header = LlmcHeader.from_bytes(file.read(0, LLMC_HEADER_BYTES))
        if header is None:
            raise LmshardError(
                f"{file} does not begin as llm.c's token files do, so its type is unknown. Move it out of the folder; "
                "if it holds tokens with no header, save them with numpy as NAME_i_1_t_COUNT.npy."
            )
        if info.size != header.file_bytes:
            raise LmshardError(
                f"{file} has {info.size:,} bytes, and its header calls for {header.file_bytes:,}. Fetch it again."
            )
        return _TokenFile(name, header, info)


def _is_bin(name: str) -> bool:
    return name.endswith(".bin") and not name.startswith(".")


def _split_of(name: str) -> str:
    """The last word that names one decides, since the dataset's own name comes first."""
    for word in reversed(re.findall("[a-z]+", name.lower())):
        if word in ("train", "test"):
            return str(word)
        if word in ("val", "valid", "validation"):
            return "val"
    return "train"


def _natural_order(name: str) -> tuple[str, int, str]:
    match = _NUMBERED.fullmatch(name)
    return (match[1], int(match[2]), name) if match else (name, 0, name)


def _gaps(root: Location, names: list[str]) -> list[str]:
    """Many fetch only a dataset's first files, so only one that is missing between others is worth a word."""
    series: dict[str, list[int]] = defaultdict(list)
    for match in filter(None, map(_NUMBERED.fullmatch, names)):
        series[match[1]].append(int(match[2]))
    return [
        f"{root} has {len(numbers):,} of the files {stem}*.bin from {numbers[0]} to {numbers[-1]}. It is served "
        "without the others."
        for stem, numbers in series.items()
        if numbers[-1] - numbers[0] >= len(numbers)
    ]


def require_token_ids(tokens: Array, where: object) -> None:
    """Another trainer's files may hold integers of any type, and no vocabulary bounds them."""
    if tokens.dtype == np.uint16 or not tokens.size:
        return
    for extreme in (int(tokens.min()), int(tokens.max())):
        if not 0 <= extreme <= _MOST_ID:
            raise LmshardError(
                f"{where} holds numbers that are no token ids, such as {extreme}. If they overflowed {tokens.dtype}, "
                "build it again with a wider type."
            )
