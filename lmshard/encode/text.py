"""Texts to documents."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lmshard.encode.documents import Encoded, Encoding, content_hashes, frame, row_array
from lmshard.encode.engine import AuditedEngine, Engine
from lmshard.format.events import Event


class TextEncoder:
    def __init__(self, text: str, encoding: Encoding, fast: bool) -> None:
        self.engine, self._encoding = Engine(text, encoding.parse_special, fast), encoding

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded:
        encoding, keys = self._encoding, content_hashes(values, self._encoding.seed)
        ids, lengths = engine.encode(values, keys)
        events = []
        if self._unescapable:
            places = np.cumsum(lengths).searchsorted(np.flatnonzero(np.isin(ids, list(self._unescapable))), "right")
            events += [
                Event(rows[place], "special_token_parsed")
                for place in np.unique(places).tolist()
                if any(spelling in values[place] for spelling in self._unescapable.values())
            ]
        tokens, lengths = frame(ids, lengths, encoding.dtype, encoding.bos_id, encoding.eos_id)
        kept, numbers = lengths > 0, row_array(rows)
        events += [Event(row, "no_tokens") for row in numbers[~kept].tolist()]
        return Encoded(numbers[kept], tokens, lengths[kept], keys[kept], events=events)

    @cached_property
    def _unescapable(self) -> dict[int, str]:
        """Special tokens that the vocabulary itself spells, so that even the reference cannot keep them as text."""
        if self._encoding.parse_special:
            return {}
        special = {number: token.content for number, token in self.engine.added_tokens.items() if token.special}
        encode = self.engine.encode_reference
        return {number: text for number, text in special.items() if number in encode([text, f"a {text} b"]).ids}
