"""manifest.json: what a finished dataset holds. docs/format.md describes each key."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from itertools import dropwhile, pairwise
from typing import Any, TypedDict, cast

from lmshard.errors import LmshardError
from lmshard.format.columns import is_type
from lmshard.format.layout import MANIFEST, KindName, shard_file, shard_folders
from lmshard.format.recipe import check_recipe, tokenize_recipe
from lmshard.format.stored import Malformed, require, require_type
from lmshard.storage import Location

FORMAT_VERSION = 3  # the latest that is read; `format_version_of` says which is written
NO_TOKENIZER = "unknown"  # its name and fingerprint, in a pack of another trainer's files

_NOT_COUNTS = ("strategy", "seq_len", "pad_id", "fill", "align", "max_docs_per_row")
_TRAINED = ("input_trained_tokens", "packed_trained_tokens")

DIFFERENT_RULES = "an added token has another lstrip, rstrip, single_word or normalized"


class _Probed(TypedDict, total=False):
    probes: dict[str, str]  # by folder, of the tokens and the mask (see arrays.py); release 0.1.0 wrote none


class ShardEntry(_Probed):
    number: int
    tokens: int  # the size of the array, padding included
    padding: int
    trained: int
    documents: int
    checksums: dict[str, str]  # by folder


class DigestEntry(TypedDict):
    """Of an input's records. jobs/tokenize/identify.py makes it."""

    rows: int
    first: str
    hash: str


class _OptionalOfInput(TypedDict, total=False):
    query: str  # a digest of the URL's parameters that select the file
    blob: str  # a hub file's hash in its repository
    digest: DigestEntry  # if it was read to its end; release 0.1.0 wrote none
    same_as: int  # if it was left out: the number of the input that has its records


class InputEntry(_OptionalOfInput):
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


class EngineEntry(TypedDict):
    name: str
    fallback: str | None  # why the fast engine was not used, though it was asked for


class _PerTurnAccounting(TypedDict, total=False):
    extra_documents: int  # those after the first of each record; absent if there are none


class Accounting(_PerTurnAccounting):
    records: int
    documents: int
    tokens: int
    skipped: dict[str, int]
    notes: dict[str, int]


class _Exclusions(TypedDict, total=False):
    """Those of the dropped that --exclude named; absent if there are none."""

    excluded_documents: int
    excluded_tokens: int


class _Trained(TypedDict, total=False):
    """Those of the tokens that the loss mask covers, which for text is all. Release 0.1.0 wrote neither."""

    input_trained_tokens: int
    packed_trained_tokens: int


class _Shaped(TypedDict, total=False):
    """Each is absent unless its flag was given."""

    align: int
    alignment_tokens: int  # those of the padded that lie within a document's segment
    max_docs_per_row: int


class Packing(_Exclusions, _Trained, _Shaped):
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


class TurnTokens(TypedDict):
    """What --per-turn wrote, before any copies were removed."""

    all: int
    last: int  # in the last document of each conversation, which is about what it has without that flag


class PartEntry(TypedDict):
    """What one part of a selection gave to training, repeats included."""

    name: str
    dataset: str
    documents: int
    tokens: int


class _Optional(TypedDict, total=False):
    unchecked_input: str  # the name of a compressed input whose checksum lay too far past a limit to be read
    copy_share: float  # of the documents; absent from deduplicated and packed datasets
    unknown_tokens: int  # absent if there are none
    fields: dict[str, Any]  # the type of each that is stored; columns.py says how that is written
    turn_tokens: TurnTokens
    parts: list[PartEntry]  # of a selection
    validation_of: dict[str, int]  # in a selection's shard 0, the documents of each first shard 0, by its checksum


class Contents(_Optional):
    """What a job knows of its dataset before the shards are written."""

    kind: KindName
    dtype: str
    options: dict[str, Any]  # a stored recipe
    tokenizer: TokenizerEntry
    engine: EngineEntry
    inputs: list[InputEntry]
    accounting: Accounting
    packing: Packing | None
    choice: Choice | None


