"""A dataset's shards: the one interface through which the reader gets tokens, boundaries and masks, and the two
formats of .npy files that have it. foreign.py has other trainers'.

All fail at the start if a shard is missing or cut short, and not hours into a run.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.arrays import RESTORE, damaged, read_header
from lmshard.format.columns import is_fields_file
from lmshard.format.layout import Array
from lmshard.format.manifest import InputEntry, Manifest, before_append, fingerprint, read_manifest, shard_checksums
from lmshard.read.files import Files, Listed
from lmshard.storage import Location
from lmshard.storage.arrays import Items
from lmshard.storage.location import StoreError, unless_denied

_FINGERPRINT_TOKENS = 1024


class Shard(NamedTuple):
    number: int  # 0 is validation
    tokens: int  # padding included
    padding: int = 0
    documents: int = 0
    name: str = ""  # of its file, where that does not follow from the number


class ShardSet(ABC):
    """The shards of one dataset. A format that stores boundaries, or masks, overrides their method too."""

    shards: list[Shard]
    dtype: np.dtype[Any]
    fingerprint: str  # identifies the tokens and masks, wherever they lie
    index_dtype: np.dtype[np.void] | None = None  # with the columns of docs/format.md; None if there are no boundaries
    vocab_size = 1 << 31  # where no tokenizer is named, this is all that bounds the ids
    has_masks = False
    has_empty_documents = False
    manifest: Manifest | None = None
    what = "a dataset"  # for messages
    is_foreign = False  # whether it is another trainer's format

    def __init__(self, root: Location, listed: Listed | None = None) -> None:
        self.root = root
        self._files = Files(root, listed)
        self.warnings: list[str] = []  # for whoever serves it to warn of

    @staticmethod
    @abstractmethod
    def recognizes(root: Location) -> bool:
        """Whether this format is the one to open `root`, or to say what is wrong with it."""

    @abstractmethod
    def tokens(self, shard: Shard, scattered: bool) -> Items:
        """A flat array of `dtype`. `scattered` says that it will be read in small pieces, in no order."""

    def index(self, shard: Shard) -> Items:
        """An entry of `index_dtype` for each document, in order."""
        raise NotImplementedError

    def overlapping(self, index: Any, low: int, high: int) -> Array:
        """The entries of a shard's `index`, on a disk, that lie in its tokens [low, high)."""
        entries: Array = index[index["end"].searchsorted(low, "right") : index["start"].searchsorted(high)]
        return entries

    def mask(self, shard: Shard, scattered: bool) -> Items:
        """A bool for each token, true where it is trained on."""
        raise NotImplementedError

    def before_append(self, number: int) -> "ShardSet":
        """The shards that `manifest["earlier"][number]` stands for."""
        raise NotImplementedError

    def read_file(self, name: str) -> bytes:
        """Another of the dataset's files, such as its tokenizer."""
        return (self.root / name).read()

    def require_unchanged(self) -> None:
        """Called before each batch, so it must be quick. Raises if what is mapped has been written over."""
        self._files.check_next_map()

    def damaged_index(self, shard: Shard) -> LmshardError:
        return LmshardError(f"Shard {shard.number} of {self.root} has boundaries that do not fit its tokens. {RESTORE}")

    def unknown_id(self, shard: Shard, token: int) -> LmshardError:
        return LmshardError(
            f"{self.root} holds numbers that are no token ids, such as {token}. If they overflowed {self.dtype}, "
            "build it again with a wider type."
        )

    def sources(self) -> list[str]:
        """The names that the index's `file` column stands for."""
        return [str(self.root)]

    def inputs(self) -> list[InputEntry]:
        """The same files, with their sizes and versions where those are known."""
        return [{"name": name, "size": None, "version": ""} for name in self.sources()]


