"""Which tokens lie under a range of characters."""

import itertools
import json
import unicodedata
from functools import cached_property
from typing import Any

import numpy as np

from lmshard.encode.engine import Engine, Mismatch
from lmshard.format.layout import Array

Span = tuple[int, int]


def tokens_under(offsets: Array, spans: list[Span]) -> list[Span]:
    """The range of tokens under each span, given each token's range of characters. Partial overlap counts."""
    starts, ends = offsets.T
    return [(int(ends.searchsorted(start, "right")), int(starts.searchsorted(end))) for start, end in spans]


def _settings(step: Any) -> Any:
    return {} if step is None else json.loads(step.__getstate__())


def _in_bytes(text: str, positions: list[int]) -> list[int]:
    """Ascending character positions as positions in the text's UTF-8 bytes."""
    sizes = [len(text[start:end].encode()) for start, end in zip([0, *positions], positions)]
    return list(itertools.accumulate(sizes))


class Aligner:
    """The fast engine gives no offsets. Where each token stands for fixed bytes, adding up their sizes gives them."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def align(self, text: str, ids: Array, spans: list[Span]) -> list[Span]:
        if self._sizes is not None and (not self._normalizes or unicodedata.is_normalized("NFC", text)):
            token_ends = self._sizes[ids].cumsum()
            edges = [edge for span in spans for edge in span] + [len(text)]
            if not text.isascii():
                edges = _in_bytes(text, edges)
            text_size = edges.pop()
            # The sizes do not add up if the tokenizer dropped a byte or added a space.
            if len(token_ends) and token_ends[-1] == text_size:
                span_starts, span_ends = edges[0::2], edges[1::2]
                firsts = token_ends.searchsorted(span_starts, "right")
                stops = token_ends.searchsorted(span_ends) + 1
                return list(zip(firsts.tolist(), stops.tolist()))
        encoding = self._engine.reference.encode(text, add_special_tokens=False)
        if encoding.ids != ids.tolist():
            raise Mismatch
        return tokens_under(np.array(encoding.offsets, np.int64).reshape(-1, 2), spans)

    @cached_property
    def _normalizes(self) -> bool:
        return self._engine.reference.normalizer is not None

    @cached_property
    def _sizes(self) -> Array | None:
        """The number of bytes in each token, or None if sizes cannot give offsets.

        They can if the tokenizer is byte-level, adds no space, and normalizes by NFC or not at all.
        """
        reference = self._engine.reference
        normalizer = _settings(reference.normalizer)
        splitter = _settings(reference.pre_tokenizer)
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