class Earlier(TypedDict):
    """A dataset as it was before one append, or one annotation, which adds neither inputs nor shards."""

    fingerprint: str
    checksum: str  # of its manifest
    shards: int  # how many it had, shard 0 included
    inputs: int
    accounting: Accounting
    packing: Packing | None


class _Appended(TypedDict, total=False):
    earlier: list[Earlier]  # oldest first; absent if nothing was ever appended


class Manifest(Contents, _Appended):
    format: str
    format_version: int
    written_by: str
    checksum: str  # of all the other keys
    fingerprint: str
    files: dict[str, str]  # checksums of everything but shards, index and masks
    shards: list[ShardEntry]


def fingerprint(value: Any) -> str:
    """A short, stable digest of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, check_circular=False).encode()).hexdigest()[:32]


def shards_fingerprint(shards: list[ShardEntry]) -> str:
    """Identifies the training data. The index is left out: it also says which files the documents came from."""
    return fingerprint(
        [[s["number"], s["documents"], s["checksums"].get("shards"), s["checksums"].get("masks")] for s in shards]
    )


def format_version_of(packing: Packing | None, shards: list[ShardEntry]) -> int:
    """The lowest that serves.

    A reader of version 1 takes `concat` rows to have padding only at the split's end, and one of version 2 takes any
    row to have it only at the row's end.
    """
    if packing is not None and "align" in packing:
        return 3
    is_concat = packing is not None and packing["strategy"] == "concat"
    return 2 if is_concat and any(shard["padding"] for shard in shards[:-1] if shard["number"]) else 1


def _as_earlier(manifest: Manifest) -> Earlier:
    """What the manifest after an append keeps of this one."""
    return {
        "fingerprint": manifest["fingerprint"],
        "checksum": manifest["checksum"],
        "shards": len(manifest["shards"]),
        "inputs": len(manifest["inputs"]),
        "accounting": manifest["accounting"],
        "packing": manifest["packing"],
    }


def history(manifest: Manifest) -> list[Earlier]:
    """Each state that the dataset has had, oldest first, and then the present one."""
    return [*manifest.get("earlier", []), _as_earlier(manifest)]


def before_append(manifest: Manifest, number: int) -> Manifest:
    """All that a reader needs of the manifest that `manifest["earlier"][number]` stands for."""
    earlier = manifest["earlier"][number]
    return {
        **manifest,
        "fingerprint": earlier["fingerprint"],
        "checksum": earlier["checksum"],
        "shards": manifest["shards"][: earlier["shards"]],
        "inputs": manifest["inputs"][: earlier["inputs"]],
        "accounting": earlier["accounting"],
        "packing": earlier["packing"],
        "earlier": manifest["earlier"][:number],
    }


def state_with_checksum(manifest: Manifest, checksum: str) -> Manifest | None:
    """The dataset as it was when its manifest had this checksum, if it ever had."""
    if manifest["checksum"] == checksum:
        return manifest
    for number, earlier in enumerate(manifest.get("earlier", [])):
        if earlier["checksum"] == checksum:
            return before_append(manifest, number)
    return None


def val_input_numbers(manifest: Manifest) -> range:
    """Where the --val-input files are in `inputs`: last among those of the first run."""
    earlier = manifest.get("earlier")
    end = earlier[0]["inputs"] if earlier else len(manifest["inputs"])
    return range(end - tokenize_recipe(manifest["options"]).val_inputs, end)


def validation_of(manifest: Manifest) -> dict[str, int]:
    """Whose shard 0 the dataset's own is made of: the documents of each, in order, by its checksum."""
    shard = manifest["shards"][0]
    return manifest.get("validation_of", {} if shard["number"] else {shard["checksums"]["shards"]: shard["documents"]})


def shard_entry(manifest: Manifest, number: int) -> ShardEntry:
    """A dataset without validation has no shard 0."""
    return manifest["shards"][number - manifest["shards"][0]["number"]]


