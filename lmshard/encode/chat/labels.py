"""What a record, or a message, says about being trained on."""

import math
from typing import Any

from lmshard.encode.chat.conversation import Message, Note, bad
from lmshard.format.events import BadRecord

_TRAINS = ("weight", "loss_weight", "train", "training", "trainable", "learn", "loss", "loss_mask", "step_loss_mask")
_MASKS = ("masked",)
_UNCLEAR = ("mask", "train_detail", "training_detail")  # one tool's mask is another's opposite; the others give spans
FLAGS = frozenset({*_TRAINS, *_MASKS, *_UNCLEAR})

_WORDS = {
    **dict.fromkeys(("true", "yes", "good", "desirable", "chosen", "correct"), 1.0),
    **dict.fromkeys(("false", "no", "bad", "undesirable", "rejected", "incorrect"), 0.0),
}


def is_switched_off(message: Message, trains_all: bool, notes: list[Note]) -> bool:
    """Adds a note for a flag that a loss mask cannot follow."""
    off = False
    for name in sorted(message.keys() & FLAGS):
        shown = f"{name!r} is {message[name]!r:.40}"
        if name in _UNCLEAR:
            notes.append(("unclear_flag", shown))
            continue
        number = _as_number(message[name])
        if number is None:
            raise bad(f"a message's {shown}, which is neither true, false nor a number. Fix the record")
        weight = 1 - number if name in _MASKS else number
        if weight <= 0:
            off = True
        elif message["role"] != "assistant" and not trains_all:
            notes.append(("flag_on_other_role", f"{shown} on a message of the {message['role']}"))
        elif weight != 1:
            notes.append(("partial_weight", shown))
    return off


def check_verdict(name: str, value: Any, is_prompt_and_completion: bool, notes: list[Note]) -> None:
    """Skip a record that is labelled bad.

    A `label` of 0 or "no" may name a class instead. It is a verdict only beside a prompt and a completion, as in KTO.
    """
    number = _as_number(value)
    if number is None or number > 0:
        return
    shown = f"{name!r} is {value!r:.40}"
    may_be_a_class = name == "label" and str(value).strip().lower() not in ("false", "bad", "undesirable", "rejected")
    if may_be_a_class and not is_prompt_and_completion:
        notes.append(("unclear_label", shown))
    else:
        raise BadRecord("labelled_bad", shown)


def _as_number(value: Any) -> float | None:
    """A table's cell spells either a number or a truth value."""
    if isinstance(value, str) and value.strip().lower() in _WORDS:
        return _WORDS[value.strip().lower()]
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return None if math.isnan(number) else number
