"""What a run asks for, and how that differs from what OUT holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lmshard.errors import LmshardError
from lmshard.format.added_tokens import DIFFERENT_RULES
from lmshard.format.manifest import InputEntry
from lmshard.format.recipe import Difference, Recipe
from lmshard.options.declare import flag_of
from lmshard.sources.identity import respelled
from lmshard.storage import Location

_REMEDY = "Choose another -o, or pass --overwrite to replace it"
_FOLLOW_THE_TOKENIZER = ("dtype", "eos_id", "bos_id", "template_variables")
_NOT_FLAGS = {
    "eos_id": "the EOS (--eos, --eos-token)",
    "bos_id": "the BOS (--bos, --bos-token)",
    "val_inputs": "the number of --val-input files",
    "dataset": "the dataset",
}
_CHANGES_SHOWN = 3


class Request(NamedTuple):
    """All that decides a dataset's bytes."""

    recipe: Recipe
    inputs: list[InputEntry]
    repeatable: bool = True  # false if an input is a pipe
    matching_rules: str | None = None  # of the tokenizer's added tokens


def require_same(out: Location, recipe: Mapping[str, Any], inputs: list[InputEntry], request: Request) -> None:
    """`recipe` and `inputs` are as OUT has stored them."""
    if recipe.get("command") != request.recipe.command:
        raise LmshardError(f"{out} was made by `lmshard {recipe.get('command')}`. {_REMEDY}.")
    if differences := request.recipe.differences(recipe):
        raise LmshardError(f"{out} was made with other options: {_option_changes(differences)}. {_REMEDY}.")
    if not request.repeatable:
        raise LmshardError(f"{out} is in use, and a run on standard input or a pipe cannot resume. {_REMEDY}.")
    inputs = respelled(inputs, request.inputs)
    if inputs != request.inputs:
        raise LmshardError(f"{out} was made from other inputs: {_input_changes(inputs, request.inputs)}. {_REMEDY}.")


def require_same_rules(out: Location, stored: str | None, request: Request) -> None:
    if stored != request.matching_rules:
        raise LmshardError(f"{out} was made with another --tokenizer: {DIFFERENT_RULES}. {_REMEDY}.")


def _option_changes(differences: list[Difference]) -> str:
    if any(found.name == "tokenizer" for found in differences):
        differences = [found for found in differences if found.name not in _FOLLOW_THE_TOKENIZER]
    return "; ".join(
        f"{_NOT_FLAGS.get(name, flag_of(name))} was {before!r:.80}, and is now {now!r:.80}"
        for name, before, now in differences
    )


def _label(entry: InputEntry) -> str:
    return f"{entry['name']} (query {entry['query']})" if entry.get("query") else entry["name"]


def _input_changes(before: list[InputEntry], now: list[InputEntry]) -> str:
    old = {_label(entry): entry for entry in before}
    new = {_label(entry): entry for entry in now}
    changes = [f"{name} is new" for name in new if name not in old]
    changes += [f"{name} is no longer among them" for name in old if name not in new]
    changed = [name for name in new if name in old and new[name] != old[name]]
    changes += [f"{name} has changed (its size, or its time or version)" for name in changed]
    if not changes:
        return "they are repeated or ordered differently"
    if len(changes) > _CHANGES_SHOWN:
        changes[_CHANGES_SHOWN:] = [f"and {len(changes) - _CHANGES_SHOWN:,} more"]
    return ", ".join(changes)