def shard_checksums(shard: ShardEntry) -> dict[str, str]:
    """By the file's path below the dataset."""
    return {shard_file(folder, shard["number"], shard["tokens"]): found for folder, found in shard["checksums"].items()}


def manifest_checksum(stored: Mapping[str, Any]) -> str:
    return fingerprint({key: value for key, value in stored.items() if key != "checksum"})


def read_manifest(root: Location) -> Manifest:
    manifest = read_manifest_unverified(root)
    if manifest_checksum(manifest) != manifest["checksum"]:
        raise _damaged(root, "it does not match its own checksum")
    return manifest


def read_manifest_unverified(root: Location) -> Manifest:
    """One that is well formed, but may not match its own checksum."""
    stored = read_stored_manifest(root)
    version = stored.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise LmshardError(
            f"{root} has format version {version}, and this lmshard reads up to version {FORMAT_VERSION}. "
            "Upgrade lmshard."
        )
    manifest = cast(Manifest, stored)
    try:
        require_type([manifest], Manifest, "manifest")
        _require_sense(manifest)
    except Malformed as error:
        raise _damaged(root, str(error)) from None
    return manifest


def read_stored_manifest(root: Location) -> dict[str, Any]:
    """With none of its keys checked."""
    text = (root / MANIFEST).read()
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _damaged(root, str(error)) from None
    if not isinstance(stored, dict) or stored.get("format") != "lmshard":
        raise LmshardError(f"{root / MANIFEST} is not an lmshard manifest. Name another folder.")
    return stored


def _require_sense(manifest: Manifest) -> None:
    """What readers rely on. Whoever edits a manifest can compute its checksum too."""
    shards, packing, tokenizer = manifest["shards"], manifest["packing"], manifest["tokenizer"]
    check_recipe(manifest["options"])
    require(manifest["dtype"] in ("uint16", "uint32"), "dtype")
    require(all(".." not in name and not name.startswith("/") for name in manifest["files"]), "files")
    for token in (tokenizer["pad_id"], tokenizer["bos_id"], tokenizer["eos_id"], packing and packing["pad_id"]):
        require(not token or token in range(tokenizer["vocab_size"]), "tokenizer")
    if choice := manifest["choice"]:
        require(all(token in range(tokenizer["vocab_size"]) for token in choice["letter_ids"]), "letter_ids")
    require(is_type(manifest.get("fields")), "fields")
    row = packing["seq_len"] if packing else 1
    require(row >= 1, "seq_len")
    if packing:
        align = packing.get("align", 1)
        require(align >= 1 and row % align == 0 and packing.get("max_docs_per_row", 1) >= 1, "packing")
    require(bool(shards) and shards[0]["number"] in (0, 1), "shards")
    folders = set(shard_folders(manifest["kind"]))
    for number, shard in enumerate(shards, shards[0]["number"]):
        has_tokens = 0 <= shard["padding"] < shard["tokens"] and shard["tokens"] % row == 0 and shard["documents"] > 0
        require(has_tokens and shard["number"] == number and shard["checksums"].keys() == folders, "shards")
        require(0 <= shard["trained"] <= shard["tokens"], "trained")
    require(sum(shard["tokens"] + shard["documents"] for shard in shards) < 1 << 56, "shards")  # bytes fit an int64
    for entry in manifest["inputs"]:
        require(entry.get("same_as", 0) in range(len(manifest["inputs"])), "same_as")
    for earlier in manifest.get("earlier", []):
        fits = 0 < earlier["shards"] <= len(shards) and 0 < earlier["inputs"] <= len(manifest["inputs"])
        its_row = earlier["packing"]["seq_len"] if earlier["packing"] else 1
        require(fits and its_row == row and bool(earlier["packing"]) == bool(packing), "earlier")


