"""What a run asks for, and how that differs from what OUT holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lmshard.errors import LmshardError
from lmshard.format.added_tokens import DIFFERENT_RULES
from lmshard.format.manifest import InputEntry, Manifest, val_input_places
from lmshard.format.recipe import Difference, Recipe, TokenizeRecipe
from lmshard.options.declare import flag_of
from lmshard.sources.identity import respelled
from lmshard.storage import Location

_FOLLOW_THE_TOKENIZER = ("dtype", "eos_id", "bos_id", "template_variables")
_NOT_FLAGS = {
    "eos_id": "the EOS (--eos, --eos-token)",
    "bos_id": "the BOS (--bos, --bos-token)",
    "val_inputs": "the number of --val-input files",
}
_DIGESTS = {  # of these a recipe keeps only a digest, which tells a reader nothing
    "chat_template": "the chat template was another",
    "dataset": "it was packed from another dataset",
    "exclude": "--exclude named other documents",
}
_CHANGES_SHOWN = 3


class Request(NamedTuple):
    """All that decides a dataset's bytes."""

    recipe: Recipe
    inputs: list[InputEntry]
    repeatable: bool = True  # false if an input is a pipe
    matching_rules: str | None = None  # of the tokenizer's added tokens
    append: bool = False  # whether --append was given, even if there is no dataset yet
    base: str | None = None  # the checksum of the manifest that is added to; `inputs` are then the new ones alone
    reusable_until: str | None = None  # the conclusion before which finished tasks serve a run on other inputs too
    tokenizer_name: str | None = None  # for messages; the recipe has its fingerprint

    @property
    def remedy(self) -> str:
        if self.append:  # such a command may name only the new files
            return (
                "Choose another -o. Or name all the inputs, old and new, with --overwrite in place of --append: that "
                "removes all that it holds now"
            )
        return "Choose another -o, or pass --overwrite to replace it"


def require_same(
    out: Location, recipe: Mapping[str, Any], inputs: list[InputEntry], tokenizer_name: str | None, request: Request
) -> None:
    """`recipe`, `inputs` and `tokenizer_name` are as OUT has stored them."""
    remedy = request.remedy
    if recipe.get("command") != request.recipe.command:
        raise LmshardError(f"{out} was made by `lmshard {recipe.get('command')}`. {remedy}.")
    if differences := request.recipe.differences(recipe):
        changes = _option_changes(differences, _tokenizer_change(tokenizer_name, request.tokenizer_name))
        raise LmshardError(f"{out} was made with other options: {changes}. {remedy}.")
    if not request.repeatable:
        raise LmshardError(f"{out} holds an earlier run, and standard input or a pipe cannot resume. {remedy}.")
    inputs = respelled(inputs, request.inputs)
    if inputs != request.inputs:
        raise LmshardError(f"{out} was made from other inputs: {_input_changes(inputs, request.inputs)}. {remedy}.")


def require_complete(out: Location, manifest: Manifest, request: Request) -> None:
    """That a finished dataset is what the request asks for."""
    stored, wanted = manifest["inputs"], request.inputs
    if "earlier" in manifest and isinstance(request.recipe, TokenizeRecipe):
        stored = _in_standard_order(stored, val_input_places(manifest))
        wanted = _in_standard_order(wanted, range(len(wanted) - request.recipe.val_inputs, len(wanted)))
    try:
        require_same(out, manifest["options"], stored, manifest["tokenizer"]["name"], request._replace(inputs=wanted))
    except LmshardError as error:
        both_tokenize = manifest["options"].get("command") == request.recipe.command == TokenizeRecipe.command
        if both_tokenize and not request.append and names_beyond(wanted, stored):
            raise LmshardError(f"{error} To keep it and add the new files, pass --append.") from None
        raise


def is_resumed_by(recipe: Mapping[str, Any], inputs: list[InputEntry], request: Request) -> bool:
    """Whether the request is the one that began a run with this stored recipe and these inputs."""
    same_inputs = respelled(inputs, request.inputs) == request.inputs
    return request.repeatable and same_inputs and not request.recipe.differences(recipe)


def names_beyond(inputs: list[InputEntry], others: list[InputEntry]) -> list[str]:
    """Those of `inputs` that `others` does not name."""
    known = set(map(_label, others))
    return [_label(entry) for entry in inputs if _label(entry) not in known]


def require_same_rules(out: Location, stored: str | None, tokenizer_name: str | None, request: Request) -> None:
    if stored != request.matching_rules:
        change = _tokenizer_change(tokenizer_name, request.tokenizer_name)
        raise LmshardError(f"{out} was made with another tokenizer: {change} ({DIFFERENT_RULES}). {request.remedy}.")


def _tokenizer_change(before: str | None, now: str | None) -> str:
    if before == now:
        return f"--tokenizer is still {now}, but that has changed since"
    return f"--tokenizer was {before or 'another'}, and is now {now}"


def _option_changes(differences: list[Difference], tokenizer_change: str) -> str:
    if all(found.name != "tokenizer" for found in differences):
        return "; ".join(map(_option_change, differences))
    others = [found for found in differences if found.name not in ("tokenizer", *_FOLLOW_THE_TOKENIZER)]
    return "; ".join([tokenizer_change, *map(_option_change, others)])


def _option_change(difference: Difference) -> str:
    name, before, now = difference
    if name in _DIGESTS:
        return _DIGESTS[name]
    return f"{_NOT_FLAGS.get(name, flag_of(name))} was {before!r:.80}, and is now {now!r:.80}"


def _label(entry: InputEntry) -> str:
    return f"{entry['name']} (query {entry['query']})" if entry.get("query") else entry["name"]


def _in_standard_order(entries: list[InputEntry], val_places: range) -> list[InputEntry]:
    """For a dataset that was appended to, which lists its inputs as they came, and took no empty file."""
    train = [entry for place, entry in enumerate(entries) if place not in val_places and entry["size"] != 0]
    return [*sorted(train, key=_label), *entries[val_places.start : val_places.stop]]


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
