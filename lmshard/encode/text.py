"""Plain texts to documents, with a count of those that spell a special token."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from lmshard.encode.documents import Encoded, EncoderSettings, frame, row_array, too_long_events
from lmshard.format.events import Event
from lmshard.format.layout import END_OF_TEXT, Array
from lmshard.tokenizer.engine import AuditedEngine, Engine

_COMMON_MARKER = "<|endoftext|>"  # corpora have it whatever the tokenizer
_END_OF_TEXT = re.compile(END_OF_TEXT)
_BEGINNING_OF_TEXT = re.compile(r"<s>|<bos>|<\W*(begin|start).?of.?(text|sentence)\W*>")


class TextEncoder:
    warnings: Sequence[str] = ()

    def __init__(self, tokenizer_json: str, settings: EncoderSettings, fast: bool) -> None:
        self.engine = Engine(tokenizer_json, settings.parse_special, fast)
        self._settings = settings

    def encode(self, rows: Sequence[int], values: list[Any], engine: AuditedEngine) -> Encoded:
        settings = self._settings
        flat, hashes = engine.encode(values, settings.seed)
        ids, lengths = flat.ids, flat.lengths
        events = too_long_events(rows, flat)
        if self._unescapable:
            found_at = np.flatnonzero(np.isin(ids, list(self._unescapable)))
            indices = np.cumsum(lengths).searchsorted(found_at, "right")
            events += [
                Event(rows[index], "special_token_parsed")
                for index in np.unique(indices).tolist()
                if any(spelling in values[index] for spelling in self._unescapable.values())
            ]
        events += self._markers.events(rows, flat.utf8)
        numbers = row_array(rows)
        if flat.too_long:
            numbers, lengths, hashes = (np.delete(column, flat.too_long) for column in (numbers, lengths, hashes))
        ids, lengths = without_bos(ids, lengths, settings.bos_id)
        tokens, lengths = frame(ids, lengths, settings.dtype, settings.bos_id, settings.eos_id)
        kept = lengths > 0
        events += [Event(row, "no_tokens") for row in numbers[~kept].tolist()]
        return Encoded(numbers[kept], tokens, lengths[kept], hashes[kept], events=events, utf8=flat.utf8)

    @cached_property
    def _markers(self) -> "Markers":
        special = self.engine.special_tokens
        parsed = special if self._settings.parse_special else self._unescapable
        return Markers(special, self._settings, set(parsed.values()))

    @cached_property
    def _unescapable(self) -> dict[int, str]:
        """Special tokens that the vocabulary itself spells, so that even the reference cannot keep them as text."""
        if self._settings.parse_special:
            return {}
        special = self.engine.special_tokens
        encode = self.engine.encode_reference
        return {number: text for number, text in special.items() if number in encode([text, f"a {text} b"]).ids}


def without_bos(ids: Array, lengths: Array, bos_id: int | None) -> tuple[Array, Array]:
    """Take out the BOS with which a text begins, since each is about to get one."""
    if bos_id is None or not len(ids):
        return ids, lengths
    starts = np.cumsum(lengths) - lengths
    has_one = (lengths > 0) & (ids.take(starts, mode="clip") == bos_id)
    return (np.delete(ids, starts[has_one]), lengths - has_one) if has_one.any() else (ids, lengths)


class Markers:
    """Finds texts that spell a BOS or an end-of-text token, which were framed or joined before they came here."""

    def __init__(self, special_tokens: Mapping[int, str], settings: EncoderSettings, parsed: set[str]) -> None:
        """`parsed` are the special tokens that do not stay text."""

        def spellings(token: int | None, customary: re.Pattern[str]) -> set[str]:
            return {text for number, text in special_tokens.items() if number == token or customary.fullmatch(text)}

        self._special = set(special_tokens.values())
        self._parsed = parsed
        self._adds_eos = settings.eos_id is not None
        ends = spellings(settings.eos_id, _END_OF_TEXT) | {_COMMON_MARKER}
        self._beginnings = spellings(settings.bos_id, _BEGINNING_OF_TEXT) - ends - parsed
        self._by_byte: dict[int, list[str]] = {}
        for marker in sorted(ends | self._beginnings):
            self._by_byte.setdefault(ord("|") if "|" in marker else marker.encode()[0], []).append(marker)

    def events(self, rows: Sequence[int], texts: Sequence[bytes]) -> list[Event]:
        """For each document, at most one about an end and one about a BOS."""
        found: dict[tuple[int, bool], Event] = {}
        for byte, markers in self._by_byte.items():
            # A search for one byte is many times faster than one for a string, and rules out most documents.
            candidates = [index for index, text in enumerate(texts) if byte in text]
            for marker in markers:
                spelled = marker.encode()
                for index in candidates:
                    if spelled in texts[index] and (event := self._event(rows[index], texts[index].decode(), marker)):
                        found.setdefault((index, marker in self._beginnings), event)
        return list(found.values())

    def _event(self, row: int, text: str, marker: str) -> Event | None:
        if marker in self._beginnings:
            return Event(row, "bos_as_text", marker)
        text = text.rstrip()
        is_special = marker in self._special
        if marker in self._parsed:
            is_doubled = self._adds_eos and text.endswith(marker)
            return Event(row, "eos_doubled", marker) if is_doubled else None
        if marker in text.removesuffix(marker):
            remedy = f"If it parts the documents of a plain text file, pass --separator '{marker}'"
            if is_special:
                remedy += "; to make it the token, pass --special-tokens parse"
            return Event(row, "eos_inside", f"{marker}. {remedy}")
        remedy = "If every text ends so, pass --special-tokens parse --no-eos for one EOS"
        if not is_special:
            remedy = f"This tokenizer has no such token: remove it, or in plain text pass --separator '{marker}'"
        return Event(row, "eos_at_end", f"{marker}. {remedy}")
