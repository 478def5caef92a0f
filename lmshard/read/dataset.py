"""A finished dataset: its splits, tokens and documents."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from lmshard.errors import LmshardError, counted, did_you_mean_path
from lmshard.format import layout
from lmshard.format.arrays import RESTORE
from lmshard.format.layout import IGNORE, Array
from lmshard.format.manifest import NO_TOKENIZER, InputEntry, Manifest, Packing, read_stored_manifest
from lmshard.read.foreign import LlmcShards, MegatronShards
from lmshard.read.shards import BareShards, ListedShards, ShardSet, was_appended_to
from lmshard.read.spelling import compiled, token_lengths
from lmshard.read.split import SPLITS, Split
from lmshard.read.stream import Stream
from lmshard.storage import Location, PathLike, locate, path_or_url
from lmshard.storage.location import waiting_out_outages

if TYPE_CHECKING:
    from lmshard.read.fields import Fields

_TOKENS_SHOWN = 16


@dataclass(frozen=True, eq=False)
class Document:
    tokens: Array
    loss_mask: Array  # true where the token is trained on
    source: str
    row: int  # from 1; the line number in JSON Lines
    offset: int = 0  # where this piece of a packed dataset begins in its document
    _read_fields: Callable[[], dict[str, Any]] = dict
    _decode: Callable[[Array], str] = str

    @cached_property
    def fields(self) -> dict[str, Any]:
        """What `tokenize --keep` and `annotate` have stored for it."""
        return self._read_fields()

    @property
    def text(self) -> str:
        """Its tokens decoded, special ones included."""
        return self._decode(self.tokens)

    def __repr__(self) -> str:
        first = self.tokens[:_TOKENS_SHOWN]
        start = repr(first.tolist())
        with suppress(LmshardError, ImportError):  # there may be no tokenizer
            start = repr(self._decode(first))
        more = "..." if len(first) < len(self.tokens) else ""
        return (
            f"<lmshard.Document {self.source!r}, row {self.row}, {counted(len(self.tokens), 'token')}: {start}{more}>"
        )


class Documents(Sequence[Document]):
    def __init__(self, dataset: "Dataset", split: str) -> None:
        self._dataset, self._split, self._sources = dataset, dataset.split(split), dataset.sources

    def __len__(self) -> int:
        return len(self._split.index)

    def __repr__(self) -> str:
        noun = "piece" if self._dataset.packing else "document"
        return f"<{counted(len(self), f'{self._split.name} {noun}')} of {str(self._dataset.location)!r}>"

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
        return self._document(number % len(self))

    def _document(self, number: int) -> Document:
        split = self._split
        split.require_unchanged()
        ((shard, at, _),) = split.index.spans(number, number + 1)
        entry = dict(zip(split.index.dtype.names or (), split.index.part(shard, at, at + 1)[0].item()))
        fits = 0 <= entry["start"] <= entry["end"] - split.least_length and entry["end"] <= split.shards[shard].tokens
        if not fits or not 0 <= entry["file"] < len(self._sources):
            raise split.damaged_index(shard)
        span = (shard, entry["start"], entry["end"])
        tokens = split.tokens.part(*span)
        split.require_ids(tokens[None], [split.tokens.edges[shard] + entry["start"]])
        mask = np.ones(len(tokens), bool) if split.mask is None else split.mask.part(*span)
        fields = partial(_fields_of, self._dataset, split.name, number)
        source = self._sources[entry["file"]]
        return Document(tokens, mask, source, entry["row"], entry.get("offset", 0), fields, self._dataset.decode)


def _fields_of(dataset: "Dataset", split: str, number: int) -> dict[str, Any]:
    return dataset.fields.of_document(dataset.split(split), number)


class Dataset:
    """What `lmshard.open` returns. Its `manifest` is None unless lmshard wrote it."""

    def __init__(self, path: PathLike) -> None:
        self.location = locate(path)
        self.path = path_or_url(self.location)
        self._read_from(open_shards(self.location))

    def _read_from(self, shard_set: ShardSet) -> None:
        self._shard_set = shard_set
        self.manifest = self._shard_set.manifest
        self.dtype = self._shard_set.dtype
        self.fingerprint = self._shard_set.fingerprint
        self.what = shard_set.what
        self.warnings = shard_set.warnings
        self._splits = {name: self.open_split(name) for name in SPLITS}

    @property
    def fingerprints(self) -> list[str]:
        """The one that it had before each append, oldest first, and then its own."""
        earlier = self.manifest.get("earlier", []) if self.manifest else []
        return [*(version["fingerprint"] for version in earlier), self.fingerprint]

    @property
    def has_grown(self) -> bool:
        """Whether an append has ever added documents."""
        return self.fingerprints[0] != self.fingerprint

    def as_it_was(self, fingerprint: str) -> "Dataset":
        """The dataset when it had this fingerprint."""
        if fingerprint == self.fingerprint:
            return self
        if fingerprint not in self.fingerprints:
            raise changed_since_opened(str(self.location))
        earlier = Dataset.__new__(Dataset)
        earlier.location, earlier.path = self.location, self.path
        earlier._read_from(self._shard_set.before_append(self.fingerprints.index(fingerprint)))
        return earlier

    @property
    def splits(self) -> list[str]:
        """The names of the splits that hold anything."""
        return [name for name, split in self._splits.items() if split.shards]

    @property
    def packing(self) -> Packing | None:
        return self.manifest["packing"] if self.manifest else None

    @property
    def seq_len(self) -> int | None:
        """The length of a packed dataset's rows."""
        return self.packing["seq_len"] if self.packing else None

    @property
    def pad_id(self) -> int:
        """What a row holds where it has no token."""
        if self.packing:
            return self.packing["pad_id"]
        if self.manifest and self.manifest["tokenizer"]["pad_id"] is not None:
            return self.manifest["tokenizer"]["pad_id"]
        return 0

    @property
    def vocab_size(self) -> int:
        """One more than the tokenizer's highest id: the rows that an embedding needs."""
        return self.require_tokenizer("vocab_size")["tokenizer"]["vocab_size"]

    @property
    def has_documents(self) -> bool:
        """Whether their boundaries are stored."""
        return self._shard_set.index_dtype is not None

    @property
    def has_tokenizer(self) -> bool:
        return self.manifest is not None and self.manifest["tokenizer"]["fingerprint"] != NO_TOKENIZER

    @property
    def is_foreign(self) -> bool:
        """Whether it is in another trainer's format, or was packed from that."""
        return self._shard_set.is_foreign or (self.manifest is not None and not self.has_tokenizer)

    @property
    def inputs(self) -> list[InputEntry]:
        """`sources`, with their sizes and versions."""
        return self._shard_set.inputs()

    def split(self, name: str) -> Split:
        return self._splits[_known_split(name)]

    def open_split(self, name: str, scattered: bool = False) -> Split:
        """A split with maps of its own, so that how one reader goes through it does not slow another."""
        return Split(self._shard_set, _known_split(name), scattered)

    def tokens(self, split: str = "train") -> Stream:
        """A split's tokens as one sliceable sequence."""
        return self.split(split).tokens

    def documents(self, split: str = "train") -> Sequence[Document]:
        """A split's documents or, in a packed dataset, their pieces."""
        return Documents(self, split)

    def table(self, split: str = "train") -> Any:
        """A pyarrow Table of fields, with a row for each item of `documents(split)`, in order."""
        vars(self).pop("fields", None)  # it may have been annotated since
        return self.fields.table(self.split(split))

    @cached_property
    def fields(self) -> "Fields":
        from lmshard.read.fields import Fields  # which loads pyarrow

        return Fields(self)

    @overload
    def decode(self, ids: int | Sequence[int]) -> str: ...
    @overload
    def decode(self, ids: Any) -> Any: ...
    def decode(self, ids: Any) -> str | list[Any]:
        """The text of token ids, special tokens included, or a list of texts for a batch. It passes over -100."""
        if isinstance(ids, Mapping):
            raise LmshardError("decode takes token ids, and not a dict. Give one field, as in batch['input_ids'].")
        ids = ids.tolist() if hasattr(ids, "tolist") else ids  # a tensor too, on any device
        ids = list(ids) if isinstance(ids, Iterable) else [ids]
        first = next(iter(ids), 0)
        if isinstance(first, list | tuple) or getattr(first, "ndim", 0) > 0:
            return list(map(self.decode, ids))
        decoder, row = self._decoder, np.asarray(ids)
        if len(row) and row.dtype.kind not in "iu":
            raise LmshardError(f"decode takes token ids, and not {ids[:3]!r:.80}. Give whole numbers.")
        row = row[(row != IGNORE) & (row < self.vocab_size)]  # a model with a padded embedding may sample a higher id
        if row.min(initial=0) < 0:
            raise LmshardError(f"decode takes token ids and {IGNORE}, and no {row.min()}. Leave that out.")
        return str(decoder.decode(row.tolist(), skip_special_tokens=False))

    def read_file(self, name: str) -> bytes:
        """One of the files that the manifest lists beside the shards, checked against its checksum."""
        return self._shard_set.read_file(name)

    def require_listed(self, entries: Array) -> None:
        """That the manifest lists each input and subject that these entries of the index name."""
        if ((entries["file"] < 0) | (entries["file"] >= len(self.sources))).any():
            raise LmshardError(f"The index of {self.location} names inputs that its manifest lacks. {RESTORE}")
        choice = self.manifest and self.manifest["choice"]
        if choice and not set(map(str, np.unique(entries["subject"]).tolist())) <= choice["subjects"].keys():
            raise LmshardError(f"The index of {self.location} has subjects that its manifest lacks. {RESTORE}")

    def require_manifest(self, purpose: str) -> Manifest:
        if self.manifest is None:
            remedy = f"Name the folder that holds its {layout.MANIFEST}"
            if self.is_foreign:
                remedy = "Build one with `lmshard tokenize`"
            raise LmshardError(
                f"{self.location} is {self.what}, and {purpose} needs a dataset that lmshard wrote. {remedy}."
            )
        return self.manifest

    def require_tokenizer(self, purpose: str) -> Manifest:
        if self.is_foreign:
            raise LmshardError(
                f"{self.location} names no tokenizer, and {purpose} needs one. Decode its ids with the tokenizer that "
                "made them, or build a dataset with `lmshard tokenize`."
            )
        return self.require_manifest(purpose)

    @cached_property
    def sources(self) -> list[str]:
        """The names of the input files, as the index numbers them."""
        self.split("train").require_index("reading documents")
        return self._shard_set.sources()

    @cached_property
    def tokenizer(self) -> Any:
        """The dataset's own copy, as a `tokenizers.Tokenizer`."""
        from tokenizers import Tokenizer

        self.require_tokenizer("decoding")
        return Tokenizer.from_str(self.read_file(layout.TOKENIZER).decode())

    @cached_property
    def _decoder(self) -> Any:
        return compiled(self.tokenizer)

    @cached_property
    def token_bytes(self) -> Array:
        """Each id's length in UTF-8 bytes, and 0 for special tokens. For bits per byte."""
        vocab_size = self.require_tokenizer("token_bytes")["tokenizer"]["vocab_size"]
        return token_lengths(self.tokenizer, vocab_size)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.location.pinned, self.fingerprint)

    def __repr__(self) -> str:
        parts = [self.manifest["kind"] if self.manifest else self.what]
        parts += [f"packed in rows of {self.seq_len}"] if self.seq_len else []
        noun = "piece" if self.packing else "document"
        for name in self.splits:
            documents = f" in {counted(len(self.split(name).index), noun)}" if self.has_documents else ""
            tokens = sum(shard.tokens - shard.padding for shard in self.split(name).shards)
            parts.append(counted(tokens, f"{name} token") + documents)
        return f"<lmshard.Dataset {str(self.location)!r}: {', '.join(parts)}>"


