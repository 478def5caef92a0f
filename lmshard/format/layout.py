"""The names of a dataset's files, and the columns of its index."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MANIFEST = "manifest.json"
SHARDS, INDEX, MASKS = "shards", "index", "masks"
TOKENIZER = "tokenizer/tokenizer.json"
CHAT_TEMPLATES = "tokenizer/chat_templates.json"
BAD_RECORDS = "bad_records.jsonl"
WORK = "lmshard-work"

SHARD_NAME = re.compile(r"_i_(\d+)_t_(\d+)\.npy$")
_STEMS = {SHARDS: "shard", INDEX: "index", MASKS: "mask"}


def shard_file(folder: str, number: int, tokens: int) -> str:
    """The path, below the dataset, of a shard or of its index or mask.

    Only shards carry a count, so that a recursive search for shard names finds nothing else.
    """
    count = f"_t_{tokens}" if folder == SHARDS else ""
    return f"{folder}/{_STEMS[folder]}_i_{number:06}{count}.npy"


def is_shard_file(folder: str, name: str) -> bool:
    """Whether lmshard could have written `name` in `folder`."""
    return re.fullmatch(rf"{_STEMS[folder]}_i_\d{{6,}}(_t_\d+)?\.npy", name) is not None


def token_dtype(vocab_size: int) -> str:
    return "uint16" if vocab_size <= 1 << 16 else "uint32"


def has_masks(kind: str) -> bool:
    return kind != "text"


def index_dtype(kind: str, packed: bool = False) -> np.dtype[np.void]:
    """One entry a document (or packed piece). All columns are int64, so numpy can search one without a copy."""
    columns = ["start", "end", "file", "row"]
    if packed:
        columns.append("offset")
    elif has_masks(kind):
        columns.append("first_trained")
        if kind == "choice":
            columns += ["choices", "subject"]
    return np.dtype([(name, "<i8") for name in columns])
