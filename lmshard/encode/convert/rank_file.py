"""tiktoken's rank file: a token in base64 and its rank, on each line."""

import hashlib
from base64 import b64decode
from pathlib import Path

import msgspec

from lmshard.encode.convert.byte_level import RankSettings, byte_level
from lmshard.encode.convert.converted import Converted, Inexact
from lmshard.encode.convert.known import KNOWN_RANK_FILES


def settings_file(rank_file: Path) -> Path:
    return rank_file.with_name(f"{rank_file.name}.json")


def convert_rank_file(path: Path) -> Converted:
    lines = path.read_bytes().splitlines()
    ranks = [_token_and_rank(line, number) for number, line in enumerate(lines, 1) if line.strip()]
    if settings_file(path).is_file():
        return byte_level(ranks, _read_settings(path, ranks))
    digest = hashlib.sha256(b"".join(line + b"\n" for line in lines if line))  # whatever ends its lines
    if known := KNOWN_RANK_FILES.get(digest.hexdigest()):
        return byte_level(ranks, known)
    raise Inexact(
        "a rank file holds no pattern or special tokens, and this is not one that lmshard knows. "
        + _how_to_write_settings(path, ranks)
    )


def _token_and_rank(line: bytes, number: int) -> tuple[bytes, int]:
    try:
        token, rank = line.split()
        if rank.isdigit():
            return b64decode(token), int(rank)
    except ValueError:
        pass
    raise Inexact(f"line {number} is not a token in base64 and its rank. Check that the file is whole")


def _read_settings(path: Path, ranks: list[tuple[bytes, int]]) -> RankSettings:
    try:
        return msgspec.json.decode(settings_file(path).read_text(encoding="utf-8-sig"), type=RankSettings)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Inexact(f"its settings are not valid ({error}). {_how_to_write_settings(path, ranks)}") from None


def _how_to_write_settings(path: Path, ranks: list[tuple[bytes, int]]) -> str:
    next_id = max(rank for _, rank in ranks) + 1
    return (
        f"Write those of its tiktoken.Encoding to {settings_file(path)}, in the form "
        f'{{"pattern": "...", "special_tokens": {{"<|endoftext|>": {next_id}}}, "eos_token": "<|endoftext|>"}}'
    )
