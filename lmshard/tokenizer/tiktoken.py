"""Convert a tiktoken encoding, from a rank file or Mistral's tekken.json, to byte-level BPE.

An encoding is ranked tokens, a pattern and special tokens. A rank file holds only the first, so the others come from a
file beside it, or from the table of well-known files at the end of this module.
"""

import hashlib
from base64 import b64decode
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct
from tokenizers import Regex, pre_tokenizers

from lmshard.tokenizer import patterns
from lmshard.tokenizer.bpe import AddedToken, Converted, Inexact, Step, merges_of, split_step
from lmshard.tokenizer.regex import to_oniguruma

_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# These match every character, and mean the same in both dialects.
_USUAL_PATTERNS = (patterns.LLAMA3, patterns.QWEN, patterns.QWEN35, patterns.O200K, patterns.TEKKEN)
# A printable byte is spelled as itself. The others take the code points from 256 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_BYTE_SPELLINGS = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}

# Tekken files up to v7 may leave their special tokens out, and then have these.
_EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
_EARLY_SPECIAL_TOKENS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
]
_DOWNLOAD_AGAIN = "Download it again"


class _Settings(Struct, frozen=True, forbid_unknown_fields=True):
    """All that an encoding has beyond its ranks."""

    pattern: str
    special_tokens: dict[str, int]
    bos_token: str | None = None
    eos_token: str | None = None
    nfc: bool = False


# A rank file has a token in base64 and its rank on each line.


def convert_rank_file(path: Path) -> Converted:
    lines = path.read_bytes().splitlines()
    ranks = [_token_and_rank(line, number) for number, line in enumerate(lines, 1) if line.strip()]
    if settings_file(path).is_file():
        return _byte_level_bpe(ranks, _read_settings(path, ranks))
    digest = hashlib.sha256(b"".join(line + b"\n" for line in lines if line))  # whatever ends its lines
    if known := _KNOWN_RANK_FILES.get(digest.hexdigest()):
        return _byte_level_bpe(ranks, known)
    raise Inexact(
        "a rank file holds no pattern or special tokens, and this is not one that lmshard knows. "
        + _how_to_write_settings(path, ranks)
    )


def settings_file(rank_file: Path) -> Path:
    return rank_file.with_name(f"{rank_file.name}.json")


def _token_and_rank(line: bytes, number: int) -> tuple[bytes, int]:
    try:
        token, rank = line.split()
        if rank.isdigit():
            return b64decode(token), int(rank)
    except ValueError:
        pass
    raise Inexact(f"line {number} is not a token in base64 and its rank. Check that the file is whole")


def _read_settings(path: Path, ranks: list[tuple[bytes, int]]) -> _Settings:
    try:
        return msgspec.json.decode(settings_file(path).read_text(encoding="utf-8-sig"), type=_Settings)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Inexact(f"its settings are not valid ({error}). {_how_to_write_settings(path, ranks)}") from None


def _how_to_write_settings(path: Path, ranks: list[tuple[bytes, int]]) -> str:
    next_id = max(rank for _, rank in ranks) + 1
    return (
        f"Write those of its tiktoken.Encoding to {settings_file(path)}, in the form "
        f'{{"pattern": "...", "special_tokens": {{"<|endoftext|>": {next_id}}}, "eos_token": "<|endoftext|>"}}'
    )


# In a tekken.json the special tokens come first, and the last ranks go unused.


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
        raise Inexact(f"it is not a whole tekken.json ({error}). {_DOWNLOAD_AGAIN}") from None
    offset = file.config.default_num_special_tokens
    count = file.config.default_vocab_size - offset
    used = file.vocab[:count]
    if len(used) != count or any(token.rank != index for index, token in enumerate(used)):
        raise Inexact(
            f"its vocabulary does not begin with the ranks 0 to {count - 1}, as its config says. {_DOWNLOAD_AGAIN}"
        )
    special_tokens = _tekken_special_tokens(file)
    bos_token, eos_token = (token if token in special_tokens else None for token in ("<s>", "</s>"))
    settings = _Settings(file.config.pattern, special_tokens, bos_token, eos_token)
    return _byte_level_bpe(((token.token_bytes, token.rank + offset) for token in used), settings)


