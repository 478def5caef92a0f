"""From a rendered conversation to its tokens: which lie under the trained characters, and which are control tokens."""

import itertools
import json
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from msgspec import msgpack
from tokenizers import AddedToken, Tokenizer, models

from lmshard.encode.chat.conversation import Conversation, bad
from lmshard.format.layout import Array
from lmshard.tokenizer.engine import Engine, Flat, Mismatch
from lmshard.tokenizer.patterns import steps_of

Span = tuple[int, int]

# Private-use characters. While the template runs, one of them stands in for the first character of each spelled token.
# Swapping one character for one keeps every position in the rendered text where it was.
_PRIVATE = range(0x10F000, 0x10FFFE)
_ANY_PRIVATE = re.compile(f"[{chr(_PRIVATE[0])}-{chr(_PRIVATE[-1])}]")
_MATCHES_NOTHING = r"\A(?!)"
_NESTED = (dict, list)

# SentencePiece writes a space as this character, and may put one before a text.
_SPACE = "▁"
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}
_NEVER_ADDS_UP = 1 << 30  # the size of the unknown token, which stands for any number of bytes


class Aligner:
    """Finds the tokens under ranges of characters.

    The fast engine gives no offsets. Where each token stands for fixed bytes, adding up their sizes gives them. That
    holds for byte-level tokenizers, and for SentencePiece's once its prepended spaces are counted. Other texts are
    encoded again by the reference, which is much slower.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        reference = engine.reference
        normalizers = steps_of(reference, "normalizer")
        self._normalizers = [step for step in normalizers if step["type"] != "NFC"]
        self._composes = normalizers != self._normalizers
        self._pre_tokenizers = steps_of(reference, "pre_tokenizer")
        self._is_byte_level = any(step["type"] == "ByteLevel" for step in self._pre_tokenizers)
        self._added = {
            number: token
            for number, token in engine.added_tokens.items()
            if not (token.special and reference.encode_special_tokens)
        }
        # Metaspace's "first", "always" or "never"; or "normalizer", which prepends even to a space.
        schemes = (step["prepend_scheme"] for step in self._pre_tokenizers if step["type"] == "Metaspace")
        self._prepends = "normalizer" if _PREPEND_SPACE in normalizers else next(schemes, "never")

    def align(self, text: str, ids: Array, spans: list[Span]) -> list[Span]:
        (ranges,) = self.by_sizes([text], Flat(ids, np.array([len(ids)])), [spans])
        return self.by_reference(text, ids, spans) if ranges is None else ranges

    def by_sizes(self, texts: list[str], flat: Flat, spans: list[list[Span]]) -> list[list[Span] | None]:
        """For each text, the tokens under its spans, or None if only the reference can tell."""
        found: list[list[Span] | None] = [None] * len(texts)
        if self._sizes is None:
            return found
        token_edges = np.zeros(len(flat.ids) + 1, np.int64)  # in bytes, with the texts laid end to end
        self._sizes.take(flat.ids, out=token_edges[1:], mode="wrap")  # the fastest mode
        token_edges.cumsum(out=token_edges)
        first_tokens = np.append(0, np.cumsum(flat.lengths))
        text_edges = token_edges[first_tokens].tolist()
        aligned, span_edges = [], []
        for index, text in enumerate(texts):
            edges = positions = [*itertools.chain.from_iterable(spans[index]), len(text)]
            if not text.isascii():
                if self._composes and not unicodedata.is_normalized("NFC", text):
                    continue
                edges = _in_bytes(text if self._is_byte_level else text.replace(_SPACE, " "), edges)
            if self._prepends != "never":  # the reference counts such a space as part of the next character
                spaces = self._prepended_spaces(text)
                edges = [edge + bisect_left(spaces, position) for edge, position in zip(edges, positions)]
            start = text_edges[index]
            # The sizes do not add up if the tokenizer dropped a byte.
            if start + edges.pop() == text_edges[index + 1]:
                aligned.append(index)
                span_edges += [start + edge for edge in edges]
        counts = [len(spans[index]) for index in aligned]
        bases = np.repeat(first_tokens[aligned], counts)
        firsts = token_edges.searchsorted(span_edges[0::2], "right") - 1 - bases
        stops = token_edges.searchsorted(span_edges[1::2]) - bases
        ranges = zip(firsts.tolist(), stops.tolist())
        for index, count in zip(aligned, counts):
            found[index] = list(itertools.islice(ranges, count))
        return found

    def by_reference(self, text: str, ids: Array, spans: list[Span]) -> list[Span]:
        expected, offsets = self._engine.encode_with_offsets(text)
        if not np.array_equal(expected, ids):
            raise Mismatch
        return tokens_under(offsets, spans)

    def _prepended_spaces(self, text: str) -> list[int]:
        """Where the tokenizer puts a space: before the text, or before each piece of it between added tokens."""
        tokens = dict(match.span() for match in self._cuts.finditer(text))
        starts = [0] if self._prepends == "first" else [0, *tokens.values()]
        enough = () if self._prepends == "normalizer" else (" ", _SPACE)
        return [at for at in starts if at not in tokens and at < len(text) and not text.startswith(enough, at)]

    @cached_property
    def _cuts(self) -> re.Pattern[str]:
        """The added tokens that are cut out before spaces are prepended."""
        is_early = self._prepends == "normalizer"
        return _any_of(token.content for token in self._added.values() if not (is_early and token.normalized))

    @cached_property
    def _sizes(self) -> Array | None:
        """The number of bytes in each token, or None if sizes cannot give offsets."""
        if not (self._keeps_bytes() if self._is_byte_level else self._changes_only_spaces()):
            return None
        reference = self._engine.reference
        vocab = reference.get_vocab(with_added_tokens=False)
        sizes = np.zeros(max(*vocab.values(), *self._engine.added_tokens) + 1, np.int64)
        sizes[list(vocab.values())] = list(map(len if self._is_byte_level else self._size_of, vocab))
        for number, token in self._added.items():
            normalizer = reference.normalizer if token.normalized else None
            sizes[number] = self._size_of(normalizer.normalize_str(token.content) if normalizer else token.content)
        if not self._is_byte_level:
            if reference.model.byte_fallback:
                sizes[[vocab[token] for byte in range(256) if (token := f"<0x{byte:02X}>") in vocab]] = 1
            if reference.model.unk_token in vocab:
                sizes[vocab[reference.model.unk_token]] = _NEVER_ADDS_UP
        return sizes

    def _size_of(self, text: str) -> int:
        return len((text if self._is_byte_level else text.replace(_SPACE, " ")).encode())

    def _keeps_bytes(self) -> bool:
        spaces = [step["add_prefix_space"] for step in self._pre_tokenizers if step["type"] == "ByteLevel"]
        return spaces == [False] and not self._normalizers and self._prepends == "never"

    def _changes_only_spaces(self) -> bool:
        """As the SentencePiece models of Llama 2, Mistral and Gemma do, in each of their forms."""
        if not isinstance(self._engine.reference.model, models.BPE):
            return False
        # A space that a token strips could make up for one that is prepended, and the sizes would still add up.
        if any(token.lstrip or token.rstrip or token.single_word for token in self._added.values()):
            return False
        match self._pre_tokenizers:
            case [{"type": "Metaspace", "replacement": replacement}]:
                return replacement == _SPACE and not self._normalizers
            case steps if all(step["type"] == "Split" and step["behavior"] != "Removed" for step in steps):
                return self._normalizers in ([_REPLACE_SPACES], [_PREPEND_SPACE, _REPLACE_SPACES])
        return False


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """It takes the longest, as the tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or _MATCHES_NOTHING)


