"""Encode texts with fastokens where it has been shown to equal the reference, and with the reference elsewhere.

The reference is the `tokenizers` library. Three checks keep the fast engine exact. A probe compares the two on awkward
texts, before any use. Texts with a character that fastokens is known to split wrongly go to the reference. And an audit
compares a share of the corpus itself.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash
from tokenizers import Tokenizer

from lmshard.errors import LmshardError, brief
from lmshard.format.layout import Array
from lmshard.tokenizer import cache
from lmshard.tokenizer.patterns import (
    PIECE_CHARACTERS,
    TooLong,
    can_cut,
    has_long_word,
    may_be_too_long,
    pieces_of,
    steps_of,
)
from lmshard.tokenizer.probe import overlap_texts, probe_texts

FAST, REFERENCE = "fastokens", "reference"
_AUDIT_SHARE = 0.0005
_AUDIT_CHARACTERS = 8192  # the reference is slow, so only the start of a long document is checked
_MAX_AUDITS_PER_BATCH = 64
_REFERENCE_TEXTS = 64
_NOT_A_FAILURE = (KeyboardInterrupt, SystemExit, MemoryError)

# Characters round which fastokens splits a text wrongly. scripts/compare_engines.py finds them.
_LONG_S = "\u017f"  # "(?i:'s)" matches it in the reference, and not in fastokens' hand-written scanners
_VOWEL_SEPARATOR = "\u180e"  # white space only to PCRE2, which runs the patterns that have no scanner


class Flat(NamedTuple):
    ids: Array
    lengths: Array
    too_long: tuple[int, ...] = ()  # the indices of texts that are over the limit, which have no ids
    utf8: Sequence[bytes] = ()  # the texts, from `AuditedEngine`: all that scans or hashes them shares this one copy


class Mismatch(Exception):
    """The fast engine gave other ids than the reference."""


class Engine:
    """Loading starts no thread that lasts and encodes nothing, so a process may fork after it."""

    def __init__(self, text: str, parse_special: bool, fast: bool) -> None:
        self._split_special = not parse_special
        self._fast: Any = None
        self._refusal: str | None = None
        loader = _fast_loader(text) if fast else None
        self.reference = Tokenizer.from_str(text)
        self.reference.post_processor = None  # it would trim offsets
        self.reference.encode_special_tokens = self._split_special
        self.added_tokens = dict(sorted(self.reference.get_added_tokens_decoder().items()))
        self.special_tokens = {number: token.content for number, token in self.added_tokens.items() if token.special}
        self._suspects = _suspect_characters(self.reference)
        if loader:
            loader.join()
            self._fast = loader.tokenizer
            if loader.error:
                self._refusal = f"{FAST} cannot load this tokenizer ({brief(loader.error)[:120]})"

    @cached_property
    def fallback(self) -> str | None:
        """Why the fast engine is not in use, if it was asked for. The first call runs the probe."""
        if self._fast is not None:
            tokens = list(self.added_tokens.values())
            texts = probe_texts([token.content for token in tokens]) + overlap_texts(tokens)
            served = 0
            for text in texts:
                if (ids := self.try_fast([text])) is None:
                    continue
                served += 1
                try:
                    expected = self.encode_reference([text])
                except LmshardError:  # a made-up text must not fail the run
                    continue
                if not np.array_equal(ids.ids, expected.ids):
                    self._refusal = f"{FAST} differs from the reference on the probe text {text[:40]!a}"
                    break
            if not self._refusal and served < len(texts) // 2:
                self._refusal = f"{FAST} fails on most of the probe's texts"
            if self._refusal:
                self._fast = None
        return self._refusal

    @property
    def name(self) -> str:
        return REFERENCE if self.fallback or self._fast is None else FAST

    def encode(self, texts: list[str]) -> Flat:
        if self.name == REFERENCE or not texts:
            return self.encode_reference(texts)
        if self._suit_fast(texts) and (flat := self.try_fast(texts)) is not None:
            return flat
        if len(texts) == 1:
            return self.encode_reference(texts)
        # One text can fail a batch: by a suspect character, a long word or a byte that the vocabulary lacks. Find it.
        step = -(-len(texts) // 16)
        return _concatenate([self.encode(texts[at : at + step]) for at in range(0, len(texts), step)])

    def _suit_fast(self, texts: list[str]) -> bool:
        if may_be_too_long(texts) and any(has_long_word(text, self._can_cut) for text in texts):
            return False
        return not _holds_any(texts, self._suspects)

    def encode_reference(self, texts: list[str]) -> Flat:
        """The reference is given little at a time: a few short texts, or one piece of a long one."""
        parts = []
        for group in _groups(texts):
            if len(group[0]) <= PIECE_CHARACTERS:
                parts.append(self._encode_whole(group))
            else:
                parts.append(self._encode_in_pieces(group[0]))
        return _concatenate(parts)

    def encode_with_offsets(self, text: str, tokenizer: Any = None) -> tuple[Array, Array]:
        """The reference's ids, and each one's range of characters. Raises TooLong.

        `tokenizer` stands in for the reference, and must split a text at the same positions.
        """
        ids, offsets = [], []
        start = 0
        for piece in self._pieces(text):
            encoding = (tokenizer or self.reference).encode(piece, add_special_tokens=False)
            ids.append(np.array(encoding.ids, np.uint32))
            offsets.append(np.array(encoding.offsets, np.int64).reshape(-1, 2) + start)
            start += len(piece)
        return np.concatenate(ids), np.concatenate(offsets)

    @cached_property
    def _can_cut(self) -> bool:
        return can_cut(self.reference)

    def _pieces(self, text: str) -> list[str]:
        return [text] if len(text) <= PIECE_CHARACTERS else pieces_of(text, self._can_cut)

    def _encode_in_pieces(self, text: str) -> Flat:
        try:
            pieces = self._pieces(text)
        except TooLong:
            return Flat(np.zeros(0, np.uint32), np.zeros(1, np.int64), too_long=(0,))
        ids = np.concatenate([self._encode_whole([piece]).ids for piece in pieces])
        return Flat(ids, np.array([len(ids)], np.int64))

    def _encode_whole(self, texts: list[str]) -> Flat:
        try:
            ids = [encoding.ids for encoding in self.reference.encode_batch_fast(texts, add_special_tokens=False)]
        except _NOT_A_FAILURE:
            raise
        except BaseException as error:  # tokenizers raises plain Exception, or panics
            raise LmshardError(f"The tokenizer fails on this corpus ({brief(error)}). Check --tokenizer.") from None
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return Flat(np.fromiter(itertools.chain.from_iterable(ids), np.uint32, int(lengths.sum())), lengths)

    def try_fast(self, texts: list[str]) -> Flat | None:
        """What fastokens gives, right or wrong. None if it fails."""
        try:
            ids, offsets = self._fast.encode_batch_flat(texts, split_special_tokens=self._split_special)
        except _NOT_A_FAILURE:
            raise
        except BaseException:  # a Rust panic is no Exception
            return None
        return Flat(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")))


class AuditedEngine:
    """Checks a share of the text against the reference. The choice depends on the content alone."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._characters_due = 0.0

    def encode(self, texts: list[str], seed: int) -> tuple[Flat, Array]:
        """The ids, and each text's seeded hash."""
        flat = self._engine.encode(texts)
        flat = flat._replace(utf8=list(map(str.encode, texts)))  # second, since the engine has left that form cached
        hashes = content_hashes(flat.utf8, seed)
        if self._engine.name != REFERENCE and len(flat.ids):
            self._audit(texts, flat, hashes)
        return flat, hashes

    def _audit(self, texts: list[str], flat: Flat, hashes: Array) -> None:
        self._characters_due += _AUDIT_SHARE * sum(map(len, texts))
        ends = np.cumsum(flat.lengths)
        for content_hash in hashes[:_MAX_AUDITS_PER_BATCH].tolist():
            if self._characters_due <= 0:
                break
            index = int(ends.searchsorted(content_hash % len(flat.ids), "right"))  # in proportion to length
            text = texts[index]
            ids = flat.ids[ends[index] - flat.lengths[index] : ends[index]]
            if len(text) > _AUDIT_CHARACTERS:
                text = text[:_AUDIT_CHARACTERS]
                ids = self._engine.encode([text]).ids
            if not np.array_equal(ids, self._engine.encode_reference([text]).ids):
                raise Mismatch
            self._characters_due -= len(text)


