"""The names of a dataset's files, and the columns of its index."""

import re
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
KindName = Literal["text", "chat", "choice"]
InputKind = Literal["text", "chat", "choice", "tokens"]  # token ids are stored as text or, with masks, as chat

IGNORE = -100  # as a label, where a token is not trained
ROW_BITS = 40  # a document's origin, as one integer, has its row in these bits and its file's number above them

MANIFEST = "manifest.json"
SHARDS, INDEX, MASKS, FIELDS = "shards", "index", "masks", "fields"
TOKENIZER = "tokenizer/tokenizer.json"
CHAT_TEMPLATES = "tokenizer/chat_templates.json"
BAD_RECORDS = "bad_records.jsonl"
WORK = "lmshard-work"
EXPORT_LISTING = ".lmshard-export.json"
EXPORT_FOLDERS = ("train", "val", "tokenizer")  # which only the nanotron format has

END_OF_TEXT = r"</s>|<eos>|<[^\w\n]*end.{0,3}of.{0,3}(?:text|sentence)[^\w\n]*>"  # as text or as UTF-8
SHARD_NAME = re.compile(r"_i_(\d+)_t_(\d+)\.npy$")
_BAD_RECORDS_NAME = re.compile(r"bad_records(\.append-\d+)?\.jsonl")
_EXPORT_NAME = re.compile(r"(train|val)([-_]\d{6,})?\.(bin|idx|ds|ds\.index|ds\.metadata|npy|csv\.gz|parquet)")
_STEMS = {INDEX: "index", MASKS: "mask"}


class _StoredKind(NamedTuple):
    """What is stored for one kind of record. encode/kinds.py says how each is read and encoded."""

    has_masks: bool
    columns: tuple[str, ...]  # of the index, beyond those of every kind


_KINDS: dict[KindName, _StoredKind] = {
    "text": _StoredKind(has_masks=False, columns=()),
    "chat": _StoredKind(has_masks=True, columns=("first_trained",)),
    "choice": _StoredKind(has_masks=True, columns=("first_trained", "choices", "subject")),
}


def shard_name(folder: str, number: int, tokens: int) -> str:
    """Of a shard, or of its index or mask. Only shards carry a count, so that a search for them finds nothing else."""
    return f"shard_i_{number:06}_t_{tokens}.npy" if folder == SHARDS else f"{_STEMS[folder]}_i_{number:06}.npy"


def shard_file(folder: str, number: int, tokens: int) -> str:
    """Its path below the dataset."""
    return f"{folder}/{shard_name(folder, number, tokens)}"


def bad_records_file(append: int) -> str:
    """Appends count from 1. Each has a list of its own, since no file that a manifest lists may change."""
    return f"bad_records.append-{append}.jsonl" if append else BAD_RECORDS


def is_bad_records_file(name: str) -> bool:
    return _BAD_RECORDS_NAME.fullmatch(name) is not None


def is_export_file(name: str) -> bool:
    """Whether an export could have written `name`."""
    return _EXPORT_NAME.fullmatch(name) is not None


def token_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


def has_masks(kind: KindName) -> bool:
    return _KINDS[kind].has_masks


def shard_folders(kind: KindName) -> tuple[str, ...]:
    """The folders in which each shard has a file."""
    return (SHARDS, INDEX, MASKS) if has_masks(kind) else (SHARDS, INDEX)


def index_dtype(kind: KindName, packed: bool = False) -> np.dtype[np.void]:
    """One entry for each document, or for each piece of a packed dataset."""
    return PACKED_INDEX if packed else _index_with(*_KINDS[kind].columns)


def _index_with(*columns: str) -> np.dtype[np.void]:
    # All columns are int64, so that numpy can search one without a copy.
    return np.dtype([(name, "<i8") for name in ("start", "end", "file", "row", *columns)])


PACKED_INDEX = _index_with("offset")


def origins_of(entries: Array) -> Array:
    """Of entries of the index."""
    return np.asarray((entries["file"] << ROW_BITS) + entries["row"])


def file_and_row(origin: int) -> tuple[int, int]:
    return divmod(origin, 1 << ROW_BITS)


def differs_from_previous(values: Array) -> Array:
    """True for the first too."""
    differs = np.ones(len(values), bool)
    differs[1:] = values[1:] != values[:-1]
    return differs


def sorted_distinct(values: Array) -> Array:
    """np.unique hashes in recent versions, which takes a second for a million keys."""
    values = np.sort(values)
    return np.asarray(values[differs_from_previous(values)])


def is_among(values: Array, ascending: Array) -> Array:
    """`ascending` is not empty."""
    return np.asarray(ascending.take(ascending.searchsorted(values), mode="clip") == values)
