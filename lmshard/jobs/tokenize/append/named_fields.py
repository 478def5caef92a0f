"""An append that names the field which its dataset found unaided, as --text-field text does.

The append still reads as the dataset did. The flag is accepted where the new files give the same either way.
"""

import dataclasses

from lmshard.encode.documents import Encoded
from lmshard.errors import LmshardError
from lmshard.format.layout import InputKind
from lmshard.format.recipe import TokenizeRecipe
from lmshard.jobs.appending import Conflict
from lmshard.jobs.tokenize.reencode import Reencoder
from lmshard.options.commands import TokenizeOptions
from lmshard.options.declare import flag_of
from lmshard.read.dataset import Dataset
from lmshard.sources.batches import BrokenFile, Unreachable
from lmshard.sources.inputs import Input

# The fields that each kind looks for when no option names one.
_DEFAULTS: dict[InputKind, dict[str, tuple[str, ...]]] = {
    "text": {"text_field": ("text", "content")},
    "chat": {
        "messages_field": ("messages", "conversations"),
        "prompt_field": ("prompt", "instruction"),
        "completion_field": ("completion", "output", "response"),
        "context_field": ("context",),
    },
    "choice": {"context_field": ("context",)},
    "tokens": {"ids_field": ("input_ids",)},
}
_ROWS = range(1, 9)  # of each new file


def named_defaults(options: TokenizeOptions, recipe: TokenizeRecipe) -> list[str]:
    """The options that name a default field, where the recipe names none."""
    defaults = _DEFAULTS[recipe.kind]
    return [name for name in defaults if getattr(recipe, name) is None and getattr(options, name) in defaults[name]]


def field_conflicts(
    options: TokenizeOptions, dataset: Dataset, recipe: TokenizeRecipe, inputs: list[Input]
) -> list[Conflict]:
    named = {name: getattr(options, name) for name in named_defaults(options, recipe)}
    if not named:
        return []
    as_stored = Reencoder(dataset, recipe)
    as_named = Reencoder(dataset, dataclasses.replace(recipe, **named))
    for item in inputs:
        if _first_tokens(item, as_stored) != _first_tokens(item, as_named):
            effect = f"which reads {item.name} otherwise"
            return [Conflict(flag_of(name), "not set", f"{field!r}, {effect}") for name, field in named.items()]
    return []


def _first_tokens(item: Input, reencoder: Reencoder) -> list[list[int]] | None:
    try:
        return [_tokens(encoded) for encoded in reencoder.encode_rows(item, _ROWS).values()]
    except Unreachable as error:
        raise LmshardError(f"{item.name}: {error}.") from None
    except BrokenFile:  # if it is so either way, the run reports it
        return None


def _tokens(encoded: Encoded | None) -> list[int]:
    return [] if encoded is None else list(encoded.tokens.tolist())
