"""Characters round which fastokens is known to split a text wrongly. scripts/compare_engines.py finds them."""

import itertools
from typing import Any

from lmshard.encode.patterns import steps_of

_LONG_S = "\u017f"  # "(?i:'s)" matches it in the reference, and not in fastokens' hand-written scanners
_VOWEL_SEPARATOR = "\u180e"  # white space only to PCRE2, which runs the patterns that have no scanner


def suspect_characters(reference: Any) -> str:
    """Those that matter to this tokenizer. None of them is ASCII."""
    splits = [step["pattern"] for step in steps_of(reference.pre_tokenizer) if step["type"] == "Split"]
    patterns = [split["Regex"] for split in splits if "Regex" in split]
    if not patterns:
        return ""
    if any("(?i" in pattern for pattern in patterns):
        return _VOWEL_SEPARATOR + _LONG_S
    return _VOWEL_SEPARATOR


def holds_any(texts: list[str], characters: str) -> bool:
    if not characters:
        return False
    for text in itertools.filterfalse(str.isascii, texts):  # which reads a flag, and not the text
        for character in characters:
            if character in text:
                return True
    return False
