"""Which tokens lie under a range of characters."""

import itertools
import unicodedata
from functools import cached_property

import numpy as np

from lmshard.encode.engine import Engine, Mismatch
from lmshard.encode.patterns import steps_of
from lmshard.format.layout import Array

Span = tuple[int, int]


def tokens_under(offsets: Array, spans: list[Span]) -> list[Span]:
    """The range of tokens under each span, given each token's range of characters. Partial overlap counts."""
    starts, ends = offsets.T
    return [(int(ends.searchsorted(start, "right")), int(starts.searchsorted(end))) for start, end in spans]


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
        expected, offsets = self._engine.encode_with_offsets(text)
        if not np.array_equal(expected, ids):
            raise Mismatch
        return tokens_under(offsets, spans)

    @cached_property
    def _normalizes(self) -> bool:
        return self._engine.reference.normalizer is not None

    @cached_property
    def _sizes(self) -> Array | None:
        """The number of bytes in each token, or None if sizes cannot give offsets.

        They can if the tokenizer is byte-level, adds no space, and normalizes by NFC or not at all.
        """
        reference = self._engine.reference
        byte_level = [step for step in steps_of(reference.pre_tokenizer) if step["type"] == "ByteLevel"]
        normalizers = {step["type"] for step in steps_of(reference.normalizer)}
        if len(byte_level) != 1 or byte_level[0]["add_prefix_space"] or not normalizers <= {"NFC"}:
            return None
        vocab = {number: len(token) for token, number in reference.get_vocab(with_added_tokens=False).items()}
        vocab |= {number: len(token.content.encode()) for number, token in self._engine.added_tokens.items()}
        sizes = np.zeros(max(vocab) + 1, np.int64)
        sizes[list(vocab)] = list(vocab.values())
        return sizes