def _tekken_special_tokens(file: _TekkenFile) -> dict[str, int]:
    if file.special_tokens is not None:
        named = {token.token_str: token.rank for token in file.special_tokens}
    elif file.config.version in _EARLY_VERSIONS:
        named = {token: number for number, token in enumerate(_EARLY_SPECIAL_TOKENS)}
    else:
        raise Inexact(f"it lists no special tokens, as version {file.config.version} must. {_DOWNLOAD_AGAIN}")
    unnamed = range(len(named), file.config.default_num_special_tokens)
    return named | {f"<SPECIAL_{number}>": number for number in unnamed}


# The conversion that both share.


def _byte_level_bpe(ranks: Iterable[tuple[bytes, int]], settings: _Settings) -> Converted:
    tokens = _spelled(ranks)
    merges = merges_of({token: rank for rank, token in tokens.items()})
    # tiktoken looks a whole word up before it merges, which matters only for tokens that no merge forms.
    needs_lookup = any(len(token) > 1 and token not in merges for token in tokens.values())
    added = _special_tokens(settings, tokens)
    pre_tokenizers = _pre_tokenizers(settings.pattern)
    if needs_lookup:
        _refuse_special_words(settings)
    return Converted(
        tokens=tokens,
        added=added,
        merges=list(merges.values()),
        model_options={"ignore_merges": needs_lookup},
        normalizers=[{"type": "NFC"}] if settings.nfc else [],
        pre_tokenizers=pre_tokenizers,
        decoders=[_byte_level_step()],
        roles=_roles(settings),
        adds_bos=settings.bos_token is not None,
    )


def _spelled(ranks: Iterable[tuple[bytes, int]]) -> dict[int, str]:
    tokens: dict[int, str] = {}
    for token, rank in ranks:
        if rank in tokens:
            raise Inexact(f"two tokens have the rank {rank}. Give each its own")
        tokens[rank] = token.decode("latin-1").translate(_BYTE_SPELLINGS)
    spellings = set(tokens.values())
    for byte in range(256):
        if chr(byte).translate(_BYTE_SPELLINGS) not in spellings:
            raise Inexact(f"it has no token for the byte {byte:#04x}. Check that the file is whole")
    return tokens


def _special_tokens(settings: _Settings, tokens: dict[int, str]) -> dict[int, AddedToken]:
    added: dict[int, AddedToken] = {}
    for content, number in settings.special_tokens.items():
        if not content or number < 0:
            raise Inexact(f"the special token {content!r}, of id {number}, is empty or has a negative id. Correct it")
        if number in tokens or number in added:
            raise Inexact(f"the special token {content!r} has the id {number}, as another token does. Give it its own")
        added[number] = AddedToken(content)
    return added


def _roles(settings: _Settings) -> dict[str, str]:
    roles = {}
    for role, token in (("bos_token", settings.bos_token), ("eos_token", settings.eos_token)):
        if token is None:
            continue
        if token not in settings.special_tokens:
            raise Inexact(f"its {role} {token!r} is not among its special tokens. Add it there")
        roles[role] = token
    return roles


def _pre_tokenizers(pattern: str) -> list[Step]:
    if pattern == _GPT2_PATTERN:
        return [_byte_level_step(use_regex=True)]
    if pattern in _USUAL_PATTERNS:
        return [split_step(pattern), _byte_level_step()]
    regex = to_oniguruma(pattern)
    try:
        Regex(regex)
    except Exception as error:  # tokenizers raises plain Exception
        raise Inexact(f"its pattern does not compile ({error}). Correct it") from None
    return [split_step(regex, keep_unmatched=False), _byte_level_step()]  # tiktoken drops what no match covers


def _refuse_special_words(settings: _Settings) -> None:
    """The whole-word lookup of `tokenizers` would find a special token in text that must stay text."""
    split = pre_tokenizers.Split(Regex(to_oniguruma(settings.pattern)), "removed", invert=True)
    for content in settings.special_tokens:
        if [word for word, _ in split.pre_tokenize_str(content)] == [content]:
            raise Inexact(
                f"its pattern takes the special token {content!r} as one word, so text could not be told from it. "
                "Give that token a name that the pattern splits"
            )


