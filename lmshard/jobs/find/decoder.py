"""Decode many documents at once, to exactly the text that `Dataset.decode` gives.

The usual decoders treat each token by itself, so a table of every token's bytes does their work, tens of times faster.
The table is read off the real decoder, which also takes every document that the table might get wrong.
"""

import functools
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array
from lmshard.read.spelling import spellings_of

NO_BYTE = -1
_PROBE_DOCUMENTS, _PROBE_TOKENS = 200, 4


class _Opening(NamedTuple):
    """How a token differs when it begins a document: most decoders drop its leading space."""

    text: str
    replaced_bytes: int


class BatchDecoder:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._openings: dict[int, _Opening | None] = {}
        self._token_bytes = spellings_of(tokenizer, vocab_size)
        self._table = arrow_bytes(self._token_bytes) if self._token_bytes else None
        if self.is_fast and not self._passes_probe():
            self._table = None

    @property
    def is_fast(self) -> bool:
        return self._table is not None

    @functools.cached_property
    def edge_bytes(self) -> tuple[Array, Array]:
        """The first and the last byte of each id. NO_BYTE where it is not known, or there is none."""
        spellings = self._token_bytes if self.is_fast else [b""] * self._vocab_size
        first = [spelling[0] if spelling else NO_BYTE for spelling in spellings]
        last = [spelling[-1] if spelling else NO_BYTE for spelling in spellings]
        return np.array(first, np.int16), np.array(last, np.int16)

    def _decode_one(self, tokens: Array) -> str:
        return str(self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False))

    def decode(self, tokens: Array, edges: Array) -> list[str]:
        """The text of each `tokens[edges[n] : edges[n + 1]]`. None may be empty."""
        if self._table is None:
            return [self._decode_one(tokens[start:end]) for start, end in pairwise(edges.tolist())]
        data, offsets = self._bytes_of(tokens)
        byte_ranges = pairwise(offsets[edges].tolist())
        texts = []
        for number, (first, (start, end)) in enumerate(zip(tokens[edges[:-1]].tolist(), byte_ranges)):
            text = self._text_of(first, data[start:end])
            if text is None:
                text = self._decode_one(tokens[edges[number] : edges[number + 1]])
            texts.append(text)
        return texts

    def _bytes_of(self, tokens: Array) -> tuple[memoryview, Array]:
        """All the tokens' bytes, and where each token's begin. Arrow joins them in one pass, which numpy cannot."""
        import pyarrow as pa

        assert self._table is not None
        ids = pa.Array.from_buffers(pa.from_numpy_dtype(tokens.dtype), len(tokens), [None, pa.py_buffer(tokens)])
        try:
            _, offsets, data = self._table.take(ids).buffers()
        except IndexError:
            raise LmshardError(
                f"A shard holds the id {tokens.max()}, which its tokenizer lacks. `lmshard verify` names the file."
            ) from None
        return memoryview(data), np.frombuffer(offsets, np.int64, len(tokens) + 1)

    def _text_of(self, first: int, data: memoryview) -> str | None:
        """None if only the real decoder can say."""
        if first not in self._openings:
            self._openings[first] = self._opening(first)
        opening = self._openings[first]
        if opening is None:
            return None
        try:
            return opening.text + str(data[opening.replaced_bytes :], "utf-8")
        except UnicodeDecodeError:  # it was cut within a character, and decoders differ in what they make of that
            return None

    def _opening(self, token: int) -> _Opening | None:
        usual = self._token_bytes[token]
        if not usual:  # the next token may lose its space instead
            return None
        text = self._decode_one(np.array([token]))
        if text == usual.decode(errors="replace"):
            return _Opening("", 0)
        return _Opening(text, len(usual))

    def _passes_probe(self) -> bool:
        """A guard against a release of `tokenizers` whose decoders work otherwise."""
        documents = np.random.default_rng(0).integers(self._vocab_size, size=(_PROBE_DOCUMENTS, _PROBE_TOKENS))
        edges = np.arange(0, documents.size + 1, _PROBE_TOKENS)
        return self.decode(documents.ravel(), edges) == [self._decode_one(document) for document in documents]


def arrow_bytes(items: list[bytes]) -> Any:
    """As an Arrow array. pa.array would import pandas."""
    import pyarrow as pa

    offsets = np.cumsum([0, *map(len, items)], dtype=np.int64)
    return pa.Array.from_buffers(
        pa.large_binary(), len(items), [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(items))]
    )
