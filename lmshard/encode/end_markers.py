"""Documents that spell an end-of-text token: they were framed, or joined, before they came here."""

import re
from collections.abc import Mapping, Sequence

from lmshard.format.events import Event

_COMMON_MARKER = "<|endoftext|>"  # corpora have it whatever the tokenizer
_END_OF_TEXT = re.compile(r"</s>|<eos>|<\W*end.?of.?(text|sentence)\W*>")


class EndMarkers:
    def __init__(self, special_tokens: Mapping[int, str], eos_id: int | None, parsed: set[str]) -> None:
        """`parsed` are the special tokens that do not stay text."""
        self._special = set(special_tokens.values())
        self._parsed = parsed
        self._adds_eos = eos_id is not None
        markers = {text for number, text in special_tokens.items() if number == eos_id or _END_OF_TEXT.fullmatch(text)}
        self._by_sign: dict[str, list[str]] = {}
        for marker in sorted(markers | {_COMMON_MARKER}):
            self._by_sign.setdefault("|" if "|" in marker else marker[0], []).append(marker)

    def events(self, rows: Sequence[int], texts: list[str]) -> list[Event]:
        """One for each document at most."""
        found: dict[int, Event] = {}
        for sign, markers in self._by_sign.items():
            # A search for one character is many times faster than one for a string, and rules out most documents.
            suspects = [place for place, text in enumerate(texts) if sign in text]
            for marker in markers:
                for place in suspects:
                    if marker in texts[place] and (event := self._event(rows[place], texts[place], marker)):
                        found.setdefault(place, event)
        return list(found.values())

    def _event(self, row: int, text: str, marker: str) -> Event | None:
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
        remedy = "For one EOS, pass --special-tokens parse --no-eos"
        if not is_special:
            remedy = f"This tokenizer has no such token: remove it, or in plain text pass --separator '{marker}'"
        return Event(row, "eos_at_end", f"{marker}. {remedy}")
