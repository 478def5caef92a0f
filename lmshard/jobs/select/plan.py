"""From select's options to a plan: each part checked against its dataset, and the datasets against each other.

It reads only manifests and exclusion lists, and writes nothing.
"""

import copy
import dataclasses
import itertools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct, to_builtins

from lmshard.display import Observer
from lmshard.encode.choice import merge_choices, sort_subjects
from lmshard.errors import LmshardError
from lmshard.format.columns import PART, TypeConflict, Types, widened
from lmshard.format.layout import KindName, sorted_distinct
from lmshard.format.manifest import Choice, Contents, InputEntry, Manifest, add_accounting
from lmshard.format.recipe import SelectRecipe, tokenize_recipe
from lmshard.jobs.resume import Request
from lmshard.jobs.select.scan import Parent
from lmshard.options.commands import SelectOptions
from lmshard.options.values import Exclude
from lmshard.read.dataset import Dataset
from lmshard.read.exclude import Excluded, match_exclusions, read_exclusions
from lmshard.read.sequence import require_one_tokenizer

# The fields of a tokenize recipe that do not decide which tokens a record gives.
_OF_THE_CORPUS = (
    *("shard_tokens", "min_shard_tokens", "shuffle", "seed", "dedup", "keep", "skip_docs", "max_docs", "max_tokens"),
    *("val_tokens", "val_share", "val_from", "val_inputs"),
)


class PlannedPart(Struct, frozen=True):
    name: str
    parent: Parent
    inputs: list[int]  # the selection's number for each of the parent's
    excluded: bytes | None
    where: str | None
    sample: float | None
    sample_docs: int | None
    sample_tokens: int | None
    repeat: int


@dataclass(frozen=True)
class SelectPlan:
    options: SelectOptions
    recipe: SelectRecipe
    parts: list[PlannedPart]
    contents: Contents  # but for the counts

    @property
    def request(self) -> Request:
        return Request(self.recipe, self.contents["inputs"])


def make_plan(options: SelectOptions, observer: Observer) -> SelectPlan:
    given = options.parts
    opened = {path: _open(path, options) for path in dict.fromkeys(part["dataset"] for part in given)}
    datasets = [opened[part["dataset"]] for part in given]
    manifests = [dataset.require_manifest("select") for dataset in datasets]
    for part, dataset in zip(given, datasets):
        if part["where"]:
            dataset.fields.require_condition(part["where"])
    _require_alike(list(opened.values()))

    inputs: dict[str, tuple[int, InputEntry]] = {}
    parts = []
    exclusions = _exclusions(options, datasets, observer)
    for part, name, dataset, manifest, excluded in zip(given, _names(given, datasets), datasets, manifests, exclusions):
        taken = {key: part[key] for key in ("where", "sample", "sample_docs", "sample_tokens", "repeat")}
        parent = Parent(dataset.location.pinned, manifest["checksum"])
        numbers = _add_inputs(inputs, manifest["inputs"])
        parts.append(PlannedPart(name, parent, numbers, excluded.to_bytes() if excluded else None, **taken))

    kind: KindName = next((each["kind"] for each in manifests if each["kind"] != "text"), "text")
    model = next(manifest for manifest in manifests if manifest["kind"] == kind)
    recipe = SelectRecipe(
        parts=list(map(_stored, parts)),
        dedup=options.dedup,
        shuffle=options.shuffle,
        seed=options.seed,
        shard_tokens=options.shard_tokens,
        min_shard_tokens=options.min_shard_tokens,
        tokenize=model["options"].get("tokenize", model["options"]),
        tokenized_alike=all(_is_tokenized_alike(manifest, model) for manifest in manifests),
    )
    contents = _contents(model, list(opened.values()), recipe, [entry for _, entry in inputs.values()])
    # A detached run goes on in another working folder, and has the exclusions in its parts.
    paths = tuple({"dataset": part.parent.path} for part in parts)
    options = dataclasses.replace(options, datasets=paths, out=str(options.target), exclude=None)
    return SelectPlan(options, recipe, parts, contents)


def _open(path: str, options: SelectOptions) -> Dataset:
    dataset = Dataset(path)
    if dataset.require_tokenizer("select")["packing"]:
        raise LmshardError(f"{dataset.location} is packed. Select from the dataset that it was packed from, then pack.")
    if str(options.target.resolved()) == str(dataset.location.resolved()):
        raise LmshardError("select does not write over a dataset that it reads. Choose another -o.")
    return dataset


