"""Texts to flat token ids: fastokens where it has been shown to equal the reference, and the reference elsewhere."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lmshard.encode.probe import probe_texts
from lmshard.errors import LmshardError, brief
from lmshard.format.layout import Array

FAST, REFERENCE = "fastokens", "reference"
AUDIT_SHARE = 0.0005
_AUDIT_CHARACTERS = 16_384  # a huge document costs the reference gigabytes, so only its start is checked
_MOST_AUDITS_A_BATCH = 64
_REFERENCE_TEXTS = 64


class Flat(NamedTuple):
    ids: Array
    lengths: Array


class Mismatch(Exception):
    """The fast engine gave other ids than the reference."""


class Engine:
    """Loading starts no thread that lasts and encodes nothing, so a process may fork after it."""

    def __init__(self, text: str, parse_special: bool, fast: bool) -> None:
        from tokenizers import Tokenizer

        self._split_special = not parse_special
        self._fast: Any = None
        self._refusal: str | None = None
        with ThreadPoolExecutor(1) as pool:  # each takes a second or more on a large vocabulary
            loading = pool.submit(self._load_fast, text) if fast else None
            self.reference = Tokenizer.from_str(text)
            self.reference.post_processor = None  # it would trim offsets
            self.reference.encode_special_tokens = self._split_special
            if loading:
                loading.result()
        self.added_tokens = dict(sorted(self.reference.get_added_tokens_decoder().items()))

    def _load_fast(self, text: str) -> None:
        try:
            import fastokens

            self._fast = fastokens.Tokenizer.from_json_str(text)
        except Exception as error:
            self._refusal = f"{FAST} cannot load this tokenizer ({brief(error)[:120]})"

    @cached_property
    def fallback(self) -> str | None:
        """Why the fast engine is not in use, if it was asked for. The first call runs the probe."""
        if self._fast is not None:
            texts = probe_texts([token.content for token in self.added_tokens.values()])
            served = 0
            for text in texts:
                if (ids := self._try_fast([text])) is None:
                    continue
                served += 1
                if not np.array_equal(ids.ids, self.encode_reference([text]).ids):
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
        if (flat := self._try_fast(texts)) is not None:
            return flat
        if len(texts) == 1:
            return self.encode_reference(texts)
        # One text can fail a batch, as with a byte that the vocabulary lacks. Narrow it down.
        step = -(-len(texts) // 16)
        parts = [self.encode(texts[at : at + step]) for at in range(0, len(texts), step)]
        return Flat(*map(np.concatenate, zip(*parts)))

    def encode_reference(self, texts: list[str]) -> Flat:
        ids: list[list[int]] = []
        try:
            for at in range(0, len(texts), _REFERENCE_TEXTS):
                encodings = self.reference.encode_batch_fast(
                    texts[at : at + _REFERENCE_TEXTS], add_special_tokens=False
                )
                ids += [encoding.ids for encoding in encodings]
        except Exception as error:  # tokenizers raises plain Exception
            raise LmshardError(f"The tokenizer fails on this corpus ({brief(error)}). Check --tokenizer.") from None
        lengths = np.fromiter(map(len, ids), np.int64, len(ids))
        return Flat(np.fromiter(itertools.chain.from_iterable(ids), np.uint32, int(lengths.sum())), lengths)

    def _try_fast(self, texts: list[str]) -> Flat | None:
        try:
            ids, offsets = self._fast.encode_batch_flat(texts, split_special_tokens=self._split_special)
        except BaseException as error:  # a Rust panic is no Exception
            if isinstance(error, KeyboardInterrupt | SystemExit | MemoryError):
                raise
            return None
        return Flat(np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8")))


class AuditedEngine:
    """Checks a share of one unit's text against the reference. The choice depends on the content alone."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._owed = 0.0  # characters

    def encode(self, texts: list[str], hashes: Array) -> Flat:
        """`hashes` are those of the texts."""
        flat = self._engine.encode(texts)
        if self._engine.name == REFERENCE or not len(flat.ids):
            return flat
        self._owed += AUDIT_SHARE * sum(map(len, texts))
        ends = np.cumsum(flat.lengths)
        for content_hash in hashes[:_MOST_AUDITS_A_BATCH].tolist():
            if self._owed <= 0:
                break
            place = int(ends.searchsorted(content_hash % len(flat.ids), "right"))  # in proportion to length
            text = texts[place]
            ids = flat.ids[ends[place] - flat.lengths[place] : ends[place]]
            if len(text) > _AUDIT_CHARACTERS:
                text = text[:_AUDIT_CHARACTERS]
                ids = self._engine.encode([text]).ids
            if not np.array_equal(ids, self._engine.encode_reference([text]).ids):
                raise Mismatch
            self._owed -= len(text)
        return flat