class ListedShards(ShardSet):
    """What `tokenize` and `pack` write."""

    manifest: Manifest
    index_dtype: np.dtype[np.void]

    @staticmethod
    def recognizes(root: Location) -> bool:
        if root.name.endswith((".idx", ".bin")) and unless_denied(root.is_file):
            return False
        manifest, megatron_index = root / layout.MANIFEST, root.parent / f"{root.name}.idx"
        # A reader need not be allowed to list. The manifest's denial then says nothing against a Megatron prefix.
        if not unless_denied(manifest.exists) and (unless_denied(megatron_index.is_file) or not manifest.exists()):
            return False
        # Another tool's folder of shards may have a manifest.json of its own.
        return not any(fnmatchcase(name, "*_i_*_t_*.npy") for name in unless_denied(root.names) or ())

    def __init__(self, root: Location) -> None:
        root.download(_files_to_fetch(root))  # first, or they would seem to have changed after the opening
        super().__init__(root, Listed(root / layout.MANIFEST, self._was_appended_to, self._has_checksum))
        manifest = self.manifest = read_manifest(root)
        self.shards = [Shard(s["number"], s["tokens"], s["padding"], s["documents"]) for s in manifest["shards"]]
        self.dtype = np.dtype(manifest["dtype"])
        self.vocab_size = manifest["tokenizer"]["vocab_size"]
        self.fingerprint = manifest["fingerprint"]
        self.index_dtype = layout.index_dtype(manifest["kind"], packed=manifest["packing"] is not None)
        self.has_masks = layout.has_masks(manifest["kind"])
        for folder in layout.shard_folders(manifest["kind"]):
            self._check_folder(folder)
        self._files.opened()

    def before_append(self, number: int) -> ShardSet:
        earlier = copy.copy(self)
        earlier.manifest = before_append(self.manifest, number)
        earlier.shards = self.shards[: len(earlier.manifest["shards"])]
        earlier.fingerprint = earlier.manifest["fingerprint"]
        return earlier

    def _was_appended_to(self) -> bool:
        return was_appended_to(self.root, self.manifest)

    def tokens(self, shard: Shard, scattered: bool) -> Items:
        return self._probed(layout.SHARDS, shard, self.dtype, scattered)

    def index(self, shard: Shard) -> Items:
        return self._files.array(self._file(layout.INDEX, shard), self.index_dtype, shard.documents)

    def mask(self, shard: Shard, scattered: bool) -> Items:
        return self._probed(layout.MASKS, shard, np.dtype(bool), scattered)

    def _probed(self, folder: str, shard: Shard, dtype: np.dtype[Any], scattered: bool) -> Items:
        probes = self.manifest["shards"][shard.number - self.shards[0].number].get("probes", {})
        packing, eos_id = self.manifest["packing"], self.manifest["tokenizer"]["eos_id"]
        has_zeros = folder == layout.MASKS or (packing is not None and 0 in (packing["pad_id"], eos_id))
        file = self._file(folder, shard)
        return self._files.array(file, dtype, shard.tokens, scattered, probes.get(folder), has_zeros)

    def read_file(self, name: str) -> bytes:
        file = self.root / name
        data = self._files.content(file)
        if name in self._checksums and _checksum(data) not in (None, self._checksums[name]):
            raise damaged(file)
        return data.tobytes()

    def damaged_index(self, shard: Shard) -> LmshardError:
        return LmshardError(f"{self._file(layout.INDEX, shard)} is damaged: it does not fit its shard. {RESTORE}")

    def unknown_id(self, shard: Shard, token: int) -> LmshardError:
        return LmshardError(
            f"{self._file(layout.SHARDS, shard)} is damaged: it holds the id {token:,}, and the vocabulary has "
            f"{self.vocab_size:,}. {RESTORE}"
        )

    @cached_property
    def _checksums(self) -> dict[str, str]:
        checksums = dict(self.manifest["files"])
        for shard in self.manifest["shards"]:
            checksums |= shard_checksums(shard)
        return checksums

    def _has_checksum(self, file: Location, data: Array) -> bool:
        name = str(file).removeprefix(str(self.root)).lstrip("/")
        return name in self._checksums and _checksum(data) == self._checksums[name]

    def sources(self) -> list[str]:
        return [entry["name"] for entry in self.manifest["inputs"]]

    def inputs(self) -> list[InputEntry]:
        return self.manifest["inputs"]

    def _file(self, folder: str, shard: Shard) -> Location:
        return self.root / layout.shard_file(folder, shard.number, shard.tokens)

    def _check_folder(self, folder: str) -> None:
        dtype = {layout.SHARDS: self.dtype, layout.INDEX: self.index_dtype, layout.MASKS: np.dtype(bool)}[folder]
        wanted = {
            layout.shard_name(folder, shard.number, shard.tokens): (
                shard.documents if folder == layout.INDEX else shard.tokens
            )
            for shard in self.shards
        }
        self._files.check(self.root / folder, wanted, dtype, sizes=folder == layout.SHARDS)


