"""Texts to documents."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lmshard.encode.documents import Encoded, EncoderSettings, frame, row_array, too_long_events
from lmshard.encode.end_markers import EndMarkers
from lmshard.encode.engine import AuditedEngine, Engine
from lmshard.format.events import Event


class TextEncoder:
    warnings: Sequence[str] = ()

    def __init__(self, tokenizer_json: str, settings: EncoderSettings, fast: bool) -> None:
        self.engine = Engine(tokenizer_json, settings.parse_special, fast)
        self._settings = settings
        self._special = {number: token.content for number, token in self.engine.added_tokens.items() if token.special}

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded:
        settings = self._settings
        flat, hashes = engine.encode(values, settings.seed)
        ids, lengths = flat.ids, flat.lengths
        events = too_long_events(rows, flat)
        if self._unescapable:
            found_at = np.flatnonzero(np.isin(ids, list(self._unescapable)))
            places = np.cumsum(lengths).searchsorted(found_at, "right")
            events += [
                Event(rows[place], "special_token_parsed")
                for place in np.unique(places).tolist()
                if any(spelling in values[place] for spelling in self._unescapable.values())
            ]
        events += self._end_markers.events(rows, values)
        numbers = row_array(rows)
        if flat.too_long:
            numbers, lengths, hashes = (np.delete(column, flat.too_long) for column in (numbers, lengths, hashes))
        tokens, lengths = frame(ids, lengths, settings.dtype, settings.bos_id, settings.eos_id)
        kept = lengths > 0
        events += [Event(row, "no_tokens") for row in numbers[~kept].tolist()]
        return Encoded(numbers[kept], tokens, lengths[kept], hashes[kept], events=events)

    @cached_property
    def _end_markers(self) -> EndMarkers:
        settings = self._settings
        parsed = self._special.values() if settings.parse_special else self._unescapable.values()
        return EndMarkers(self._special, settings.eos_id, set(parsed))

    @cached_property
    def _unescapable(self) -> dict[int, str]:
        """Special tokens that the vocabulary itself spells, so that even the reference cannot keep them as text."""
        if self._settings.parse_special:
            return {}
        special = self._special
        encode = self.engine.encode_reference
        return {number: text for number, text in special.items() if number in encode([text, f"a {text} b"]).ids}
