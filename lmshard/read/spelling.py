"""The bytes of text that each token stands for, read off a tokenizer's own decoder."""

import functools
import json
import re
from typing import Any

import numpy as np

from lmshard.errors import LmshardError
from lmshard.format.layout import Array

REPLACEMENT = "\ufffd"  # what a decoder makes of bytes that are no whole character
# The sequences of steps in which a token's bytes depend only on whether it is the first.
_TOKEN_BY_TOKEN = re.compile(r"ByteLevel |((Replace|Metaspace|WordPiece) )*(ByteFallback )?(Fuse (Strip )?)?")
_BYTE_TOKEN = re.compile(r"<0x([0-9a-fA-F]{2})>")


def compiled(tokenizer: Any) -> Any:
    """What has `decode` and the vocabulary. That is another object in tokenizers 1.0, which a reader may have."""
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def decode_few(tokenizer_json: bytes, ids: list[int]) -> str:
    """With only these ids' tokens, since loading a large tokenizer whole takes half a second."""
    import msgspec
    from tokenizers import Tokenizer

    source = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    vocab = msgspec.json.decode(msgspec.json.decode(source["model"], type=dict[str, msgspec.Raw])["vocab"])
    pairs = vocab.items() if isinstance(vocab, dict) else ((token, at) for at, (token, _) in enumerate(vocab))
    wanted = set(ids)
    tokens = {at: token for token, at in pairs if at in wanted}
    tokens |= {token["id"]: token["content"] for token in msgspec.json.decode(source["added_tokens"])}
    model = {"type": "WordLevel", "vocab": {token: at for at, token in tokens.items()}, "unk_token": ""}
    small = Tokenizer.from_str(msgspec.json.encode({"model": model, "decoder": source["decoder"]}).decode())
    return str(compiled(small).decode(ids))


def token_lengths(tokenizer: Any, vocab_size: int) -> Array:
    """In bytes, and 0 for special tokens."""
    spellings = spellings_of(tokenizer, vocab_size) if decoder_steps(tokenizer) else []
    if not spellings:
        raise LmshardError(
            "This tokenizer has no decoder that takes a token at a time, so its tokens have no lengths of their own. "
            "Count the bytes of the source texts."
        )
    lengths = np.array(list(map(len, spellings)), np.int64)
    lengths[[token["id"] for token in json.loads(tokenizer.to_str())["added_tokens"] if token["special"]]] = 0
    return lengths


def decoder_steps(tokenizer: Any) -> list[dict[str, Any]]:
    from tokenizers import Tokenizer, models

    if tokenizer.decoder is None:
        return []
    empty = Tokenizer(models.BPE())  # which has no vocabulary to serialize
    empty.decoder = tokenizer.decoder
    decoder = json.loads(empty.to_str())["decoder"]
    return list(decoder["decoders"]) if decoder["type"] == "Sequence" else [decoder]


def spellings_of(tokenizer: Any, vocab_size: int) -> list[bytes]:
    """What each id adds to a text that has begun. Nothing if the decoder is not understood."""
    steps = decoder_steps(tokenizer)
    names = [step["type"] for step in steps]
    strips_more_than_a_space = any(step["type"] == "Strip" and (step["start"] > 1 or step["stop"]) for step in steps)
    if not _TOKEN_BY_TOKEN.fullmatch("".join(f"{name} " for name in names)) or strips_more_than_a_space:
        return []
    tokenizer = compiled(tokenizer)
    words = (token for token in range(vocab_size) if re.fullmatch("[A-Za-z]+", tokenizer.id_to_token(token) or ""))
    word = next(words, None)
    if word is None:
        return []
    skip = len(tokenizer.decode([word], skip_special_tokens=False))
    table = []
    for token in range(vocab_size):
        text = tokenizer.decode([word, token], skip_special_tokens=False)[skip:]
        if REPLACEMENT in text:
            table.append(_raw_bytes(tokenizer.id_to_token(token), names) or text.encode())
        else:
            table.append(text.encode())
    return table


def _raw_bytes(spelling: str, steps: list[str]) -> bytes | None:
    """Of a token that may hold part of a character."""
    if "ByteFallback" in steps and (match := _BYTE_TOKEN.fullmatch(spelling)):
        return bytes.fromhex(match[1])
    alphabet = _byte_level_alphabet()
    if "ByteLevel" in steps and all(character in alphabet for character in spelling):
        return bytes(alphabet[character] for character in spelling)
    return None


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """A printable byte stands for itself. The others take the code points from 256 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + rank): byte for rank, byte in enumerate(others)}