def _files_to_fetch(root: Location) -> Iterator[str]:
    """A generator, so that the manifest is read twice only where there is something to fetch."""
    manifest = read_manifest(root)
    small_files = (name for name in manifest["files"] if not is_fields_file(name))  # fields come when they are read
    yield from (name for name in small_files if (root / name).is_file())  # tokens are served without these
    for shard in manifest["shards"]:
        yield from shard_checksums(shard)


def _checksum(data: Array) -> str | None:
    """None if only the reader's needs are installed."""
    try:
        import xxhash
    except ImportError:
        return None
    return xxhash.xxh3_128_hexdigest(data.data)


def was_appended_to(root: Location, manifest: Manifest) -> bool:
    """Whether the dataset that lies there now is this one, with nothing changed but by appends."""
    try:
        now = read_manifest(root)
    except StoreError:
        raise
    except (LmshardError, OSError):
        return False
    return any(version["checksum"] == manifest["checksum"] for version in now.get("earlier", []))


class BareShards(ShardSet):
    """Another tool's `_i_<idx>_t_<count>.npy` files, with no boundaries or tokenizer."""

    what = "a bare folder of shards"

    @staticmethod
    def recognizes(root: Location) -> bool:
        return root.is_folder() and not (root / layout.WORK).exists()

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self.shards = self._find()
        self._check_numbers()
        first, last = self.shards[0], self.shards[-1]
        self.dtype = read_header(self._token_file(first)).dtype
        if self.dtype.kind not in "iu":
            raise LmshardError(
                f"{self._token_file(first)} holds {self.dtype}, and token ids are integers. Convert the shards."
            )
        root.download(shard.name for shard in self.shards)
        self._files.check(root, {shard.name: shard.tokens for shard in self.shards}, self.dtype, sizes=True)
        samples = [self.tokens(shard, scattered=True)[:_FINGERPRINT_TOKENS].tolist() for shard in (first, last)]
        self.fingerprint = fingerprint([[shard.tokens for shard in self.shards], samples])

    def tokens(self, shard: Shard, scattered: bool) -> Items:
        return self._files.array(self._token_file(shard), self.dtype, shard.tokens, scattered)

    def _token_file(self, shard: Shard) -> Location:
        return self.root / shard.name

    def _find(self) -> list[Shard]:
        named = []
        for name in self.root.names():
            match = layout.SHARD_NAME.search(name)
            if match and not name.startswith("."):
                named.append(Shard(number=int(match[1]), tokens=int(match[2]), name=name))
        if not named:
            raise LmshardError(
                f"{self.root} holds neither a {layout.MANIFEST} nor _i_<idx>_t_<count>.npy shards, so it is no "
                "finished dataset. Name the folder that `lmshard tokenize -o` wrote, or one that holds shards."
            )
        return sorted(named)

    def _check_numbers(self) -> None:
        first = min(self.shards[0].number, 1)  # there need be no validation
        for expected, shard in enumerate(self.shards, first):
            if shard.number < expected:
                raise LmshardError(f"{self.root} has two shards numbered {shard.number}. Keep one dataset in a folder.")
            if shard.number > expected:
                raise LmshardError(
                    f"Shard {expected} (_i_{expected:06}_) is missing, before {self._token_file(shard)}. {RESTORE}"
                )
