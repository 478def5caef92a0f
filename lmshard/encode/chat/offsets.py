"""Which tokens lie under a range of characters."""

import itertools
import unicodedata
from functools import cached_property

import numpy as np

from lmshard.encode.engine import Engine, Flat, Mismatch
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
        (ranges,) = self.by_sizes([text], Flat(ids, np.array([len(ids)])), [spans])
        return self.by_reference(text, ids, spans) if ranges is None else ranges

    def by_sizes(self, texts: list[str], flat: Flat, spans: list[list[Span]]) -> list[list[Span] | None]:
        """For each text, the tokens under its spans, or None if only the reference can tell."""
        found: list[list[Span] | None] = [None] * len(texts)
        if self._sizes is None:
            return found
        token_edges = np.zeros(len(flat.ids) + 1, np.int64)  # in bytes, with the texts laid end to end
        self._sizes.take(flat.ids, out=token_edges[1:], mode="clip")  # any other mode is several times slower
        token_edges.cumsum(out=token_edges)
        first_tokens = np.append(0, np.cumsum(flat.lengths))
        text_edges = token_edges[first_tokens].tolist()
        aligned, span_edges = [], []
        for place, text in enumerate(texts):
            edges = [*itertools.chain.from_iterable(spans[place]), len(text)]
            if not text.isascii():
                if self._normalizes and not unicodedata.is_normalized("NFC", text):
                    continue
                edges = _in_bytes(text, edges)
            start = text_edges[place]
            # The sizes do not add up if the tokenizer dropped a byte or added a space.
            if start + edges.pop() == text_edges[place + 1]:
                aligned.append(place)
                span_edges += [start + edge for edge in edges]
        counts = [len(spans[place]) for place in aligned]
        bases = np.repeat(first_tokens[aligned], counts)
        firsts = token_edges.searchsorted(span_edges[0::2], "right") - 1 - bases
        stops = token_edges.searchsorted(span_edges[1::2]) - bases
        ranges = zip(firsts.tolist(), stops.tolist())
        for place, count in zip(aligned, counts):
            found[place] = list(itertools.islice(ranges, count))
        return found

    def by_reference(self, text: str, ids: Array, spans: list[Span]) -> list[Span]:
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
