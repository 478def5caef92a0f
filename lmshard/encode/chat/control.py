"""When a message spells out a control token, encode it as ordinary text, so that no user can forge a turn."""

import json
import re
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lmshard.encode.chat.conversation import Conversation, bad
from lmshard.encode.engine import Engine
from lmshard.format.layout import Array

# Private-use characters. While the template runs, one of them stands in for the first character of each spelled token.
# Swapping one character for one keeps every position in the rendered text where it was.
_PRIVATE = range(0x10F000, 0x10FFFE)
_ANY_PRIVATE = re.compile(f"[{chr(_PRIVATE[0])}-{chr(_PRIVATE[-1])}]")
_MATCHES_NOTHING = "(?!)"
_NESTED = (dict, list)


class _AliasedTokenizer(NamedTuple):
    tokenizer: Any
    aliases: dict[str, str]  # by the spelling of the control token
    real_ids: dict[int, int]  # by the id of the alias


def _alias(number: int, length: int, letters: list[str]) -> str:
    """The number written with `length` digits, lowest first, using `letters` as the digits."""
    alias = ""
    for _ in range(length):
        number, digit = divmod(number, len(letters))
        alias += letters[digit]
    return alias


def _strings_in(value: Any, found: list[str]) -> list[str]:
    """Add every string in a nested value to `found`, keys included."""
    items = (*value, *value.values()) if isinstance(value, dict) else value
    for item in items:
        if isinstance(item, str):
            found.append(item)
        elif item and isinstance(item, _NESTED):
            _strings_in(item, found)
    return found


class ControlTokens:
    def __init__(self, engine: Engine, structural: str) -> None:
        """Control tokens are the special ones, and any other added token that opens or ends a user's turn."""
        self._engine = engine
        self._tokens = {
            number: token
            for number, token in engine.added_tokens.items()
            if token.special or (token.content.strip() and token.content in structural)
        }
        spellings = sorted((token.content for token in self._tokens.values()), key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, spellings)) or _MATCHES_NOTHING)
        first_characters = sorted({spelling[0] for spelling in spellings})
        self._stand_ins = dict(zip(first_characters, map(chr, _PRIVATE)))
        self._originals = {ord(stand_in): first for first, stand_in in self._stand_ins.items()}

    def spelled_in(self, conversation: Conversation) -> bool:
        text = "\0".join(_strings_in(conversation, []))
        # A search for one character is many times faster than the pattern, and spares most texts that.
        places = [place for place in map(text.find, self._stand_ins) if place >= 0]
        if not places or not self._pattern.search(text, min(places)):
            return False
        if _ANY_PRIVATE.search(text):
            raise bad("a message holds both a control token and a character above U+10F000. Remove one")
        return True

    def disguise(self, value: Any) -> Any:
        if isinstance(value, str):
            count = 1
            while count:  # one token may hide inside another
                value, count = self._pattern.subn(self._with_stand_in, value)
            return value
        if isinstance(value, dict):
            return {self.disguise(key): self.disguise(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.disguise(item) for item in value]
        return value

    def _with_stand_in(self, match: re.Match[str]) -> str:
        spelling = match[0]
        return self._stand_ins[spelling[0]] + spelling[1:]

    def reveal(self, text: str) -> str:
        return text.translate(self._originals)

    def encode(self, disguised: str) -> tuple[Array, Array]:
        """The ids and character offsets of a rendering in which only the template's control tokens are tokens."""
        tokenizer, aliases, real_ids = self._aliased
        text = self.reveal(self._pattern.sub(lambda match: aliases[match[0]], disguised))
        ids, offsets = self._engine.encode_with_offsets(text, tokenizer)
        return np.fromiter((real_ids.get(number, number) for number in ids.data), np.uint32, len(ids)), offsets

    @cached_property
    def _aliased(self) -> _AliasedTokenizer:
        """A tokenizer that knows each control token only by a private alias of the same length."""
        from tokenizers import AddedToken, Tokenizer

        source = json.loads(self._engine.reference.to_str())
        for token in source["added_tokens"]:
            token["special"] = token["id"] in self._tokens
        tokenizer = Tokenizer.from_str(json.dumps(source))
        tokenizer.encode_special_tokens = True
        letters = [chr(code) for code in _PRIVATE[len(self._stand_ins) :]]
        aliases = {}
        added = []
        for place, token in enumerate(self._tokens.values()):
            aliases[token.content] = _alias(place, len(token.content), letters)
            flags = {flag: getattr(token, flag) for flag in ("lstrip", "rstrip", "single_word", "normalized")}
            added.append(AddedToken(aliases[token.content], **flags))
        tokenizer.add_tokens(added)
        real_ids = {tokenizer.token_to_id(aliases[token.content]): number for number, token in self._tokens.items()}
        return _AliasedTokenizer(tokenizer, aliases, real_ids)