def content_hashes(utf8: Sequence[bytes], seed: int) -> Array:
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, utf8, itertools.repeat(seed % 2**64)), np.uint64, len(utf8))
    return (hashes >> np.uint64(2)).astype(np.int64)


def _suspect_characters(reference: Any) -> str:
    """Those that matter to this tokenizer. None of them is ASCII."""
    splits = [step["pattern"] for step in steps_of(reference, "pre_tokenizer") if step["type"] == "Split"]
    patterns = [split["Regex"] for split in splits if "Regex" in split]
    if not patterns:
        return ""
    if any("(?i" in pattern for pattern in patterns):
        return _VOWEL_SEPARATOR + _LONG_S
    return _VOWEL_SEPARATOR


def _holds_any(texts: list[str], characters: str) -> bool:
    if not characters:
        return False
    for text in itertools.filterfalse(str.isascii, texts):  # which reads a flag, and not the text
        for character in characters:
            if character in text:
                return True
    return False


def _groups(texts: list[str]) -> Iterator[list[str]]:
    """Consecutive texts that are together no longer than a piece. A longer text is a group of its own."""
    group: list[str] = []
    characters = 0
    for text in texts:
        if group and (len(group) == _REFERENCE_TEXTS or characters + len(text) > PIECE_CHARACTERS):
            yield group
            group = []
            characters = 0
        group.append(text)
        characters += len(text)
    if group:
        yield group