def _byte_level_step(use_regex: bool = False) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


# The patterns and special tokens of well-known rank files, by the SHA-256 of the file.


def _numbered(first_id: int, names: list[str]) -> dict[str, int]:
    return {f"<|{name}|>": number for number, name in enumerate(names, first_id)}


def _reserved(purpose: str, start: int, stop: int) -> list[str]:
    return [f"{purpose}reserved_special_token_{number}" for number in range(start, stop)]


def _llama(pattern: str, first_id: int, names: list[str]) -> _Settings:
    special_tokens = _numbered(first_id, ["begin_of_text", "end_of_text", *names])
    return _Settings(pattern, special_tokens, bos_token="<|begin_of_text|>", eos_token="<|end_of_text|>")


_END = "<|endoftext|>"
_LLAMA3_NAMES = [
    *_reserved("", 0, 2),
    *("finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id"),
    *("python_tag", "image"),
    *_reserved("", 2, 246),
]
_LLAMA4_NAMES = [
    *("fim_prefix", "fim_middle", "fim_suffix", "header_start", "header_end", "eom", "eot", "step"),
    *_reserved("text_post_train_", 0, 6),
    *("python_start", "python_end", "finetune_right_pad"),
    *_reserved("text_post_train_", 8, 69),
    *("image_start", "image_end"),
    *_reserved("vision_", 0, 2),
    *("tile_x_separator", "tile_y_separator"),
    *_reserved("vision_", 2, 6),
    "image",
    *_reserved("vision_", 6, 7),
    "patch",
    *_reserved("vision_", 7, 1048),
    *_reserved("reasoning_", 0, 8),
    *("reasoning_thinking_start", "reasoning_thinking_end"),
    *_reserved("", 0, 904),
]
_QWEN_NAMES = ["endoftext", "im_start", "im_end", *(f"extra_{number}" for number in range(205))]
_CL100K_NAMES = ["endoftext", "fim_prefix", "fim_middle", "fim_suffix"]

# Meta's Tokenizer.encode cuts a text every 400,000 characters, and within a run of over 25,000 spaces or non-spaces.
# We give tiktoken's ids for the whole text.
_LLAMA3 = _llama(patterns.LLAMA3, 128_000, _LLAMA3_NAMES)
_LLAMA4 = _llama(patterns.O200K, 200_000, _LLAMA4_NAMES)
_QWEN = _Settings(patterns.QWEN, _numbered(151_643, _QWEN_NAMES), eos_token=_END, nfc=True)
_R50K_AND_P50K = _Settings(_GPT2_PATTERN, {_END: 50_256}, eos_token=_END)
# tiktoken's own pattern differs only in keeping a text's last newline with the spaces after it, which no token joins.
_CL100K = _Settings(patterns.LLAMA3, _numbered(100_257, _CL100K_NAMES) | {"<|endofprompt|>": 100_276}, eos_token=_END)
_O200K = _Settings(patterns.O200K, {_END: 199_999, "<|endofprompt|>": 200_018}, eos_token=_END)

_KNOWN_RANK_FILES = {
    "82e9d31979e92ab929cd544440f129d9ecd797b69e327f80f17e1c50d5551b55": _LLAMA3,
    "d0bdbaf59b0762c8c807617e2d8ea51420eb1b1de266df2495be755c8e0ed6ed": _LLAMA4,
    "b2b1b8dfb5cc5f024bafc373121c6aba3f66f9a5a0269e243470a1de16a33186": _QWEN,
    "306cd27f03c1a714eca7108e03d66b7dc042abe8c258b44c199a7ed9838dd930": _R50K_AND_P50K,
    "94b5ca7dff4d00767bc256fdd1b27e5b17361d7b8a5f968547f9f23eb70d2069": _R50K_AND_P50K,
    "223921b76ee99bde995b7ff738513eef100fb51d18c93597a113bcffe865b2a7": _CL100K,
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d": _O200K,
}
