"""Decide the BOS and EOS of a run's documents."""

from lmshard.encode.description import Description
from lmshard.errors import LmshardError
from lmshard.options.commands import TokenizeOptions


def framing_ids(
    options: TokenizeOptions, allowed: tuple[str, ...], tokenizer: Description
) -> tuple[int | None, int | None]:
    """The ids to put before and after each document."""
    bos_id = None if options.bos_token is None else tokenizer.token_id(options.bos_token, "--bos-token")
    eos_id = None if options.eos_token is None else tokenizer.token_id(options.eos_token, "--eos-token")
    wants_bos = options.bos
    if wants_bos is None:
        wants_bos = bos_id is not None or bool(tokenizer.prefix)

    if "bos" not in allowed or not wants_bos:
        bos_id = None
    elif bos_id is None:
        bos_id = _own_id("bos", options, tokenizer)
    if "eos" not in allowed or options.eos is False:
        eos_id = None
    elif eos_id is None:
        eos_id = _own_id("eos", options, tokenizer)
    return bos_id, eos_id


def _own_id(role: str, options: TokenizeOptions, tokenizer: Description) -> int:
    """The tokenizer's own BOS or EOS. What it puts before a text counts for more than what it calls its BOS."""
    if role == "bos" and tokenizer.prefix:
        found = tokenizer.prefix[0] if len(tokenizer.prefix) == 1 else None
    else:
        found = tokenizer.role_id(f"{role}_token")
    if found is None:
        raise LmshardError(
            f"Cannot tell which token is the {role.upper()} of {options.tokenizer}. Pass --{role}-token, "
            f"or --no-{role}."
        )
    return found