def _concatenate(parts: list[Flat]) -> Flat:
    if len(parts) == 1:
        return parts[0]
    too_long: list[int] = []
    texts_before = 0
    for part in parts:
        too_long += [texts_before + index for index in part.too_long]
        texts_before += len(part.lengths)
    ids = np.concatenate([np.zeros(0, np.uint32), *(part.ids for part in parts)])
    lengths = np.concatenate([np.zeros(0, np.int64), *(part.lengths for part in parts)])
    return Flat(ids, lengths, tuple(too_long))


# Loading the fast engine takes up to seconds and needs no GIL, so a run starts it in a thread before all else.


class _FastLoader(threading.Thread):
    tokenizer: Any = None
    error: Exception | None = None

    def __init__(self, text: str) -> None:
        super().__init__()
        self.text = text
        with suppress(ImportError):  # the thread reports it
            import fastokens  # noqa: F401 (here, since the thread would wait for the GIL at every step)
        self.start()

    def run(self) -> None:
        try:
            import fastokens

            self.tokenizer = fastokens.Tokenizer.from_json_str(self.text)
        except Exception as error:
            self.error = error


_preloaded: list[_FastLoader] = []


def preload(name: str, trust_remote_code: bool) -> None:
    """Start on the tokenizer that this name stood for last time. Whatever is wrong with the name is reported later."""
    with suppress(OSError, ValueError):
        cache.begin_hub_check(name)
        if found := cache.read(name, trust_remote_code):
            _preloaded[:] = [_FastLoader(found.text)]


def _fast_loader(text: str) -> _FastLoader:
    """The one that `preload` started, if it is of this tokenizer.json, or else a new one."""
    if _preloaded:
        loader = _preloaded.pop()
        if loader.text == text:
            return loader
        loader.join()  # so that no thread is left when the process forks
    return _FastLoader(text)
