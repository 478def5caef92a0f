"""Probe texts in which two added tokens compete for the same characters.

The reference looks for added tokens in two rounds, and drops a special one only after matching it. fastokens does not
always follow that, so the two can choose differently. Which wins depends on the tokens' flags, not on their spelling.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple


class _Flags(NamedTuple):
    special: bool
    normalized: bool
    single_word: bool
    lstrip: bool
    rstrip: bool


def overlap_texts(added_tokens: list[Any]) -> list[str]:
    """A few texts for each way in which a token with one set of flags can meet a token with another."""
    alike: dict[_Flags, list[str]] = defaultdict(list)
    for token in added_tokens:
        alike[_Flags(*(getattr(token, flag) for flag in _Flags._fields))].append(token.content)
    texts: list[str] = []
    for seconds in alike.values():
        by_start = {token[:size]: token for token in seconds for size in range(1, len(token) + 1)}
        for flags, firsts in alike.items():
            texts += dict(_overlaps(firsts, set(seconds), by_start)).values()
            texts += _neighbours(firsts[0], flags, seconds)
    return list(dict.fromkeys(texts))


def _overlaps(firsts: list[str], seconds: set[str], by_start: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Each text in which a second token begins inside a first, after a name for the way in which it does."""
    sizes = {len(second) for second in seconds}
    for first in firsts:
        for at, character in enumerate(first):
            if character not in by_start:
                continue
            rest = first[at:]
            if at and rest in by_start:
                yield ("ends it" if rest == by_start[rest] else "runs past it"), first[:at] + by_start[rest]
            if any(rest[:size] in seconds for size in sizes if size < len(rest)):
                yield ("lies inside it" if at else "starts it"), first


def _neighbours(token: str, flags: _Flags, others: list[str]) -> list[str]:
    """Texts in which the token strips another's white space, or is a word only if the other is taken out first."""
    texts = []
    if flags.lstrip:
        texts += [other + token for other in others if other[-1:].isspace()][:1]
    if flags.rstrip:
        texts += [token + other for other in others if other[:1].isspace()][:1]
    if flags.single_word:
        texts += [other + token for other in others if re.match(r"\w", other[-1:])][:1]
        texts += [token + other for other in others if re.match(r"\w", other)][:1]
    return texts