def open_dataset(path: PathLike) -> Dataset:
    """Open a finished dataset, a folder of `_i_<idx>_t_<count>.npy` or llm.c files, or a Megatron .idx or prefix.

    An hf://datasets/owner/name[@revision][/folder] URL is fetched into the hub's cache first.
    """
    return Dataset(path)


FORMATS: list[type[ShardSet]] = [ListedShards, MegatronShards, LlmcShards, BareShards]


def open_shards(root: Location) -> ShardSet:
    for shard_set in FORMATS:
        if shard_set.recognizes(root):
            return shard_set(root)
    if (root / layout.WORK).exists():
        raise LmshardError(f"{root} is unfinished. Run the command that began it again, to finish it.")
    if root.is_remote:
        raise LmshardError(f"There is no {root / layout.MANIFEST}. Name the folder that `lmshard tokenize -o` wrote.")
    if str(root).endswith((".yaml", ".yml")):
        raise LmshardError(f"{root} is no dataset. If it is a plan, give the loader lmshard.Plan({str(root)!r}).")
    raise LmshardError(
        f"{root} is not a folder. Name the folder that `lmshard tokenize -o` wrote, or a Megatron .idx file."
        + did_you_mean_path(str(root))
    )


def _known_split(name: str) -> str:
    if name not in SPLITS:
        raise LmshardError(f"There is no split {name!r}. Use 'train' or 'val'.")
    return name


def _reopen(path: str, fingerprint: str) -> Dataset:
    with waiting_out_outages():  # a worker may be started in mid-run
        return Dataset(path).as_it_was(fingerprint)


def require_still_in_place(dataset: Dataset) -> None:
    """For one who will open its folder again. Damage is left for them to find."""
    root = dataset.location
    now = read_stored_manifest(root).get("fingerprint") if dataset.manifest else open_shards(root).fingerprint
    if now == dataset.fingerprint:
        return
    if dataset.manifest and was_appended_to(root, dataset.manifest):
        raise LmshardError(f"{root} was appended to since it was opened. Open it again, or pass its path.")
    raise changed_since_opened(str(root))


def changed_since_opened(path: str) -> LmshardError:
    return LmshardError(f"{path} has changed since it was opened. Restore it, or start again on the new data.")
