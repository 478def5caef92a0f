"""Derive a list of merges from ranked tokens.

tiktoken and SentencePiece join the two neighbours that together spell the best-ranked token, the leftmost first.
`tokenizers` joins only listed pairs. Listing every split of a token is not equivalent, since the splits would then be
ranked among themselves.

One pair for each token is equivalent. Wherever a token is formed, no merge has crossed its ends, so its parts were
joined just as they are when it stands alone. The last of those joins is the only one that can ever form it.
"""

from collections.abc import Mapping
from itertools import pairwise
from math import inf

Ranks = Mapping[str, float]  # the lowest is the best


def merged(text: str, ranks: Ranks, fewest_parts: int = 1) -> list[str]:
    """The tokens of a word, by the makers' rule."""
    parts = list(text)
    pair_ranks = [ranks.get(left + right, inf) for left, right in pairwise(parts)]
    while len(parts) > fewest_parts and (best := min(pair_ranks)) != inf:
        at = pair_ranks.index(best)
        parts[at] += parts.pop(at + 1)
        del pair_ranks[at]
        if at > 0:
            pair_ranks[at - 1] = ranks.get(parts[at - 1] + parts[at], inf)
        if at < len(pair_ranks):
            pair_ranks[at] = ranks.get(parts[at] + parts[at + 1], inf)
    return parts


def merges_of(ranks: Ranks) -> dict[str, tuple[str, str]]:
    """The pair that forms each token that merging can reach, best first. Of equal ranks, the longest is first."""
    merges = {}
    for token in sorted(ranks, key=lambda token: (ranks[token], -len(token))):
        parts = merged(token, ranks, fewest_parts=2)
        if len(parts) == 2:
            merges[token] = (parts[0], parts[1])
    return merges
