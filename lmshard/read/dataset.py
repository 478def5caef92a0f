"""A finished dataset: its splits, tokens and documents."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, overload

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format import layout
from lmshard.format.layout import Array
from lmshard.format.manifest import Manifest, read_manifest
from lmshard.read.listing import Shard, bare_shards, listed_shards
from lmshard.read.stream import Stream

PathLike = str | os.PathLike[str]
SPLITS = ("train", "val")


@dataclass(frozen=True, eq=False)
class Document:
    tokens: Array
    loss_mask: Array  # true where the token is trained on
    source: str
    row: int  # from 1; the line number in JSON Lines
    offset: int = 0  # where this piece of a packed dataset begins in its document


class Split:
    """The shards of one split as streams of tokens, mask bits and index entries."""

    def __init__(self, root: Path, shards: list[Shard], dtype: np.dtype[Any], manifest: Manifest | None) -> None:
        def beside(folder: str) -> Callable[[int], Path]:
            return lambda at: root / layout.shard_file(folder, shards[at].number, shards[at].tokens)

        counts = [shard.tokens for shard in shards]
        self.root, self.shards = root, shards
        self.tokens = Stream(lambda at: Path(shards[at].path), counts, dtype)
        self.real_tokens = len(self.tokens) - sum(shard.padding for shard in shards)
        self.mask: Stream | None = None
        self._index: Stream | None = None
        if manifest:
            columns = layout.index_dtype(manifest["kind"], packed=manifest["packing"] is not None)
            self._index = Stream(beside(layout.INDEX), [shard.documents for shard in shards], columns)
            if layout.has_masks(manifest["kind"]):
                self.mask = Stream(beside(layout.MASKS), counts, np.dtype(bool))

    @property
    def index(self) -> Stream:
        if self._index is None:
            raise LmshardError(
                f"{self.root} is a bare folder of shards, with no stored document boundaries. "
                "Read plain windows from it, or build the dataset with `lmshard tokenize`."
            )
        return self._index

    def entries(self, first: int, last: int) -> Array:
        """The index entries of documents [first, last), with `start` and `end` counted from the split's start."""
        found = [np.empty(0, self.index.dtype)]
        for number, low, high in self.index.spans(first, last):
            entries = self.index.file(number)[low:high].copy()
            entries["start"] += self.tokens.edges[number]
            entries["end"] += self.tokens.edges[number]
            found.append(entries)
        return found[1] if len(found) == 2 else np.concatenate(found)

    def overlapping(self, start: int, stop: int) -> Iterator[tuple[int, Array]]:
        """For each shard under tokens [start, stop): its first token's position, and its entries that lie there."""
        for number, low, high in self.tokens.spans(start, stop):
            entries = self.index.file(number)
            first, last = entries["end"].searchsorted(low, "right"), entries["start"].searchsorted(high)
            yield self.tokens.edges[number], entries[first:last]


class Documents(Sequence[Document]):
    def __init__(self, split: Split, sources: list[str]) -> None:
        self._split, self._sources = split, sources

    def __len__(self) -> int:
        return len(self._split.index)

    @overload
    def __getitem__(self, key: int) -> Document: ...
    @overload
    def __getitem__(self, key: slice) -> list[Document]: ...
    def __getitem__(self, key: int | slice) -> Document | list[Document]:
        if isinstance(key, slice):
            return [self[number] for number in range(len(self))[key]]
        number = operator.index(key)
        if not -len(self) <= number < len(self):
            raise IndexError(f"there is no document {number} among {len(self)}")
        split = self._split
        ((shard, at, _),) = split.index.spans(number % len(self), number % len(self) + 1)
        entry = dict(zip(split.index.dtype.names or (), split.index.file(shard)[at].item()))
        span = slice(entry["start"], entry["end"])
        tokens = split.tokens.file(shard)[span]
        mask = np.ones(len(tokens), bool) if split.mask is None else split.mask.file(shard)[span]
        return Document(tokens, mask, self._sources[entry["file"]], entry["row"], entry.get("offset", 0))


class Dataset:
    """What `lmshard.open` returns. Its `manifest` is None for a bare folder of shards."""

    def __init__(self, path: PathLike) -> None:
        self.path = root = Path(os.path.abspath(os.path.expanduser(path)))
        self.manifest: Manifest | None = None
        if (root / layout.MANIFEST).exists() and not any(root.glob("*_i_*_t_*.npy")):
            self.manifest = read_manifest(root)
            shards = listed_shards(root, self.manifest)
            self.dtype, self.fingerprint = np.dtype(self.manifest["dtype"]), self.manifest["fingerprint"]
        elif (root / layout.WORK).exists():
            raise LmshardError(f"{root} is unfinished. Run the command that began it again, to finish it.")
        elif root.is_dir():
            shards, self.dtype, self.fingerprint = bare_shards(root)
        else:
            raise LmshardError(f"{root} is not a folder. Name the folder that `lmshard tokenize -o` wrote.")
        self._splits = {
            name: Split(root, [s for s in shards if (s.number == 0) == (name == "val")], self.dtype, self.manifest)
            for name in SPLITS
        }

    @property
    def splits(self) -> list[str]:
        """The names of the splits that hold anything."""
        return [name for name, split in self._splits.items() if split.shards]

    @property
    def seq_len(self) -> int | None:
        """The length of a packed dataset's rows."""
        return self.manifest["packing"]["seq_len"] if self.manifest and self.manifest["packing"] else None

    def split(self, name: str) -> Split:
        if name not in SPLITS:
            raise LmshardError(f"There is no split {name!r}. Use 'train' or 'val'.")
        return self._splits[name]

    def tokens(self, split: str = "train") -> Stream:
        """A split's tokens as one sliceable sequence."""
        return self.split(split).tokens

    def documents(self, split: str = "train") -> Sequence[Document]:
        """A split's documents or, in a packed dataset, their pieces."""
        return Documents(self.split(split), self.sources)

    def decode(self, ids: Sequence[int] | Array) -> str:
        """The text of token ids, special tokens included."""
        return str(self.tokenizer.decode(np.asarray(ids).tolist(), skip_special_tokens=False))

    def require_manifest(self, purpose: str) -> Manifest:
        if self.manifest is None:
            raise LmshardError(
                f"{self.path} is a bare folder of shards, and {purpose} needs a dataset that lmshard wrote. "
                f"Name the folder that holds its {layout.MANIFEST}."
            )
        return self.manifest

    @cached_property
    def sources(self) -> list[str]:
        """The names of the input files, as the index numbers them."""
        return [entry["name"] for entry in self.require_manifest("reading documents")["inputs"]]

    @cached_property
    def tokenizer(self) -> Any:
        """The dataset's own copy, as a `tokenizers.Tokenizer`."""
        from tokenizers import Tokenizer

        self.require_manifest("decoding")
        return Tokenizer.from_str((self.path / layout.TOKENIZER).read_text(encoding="utf-8"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (str(self.path), self.fingerprint)

    def __repr__(self) -> str:
        return f"lmshard.open({str(self.path)!r})"


def open_dataset(path: PathLike) -> Dataset:
    """Open a finished dataset, or a bare folder of `_i_<idx>_t_<count>.npy` shards."""
    return Dataset(path)


def _reopen(path: str, fingerprint: str) -> Dataset:
    dataset = Dataset(path)
    if dataset.fingerprint != fingerprint:
        raise LmshardError(f"{path} has changed since it was opened. Restore it, or start again on the new data.")
    return dataset