def _require_alike(datasets: list[Dataset]) -> None:
    require_one_tokenizer(datasets)
    for one, other in itertools.combinations(datasets, 2):
        first, second = one.require_manifest("select"), other.require_manifest("select")
        both = f"{one.location} and {other.location}"
        kinds = {first["kind"], second["kind"]}
        if "choice" in kinds and len(kinds) > 1:
            raise LmshardError(f"Of {both}, one is multiple choice, which joins no other kind. Leave it out.")
        if kinds == {"text"} and _framing(first) != _framing(second):
            raise LmshardError(f"{both} differ in their BOS or EOS. Tokenize them with the same --bos and --eos.")


def _framing(manifest: Manifest) -> tuple[int | None, int | None]:
    return manifest["tokenizer"]["bos_id"], manifest["tokenizer"]["eos_id"]


def _is_tokenized_alike(manifest: Manifest, model: Manifest) -> bool:
    differences = tokenize_recipe(manifest["options"]).differences(tokenize_recipe(model["options"]).stored())
    is_of_one_recipe = manifest["options"].get("tokenized_alike", True)
    return is_of_one_recipe and all(found.name in _OF_THE_CORPUS for found in differences)


def _names(given: list[dict[str, Any]], datasets: list[Dataset]) -> list[str]:
    """A part's own, or else its folder's, with a number from the second time on."""
    seen: Counter[str] = Counter()
    names = []
    for part, dataset in zip(given, datasets):
        name = part.get("name") or dataset.location.name
        seen[name] += 1
        names.append(name if part.get("name") or seen[name] == 1 else f"{name}-{seen[name]}")
    return names


def _exclusions(options: SelectOptions, datasets: list[Dataset], observer: Observer) -> list[Excluded | None]:
    """Each part's. The list of --exclude holds beside a part's own, and may name the sources of only some parts."""

    def matched(listed: Exclude | None, some: list[Dataset]) -> Sequence[Excluded | None]:
        return [None] * len(some) if listed is None else match_exclusions(read_exclusions(listed), some, observer.warn)

    found = []
    for part, dataset, shared in zip(options.datasets, datasets, matched(options.exclude, datasets)):
        keys = [each.keys for each in (shared, *matched(part.get("exclude"), [dataset])) if each]
        found.append(Excluded(sorted_distinct(np.concatenate(keys))) if keys else None)
    return found


def _add_inputs(inputs: dict[str, tuple[int, InputEntry]], entries: list[InputEntry]) -> list[int]:
    """Add a parent's to the selection's, which has each once, and return their numbers there."""
    keys = [
        json.dumps({**entry, "same_as": entries[entry["same_as"]]} if "same_as" in entry else entry)
        for entry in entries
    ]
    numbers = [inputs.setdefault(key, (len(inputs), entry.copy()))[0] for key, entry in zip(keys, entries)]
    for key, entry in zip(keys, entries):
        if "same_as" in entry:
            inputs[key][1]["same_as"] = numbers[entry["same_as"]]
    return numbers


def _stored(part: PlannedPart) -> dict[str, Any]:
    stored = to_builtins(part) | {"dataset": part.parent.checksum}
    stored["exclude"] = Excluded.from_bytes(part.excluded).digest if part.excluded else None
    return {key: value for key, value in stored.items() if value and key not in ("parent", "inputs", "excluded")}


def _contents(model: Manifest, datasets: list[Dataset], recipe: SelectRecipe, inputs: list[InputEntry]) -> Contents:
    types: Types = {}
    choice: Choice | None = None
    tokenizer = model["tokenizer"].copy()
    for dataset in datasets:
        manifest = dataset.require_manifest("select")
        try:
            types = widened(types, manifest.get("fields", {}))
        except TypeConflict as error:
            raise LmshardError(f"{dataset.location}: {error}. Give it one type, with `lmshard annotate`.") from None
        choice = merge_choices(choice, copy.deepcopy(manifest["choice"]))
        if _framing(manifest) != _framing(model):  # then not every document has them
            tokenizer["bos_id"] = tokenizer["eos_id"] = None
    if choice:
        sort_subjects(choice)
    return {
        "kind": model["kind"],
        "dtype": model["dtype"],
        "options": recipe.stored(),
        "tokenizer": tokenizer,
        "engine": model["engine"],
        "accounting": add_accounting(model["accounting"], model["accounting"], sign=-1),
        "packing": None,
        "choice": choice,
        "inputs": inputs,
        "fields": {name: kind for name, kind in types.items() if name != PART} | {PART: "string"},
    }
