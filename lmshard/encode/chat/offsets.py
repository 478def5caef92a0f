"""Which tokens lie under a range of characters."""

import json
import unicodedata
from functools import cached_property
from typing import Any

import numpy as np

from lmshard.encode.engine import Engine, Mismatch
from lmshard.format.layout import Array

Span = tuple[int, int]


def tokens_under(offsets: Array, spans: list[Span]) -> list[Span]:
    """From the character range of each token. A token that only overlaps a span counts."""
    starts, ends = offsets.T
    return [(int(ends.searchsorted(start, "right")), int(starts.searchsorted(end))) for start, end in spans]


def _settings(step: Any) -> Any:
    return {} if step is None else json.loads(step.__getstate__())


class Aligner:
    """The fast engine gives no offsets. Where each token stands for fixed bytes, adding up their sizes gives them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def align(self, text: str, ids: Array, spans: list[Span]) -> list[Span]:
        if self._sizes is not None and (not self._normalizes or unicodedata.is_normalized("NFC", text)):
            ends = self._sizes[ids].cumsum()
            edges = [edge for span in spans for edge in span] + [len(text)]
            if not text.isascii():
                edges = np.cumsum([len(text[a:b].encode()) for a, b in zip([0, *edges], edges)]).tolist()
            if len(ends) and ends[-1] == edges[-1]:  # else a byte was dropped, or a space added
                firsts, lasts = ends.searchsorted(edges[:-1:2], "right"), ends.searchsorted(edges[1::2]) + 1
                return list(zip(firsts.tolist(), lasts.tolist()))
        encoding = self._engine.reference.encode(text, add_special_tokens=False)
        if encoding.ids != ids.tolist():
            raise Mismatch
        return tokens_under(np.array(encoding.offsets, np.int64).reshape(-1, 2), spans)

    @cached_property
    def _normalizes(self) -> bool:
        return self._engine.reference.normalizer is not None

    @cached_property
    def _sizes(self) -> Array | None:
        """The bytes in each token of a byte-level tokenizer that changes the text by NFC at most, and adds no space."""
        reference = self._engine.reference
        normalizer, splitter = _settings(reference.normalizer), _settings(reference.pre_tokenizer)
        steps = splitter.get("pretokenizers", [splitter])
        byte_level = [step for step in steps if step.get("type") == "ByteLevel"]
        normalizers = {step.get("type") for step in normalizer.get("normalizers", [normalizer])}
        if len(byte_level) != 1 or byte_level[0]["add_prefix_space"] or not normalizers <= {None, "NFC"}:
            return None
        vocab = {number: len(token) for token, number in reference.get_vocab(with_added_tokens=False).items()}
        vocab |= {number: len(token.content.encode()) for number, token in self._engine.added_tokens.items()}
        sizes = np.zeros(max(vocab) + 1, np.int64)
        sizes[list(vocab)] = list(vocab.values())
        return sizes
