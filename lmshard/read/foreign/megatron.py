"""A Megatron .bin and .idx. The pair is one shard of training documents."""

from typing import Any

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format import layout, megatron
from lmshard.format.manifest import InputEntry, fingerprint
from lmshard.format.megatron import IdxHeader
from lmshard.read.files import Section
from lmshard.read.foreign.megatron_index import MegatronIndex, MegatronSplit, RemoteMegatronSplit
from lmshard.read.foreign.sampling import sampled_digest
from lmshard.read.shards import Shard
from lmshard.read.split import Split
from lmshard.read.watched import WatchedShards
from lmshard.storage import Location
from lmshard.storage.info import FileInfo
from lmshard.storage.remote.array import Items

_SUFFIXES = (".idx", ".bin")
_INT32, _INT64 = np.dtype("<i4"), np.dtype("<i8")
_REMEDY = "Fetch the pair again, or build it again."


class MegatronShards(WatchedShards):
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
        return not any(name == layout.WORK or layout.SHARD_NAME.search(name) for name in root.names())

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._watch()
        is_prefix = not (root.name.endswith(_SUFFIXES) and root.is_file())
        prefix = root if is_prefix else root.parent / root.name.rpartition(".")[0]
        self._idx, self._bin = _beside(prefix, ".idx"), _beside(prefix, ".bin")
        self._idx_info, self._bin_info = self._noted(self._idx), self._noted(self._bin)
        header = self._header = self._read_header()
        self.dtype = megatron.DTYPES[header.type_code]
        self.shards = [Shard(1, self._count_tokens(), documents=header.documents)]
        sizes = {self._idx: self._idx_info.size, self._bin: self._bin_info.size}
        self.fingerprint = fingerprint([[size, sampled_digest(file, size)] for file, size in sizes.items()])

    def tokens(self, shard: Shard, scattered: bool) -> Items:
        return self._files.section(self._bin, Section(self.dtype, 0, shard.tokens, self._bin_info.size), scattered)

    def open_split(self, name: str, scattered: bool) -> Split:
        header, (shard,) = self._header, self.shards
        index = MegatronIndex(
            self._of_idx(_INT64, header.first_sequences_at, header.documents + 1),
            self._of_idx(_INT64, header.offsets_at, header.sequences),
            self._of_idx(_INT32, megatron.HEADER_BYTES, header.sequences),
            self.dtype.itemsize,
            shard.tokens,
            self.damaged_index(shard),
        )
        return (RemoteMegatronSplit if self.root.is_remote else MegatronSplit)(self, name, scattered, index)

    def sources(self) -> list[str]:
        return [str(self._bin)]

    def inputs(self) -> list[InputEntry]:
        return [{"name": str(self._bin), "size": self._bin_info.size, "version": self._bin_info.version}]

    def damaged_index(self, shard: Shard) -> LmshardError:
        return LmshardError(f"{self._idx} is damaged: its documents do not fit {self._bin.name}. {_REMEDY}")

    def _of_idx(self, dtype: np.dtype[Any], offset: int, count: int) -> Items:
        return self._files.section(self._idx, Section(dtype, offset, count, self._idx_info.size))

    def _noted(self, file: Location) -> FileInfo:
        info = file.info()
        if info is None:
            raise LmshardError(
                f"{file} is missing, and a Megatron dataset is a .bin with its .idx. Put it beside the other; for "
                "llm.c's files, name their folder."
            )
        self._files.watch.note(file, info)
        return info

    def _read_header(self) -> IdxHeader:
        file, size = self._idx, self._idx_info.size
        header = IdxHeader.from_bytes(file.read(0, megatron.HEADER_BYTES))
        if header is None or header.version != megatron.VERSION:
            raise LmshardError(f"{file} is no index of Megatron's mmap format. Build it with megatron-core.")
        if header.type_code not in megatron.DTYPES:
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
        lengths = self._of_idx(_INT32, megatron.HEADER_BYTES, header.sequences)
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
