"""How a tokenizer's added tokens match text.

A tokenizer's stored fingerprint leaves this out, and cannot change, since released datasets hold it. So two tokenizers
are the same only if their fingerprints and these rules agree.
"""

from typing import Any

from lmshard.format.manifest import fingerprint

DIFFERENT_RULES = "an added token has another lstrip, rstrip, single_word or normalized"


def matching_rules(tokenizer: dict[str, Any]) -> str:
    """A digest, from a parsed tokenizer.json."""
    flags = ["lstrip", "rstrip", "single_word"]
    if tokenizer["normalizer"] is not None:
        flags.append("normalized")
    return fingerprint([[token[flag] for flag in flags] for token in tokenizer["added_tokens"]])