def manifest_text(stored: Mapping[str, Any]) -> str:
    """JSON with one line for each key, input and shard."""
    lines = []
    for key, value in stored.items():
        if isinstance(value, list):
            items = ",\n  ".join(map(json.dumps, value))
            lines.append(f" {json.dumps(key)}: [\n  {items}\n ]")
        else:
            lines.append(f" {json.dumps(key)}: {json.dumps(value)}")
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _damaged(root: Location, cause: str) -> LmshardError:
    return LmshardError(f"{root / MANIFEST} is damaged ({cause}). Restore it, or build the dataset in another folder.")


# A manifest's counts are totals over all its appends. These add an append's to them, and take them apart again.


class Addition(TypedDict):
    """What one append added."""

    inputs: int  # without those that were left out as duplicates
    shards: int
    tokens: int  # without padding
    accounting: Accounting
    packing: Packing | None
    fingerprint: str  # of the dataset after it


def additions(manifest: Manifest) -> list[Addition]:
    """Oldest first."""
    return [_addition(manifest, before, after) for before, after in pairwise(history(manifest)) if _grew(before, after)]


def was_annotated_since(manifest: Manifest, checksum: str) -> bool:
    """Since the dataset's manifest had this checksum."""
    states = dropwhile(lambda state: state["checksum"] != checksum, history(manifest))
    return not all(_grew(before, after) for before, after in pairwise(states))


def _grew(before: Earlier, after: Earlier) -> bool:
    return (before["inputs"], before["shards"]) != (after["inputs"], after["shards"])


def _addition(manifest: Manifest, before: Earlier, after: Earlier) -> Addition:
    shards = manifest["shards"][before["shards"] : after["shards"]]
    packing = None
    if after["packing"] and before["packing"]:
        packing = add_packing(after["packing"], before["packing"], sign=-1)
    return {
        "inputs": sum("same_as" not in entry for entry in manifest["inputs"][before["inputs"] : after["inputs"]]),
        "shards": len(shards),
        "tokens": sum(shard["tokens"] - shard["padding"] for shard in shards),
        "accounting": add_accounting(after["accounting"], before["accounting"], sign=-1),
        "packing": packing,
        "fingerprint": after["fingerprint"],
    }


def add_accounting(first: Accounting, second: Accounting, sign: int = 1) -> Accounting:
    """A `sign` of -1 subtracts."""
    total: Accounting = {
        "records": first["records"] + sign * second["records"],
        "documents": first["documents"] + sign * second["documents"],
        "tokens": first["tokens"] + sign * second["tokens"],
        "skipped": _add_reasons(first["skipped"], second["skipped"], sign),
        "notes": _add_reasons(first["notes"], second["notes"], sign),
    }
    if extra := first.get("extra_documents", 0) + sign * second.get("extra_documents", 0):
        total["extra_documents"] = extra
    return total


def _add_reasons(first: Mapping[str, int], second: Mapping[str, int], sign: int) -> dict[str, int]:
    total = Counter(first)
    total.update({reason: sign * count for reason, count in second.items()})
    return {reason: count for reason, count in sorted(total.items()) if count}


def add_packing(first: Packing, second: Packing, sign: int = 1) -> Packing:
    """A `sign` of -1 subtracts."""
    total: dict[str, Any] = dict(first)
    for key, count in second.items():
        if key not in _NOT_COUNTS:
            total[key] = total.get(key, 0) + sign * cast(int, count)
    for key in _TRAINED:
        if key not in first or key not in second:  # then it is unknown, whereas other absent counts are 0
            total.pop(key, None)
    total["fill"] = total["packed_tokens"] / max(1, total["rows"] * total["seq_len"])
    return cast(Packing, total)


def matching_rules(tokenizer: dict[str, Any]) -> str:
    """A digest of how the added tokens of a parsed tokenizer.json match text.

    The stored fingerprint leaves this out, and cannot change, since released datasets hold it. So two tokenizers are
    the same only if their fingerprints and these rules agree.
    """
    flags = ["lstrip", "rstrip", "single_word"]
    if tokenizer["normalizer"] is not None:
        flags.append("normalized")
    return fingerprint([[token[flag] for flag in flags] for token in tokenizer["added_tokens"]])