def tokens_under(offsets: Array, spans: list[Span]) -> list[Span]:
    """The range of tokens under each span, given each token's range of characters. Partial overlap counts."""
    starts, ends = offsets.T
    return [(int(ends.searchsorted(start, "right")), int(starts.searchsorted(end))) for start, end in spans]


def _in_bytes(text: str, positions: list[int]) -> list[int]:
    """Ascending character positions as positions in the text's UTF-8 bytes."""
    sizes = [len(text[start:end].encode()) for start, end in zip([0, *positions], positions)]
    return list(itertools.accumulate(sizes))


class _AliasedTokenizer(NamedTuple):
    tokenizer: Any
    aliases: dict[str, str]  # by the spelling of the control token
    real_ids: dict[int, int]  # by the id of the alias


class ControlTokens:
    """Encodes a control token that a message spells as ordinary text, so that no user can forge a turn.

    Control tokens are the special ones, and any other added token in `turn_markup`. Those in messages are escaped
    before the template runs, so that they can be told from the template's own afterwards.
    """

    def __init__(self, engine: Engine, turn_markup: str) -> None:
        self._engine = engine
        self._tokens = {
            number: token
            for number, token in engine.added_tokens.items()
            if token.special or (token.content.strip() and token.content in turn_markup)
        }
        spellings = [token.content for token in self._tokens.values()]
        self._pattern = _any_of(spellings)
        packed = [spelling.encode().decode("latin-1") for spelling in spellings]
        self._packed_pattern, self._packed_starts = _any_of(packed), {spelling[0] for spelling in packed}
        first_characters = sorted({spelling[0] for spelling in spellings})
        self._stand_ins = dict(zip(first_characters, map(chr, _PRIVATE)))
        self._originals = {ord(stand_in): first for first, stand_in in self._stand_ins.items()}

    def spelled_in(self, conversation: Conversation) -> bool:
        if not self._may_be_in(conversation):
            return False
        text = "\0".join(_strings_in(conversation, []))
        if not self._pattern.search(text):
            return False
        if _ANY_PRIVATE.search(text):
            raise bad("a message holds both a control token and a character above U+10F000. Remove one")
        return True

    def _may_be_in(self, conversation: Conversation) -> bool:
        """MessagePack holds each string as it is, and gathers them several times faster than Python does."""
        try:
            packed = msgpack.encode(conversation).decode("latin-1")
        except (TypeError, ValueError, OverflowError):
            return True
        # A search for one character is many times faster than the pattern, and spares most texts that.
        starts = [start for start in map(packed.find, self._packed_starts) if start >= 0]
        return bool(starts and self._packed_pattern.search(packed, min(starts)))

    def escape(self, value: Any) -> Any:
        if isinstance(value, str):
            count = 1
            while count:  # one token may hide inside another
                value, count = self._pattern.subn(self._with_stand_in, value)
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def _with_stand_in(self, match: re.Match[str]) -> str:
        spelling = match[0]
        return self._stand_ins[spelling[0]] + spelling[1:]

    def encode(self, escaped: str) -> tuple[Array, Array]:
        """The ids and character offsets of a rendering in which only the template's control tokens are tokens."""
        tokenizer, aliases, real_ids = self._aliased
        known = {match.start() for match in self._pattern.finditer(escaped)}

        def alias_of(match: re.Match[str]) -> str:
            return aliases[match[0]] if match.start() in known else match[0]

        while True:
            text = self._pattern.sub(alias_of, escaped).translate(self._originals)
            ids, offsets = self._engine.encode_with_offsets(text, tokenizer)
            # A token's flags can keep it from matching where it stands. It is then text, and must be spelled again.
            matched = offsets[np.isin(ids, list(real_ids))].tolist()
            still_known = known & {at for start, end in matched for at in range(start, end)}
            if still_known == known:
                return np.fromiter((real_ids.get(number, number) for number in ids.data), np.uint32, len(ids)), offsets
            known = still_known

    @cached_property
    def _aliased(self) -> _AliasedTokenizer:
        """A tokenizer that knows each control token only by a private alias of the same length."""
        source = json.loads(self._engine.reference.to_str())
        for token in source["added_tokens"]:
            token["special"] = token["id"] in self._tokens
        tokenizer = Tokenizer.from_str(json.dumps(source))
        tokenizer.encode_special_tokens = True
        letters = [chr(code) for code in _PRIVATE[len(self._stand_ins) :]]
        aliases = {}
        added = []
        for index, token in enumerate(self._tokens.values()):
            aliases[token.content] = _alias(index, len(token.content), letters)
            flags = {flag: getattr(token, flag) for flag in ("lstrip", "rstrip", "single_word", "normalized")}
            added.append(AddedToken(aliases[token.content], **flags))
        tokenizer.add_tokens(added)
        real_ids = {tokenizer.token_to_id(aliases[token.content]): number for number, token in self._tokens.items()}
        return _AliasedTokenizer(tokenizer, aliases, real_ids)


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
