"""manifest.json: what a finished dataset holds. docs/format.md describes each key."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from lmshard.errors import LmshardError
from lmshard.format.layout import MANIFEST

FORMAT_VERSION = 1


class ShardEntry(TypedDict):
    number: int
    tokens: int  # the size of the array, padding included
    padding: int
    trained: int
    documents: int
    checksums: dict[str, str]  # by folder


class InputEntry(TypedDict):
    name: str
    size: int | None
    version: str


class TokenizerEntry(TypedDict):
    name: str
    fingerprint: str
    vocab_size: int
    special_tokens: dict[str, str]  # the tokenizer's own, by role: "eos_token" and so on
    pad_id: int | None
    bos_id: int | None  # put before each document
    eos_id: int | None  # put after each document


class Accounting(TypedDict):
    records: int
    documents: int
    tokens: int
    skipped: dict[str, int]
    notes: dict[str, int]


class Packing(TypedDict):
    strategy: str
    seq_len: int
    pad_id: int
    rows: int
    fill: float
    input_tokens: int
    packed_tokens: int
    padded_tokens: int
    cut_tokens: int
    dropped_tokens: int
    split_documents: int
    truncated_documents: int
    dropped_documents: int
    untrainable_documents: int


class Choice(TypedDict):
    letter_ids: list[int]  # of A, B, ... after "Answer:", as many as the widest question needs
    cue_tokens: int  # in "Answer:"
    subjects: dict[str, str]  # the index's code, in decimal, to the name


class Contents(TypedDict):
    """What a job knows of its dataset before the shards are written."""

    kind: str
    dtype: str
    options: dict[str, Any]
    tokenizer: TokenizerEntry
    engine: dict[str, str | None]
    inputs: list[InputEntry]
    accounting: Accounting
    packing: Packing | None
    choice: Choice | None


class Manifest(Contents):
    format: str
    format_version: int
    written_by: str
    checksum: str  # of all the other keys
    fingerprint: str
    files: dict[str, str]  # checksums of everything but shards, index and masks
    shards: list[ShardEntry]


def fingerprint(value: Any) -> str:
    """A short, stable digest of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def shards_fingerprint(shards: list[ShardEntry]) -> str:
    """Identifies the training data. The index is left out: it also says which files the documents came from."""
    return fingerprint([[s["number"], s["documents"], *map(s["checksums"].get, ("shards", "masks"))] for s in shards])


def read_manifest(root: Path) -> Manifest:
    path = root / MANIFEST
    try:
        found = json.loads(path.read_bytes())
    except ValueError as error:
        raise LmshardError(f"{path} is damaged ({error}). Restore it, or build the dataset again.") from None
    if not isinstance(found, dict) or found.get("format") != "lmshard":
        raise LmshardError(f"{path} is not an lmshard manifest. Name another folder.")
    version = found.get("format_version")
    if version != FORMAT_VERSION:
        raise LmshardError(
            f"{root} has format version {version}, and this lmshard reads version {FORMAT_VERSION}. Upgrade lmshard."
        )
    if missing := sorted(Manifest.__required_keys__ - found.keys()):
        raise LmshardError(f"{path} is damaged (it lacks {missing[0]!r}). Restore it, or build the dataset again.")
    return cast(Manifest, found)


def manifest_checksum(manifest: Mapping[str, Any]) -> str:
    return fingerprint({key: value for key, value in manifest.items() if key != "checksum"})
