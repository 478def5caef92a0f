"""Mistral's tekken.json: a tiktoken encoding whose special tokens come first, and whose last ranks go unused."""

from pathlib import Path

import msgspec
from msgspec import Struct

from lmshard.encode.convert.byte_level import RankSettings, byte_level
from lmshard.encode.convert.converted import Converted, Inexact

# Files up to v7 may leave their special tokens out, and then have these.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_SPECIAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
]
_REMEDY = "Download it again"


class _TekkenConfig(Struct):
    pattern: str
    default_vocab_size: int  # special tokens included
    default_num_special_tokens: int
    version: str


class _TekkenToken(Struct):
    rank: int
    token_bytes: bytes


class _TekkenSpecialToken(Struct):
    rank: int
    token_str: str


class _TekkenFile(Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecialToken] | None = None


def convert_tekken(path: Path) -> Converted:
    try:
        file = msgspec.json.decode(path.read_bytes(), type=_TekkenFile)
    except msgspec.DecodeError as error:
        raise Inexact(f"it is not a whole tekken.json ({error}). {_REMEDY}") from None
    offset = file.config.default_num_special_tokens
    count = file.config.default_vocab_size - offset
    used = file.vocab[:count]
    if len(used) != count or any(token.rank != place for place, token in enumerate(used)):
        raise Inexact(f"its vocabulary does not begin with the ranks 0 to {count - 1}, as its config says. {_REMEDY}")
    special_tokens = _special_tokens(file)
    bos_token, eos_token = (token if token in special_tokens else None for token in ("<s>", "</s>"))
    settings = RankSettings(file.config.pattern, special_tokens, bos_token, eos_token)
    return byte_level(((token.token_bytes, token.rank + offset) for token in used), settings)


def _special_tokens(file: _TekkenFile) -> dict[str, int]:
    if file.special_tokens is not None:
        named = {token.token_str: token.rank for token in file.special_tokens}
    elif file.config.version in _EARLY_VERSIONS:
        named = {token: number for number, token in enumerate(_EARLY_SPECIAL_TOKENS)}
    else:
        raise Inexact(f"it lists no special tokens, as version {file.config.version} must. {_REMEDY}")
    unnamed = range(len(named), file.config.default_num_special_tokens)
    return named | {f"<SPECIAL_{number}>": number for number in unnamed}
