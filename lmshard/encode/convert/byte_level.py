"""A tiktoken encoding, which is what a rank file and a tekken.json both hold, as byte-level BPE."""

from collections.abc import Iterable

from msgspec import Struct

from lmshard.encode import patterns
from lmshard.encode.convert.converted import AddedToken, Converted, Inexact, Step, split_step
from lmshard.encode.convert.dialect import translated
from lmshard.encode.convert.merges import merges_of

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
# These match every character, and mean the same in both dialects.
_USUAL_PATTERNS = (patterns.LLAMA3, patterns.QWEN, patterns.QWEN35, patterns.O200K, patterns.TEKKEN)
# A printable byte is spelled as itself. The others take the code points from 256 on.
_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_RESPELLED = {byte: 256 + place for place, byte in enumerate(sorted(set(range(256)) - _PRINTABLE))}


class RankSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """All that an encoding has beyond its ranks."""

    pattern: str
    special_tokens: dict[str, int]
    bos_token: str | None = None
    eos_token: str | None = None
    nfc: bool = False


def byte_level(ranks: Iterable[tuple[bytes, int]], settings: RankSettings) -> Converted:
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
        tokens[rank] = token.decode("latin-1").translate(_RESPELLED)
    spellings = set(tokens.values())
    for byte in range(256):
        if chr(byte).translate(_RESPELLED) not in spellings:
            raise Inexact(f"it has no token for the byte {byte:#04x}. Check that the file is whole")
    return tokens


def _special_tokens(settings: RankSettings, tokens: dict[int, str]) -> dict[int, AddedToken]:
    added: dict[int, AddedToken] = {}
    for content, number in settings.special_tokens.items():
        if not content or number < 0:
            raise Inexact(f"the special token {content!r}, of id {number}, is empty or has a negative id. Correct it")
        if number in tokens or number in added:
            raise Inexact(f"the special token {content!r} has the id {number}, as another token does. Give it its own")
        added[number] = AddedToken(content)
    return added


def _roles(settings: RankSettings) -> dict[str, str]:
    roles = {}
    for role, token in (("bos_token", settings.bos_token), ("eos_token", settings.eos_token)):
        if token is None:
            continue
        if token not in settings.special_tokens:
            raise Inexact(f"its {role} {token!r} is not among its special tokens. Add it there")
        roles[role] = token
    return roles


def _pre_tokenizers(pattern: str) -> list[Step]:
    from tokenizers import Regex

    if pattern == GPT2_PATTERN:
        return [_byte_level_step(use_regex=True)]
    if pattern in _USUAL_PATTERNS:
        return [split_step(pattern), _byte_level_step()]
    regex = translated(pattern)
    try:
        Regex(regex)
    except Exception as error:  # tokenizers raises plain Exception
        raise Inexact(f"its pattern does not compile ({error}). Correct it") from None
    return [split_step(regex, keep_unmatched=False), _byte_level_step()]  # tiktoken drops what no match covers


def _refuse_special_words(settings: RankSettings) -> None:
    """The whole-word lookup of `tokenizers` would find a special token in text that must stay text."""
    from tokenizers import Regex, pre_tokenizers

    split = pre_tokenizers.Split(Regex(translated(settings.pattern)), "removed", invert=True)
    for content in settings.special_tokens:
        if [word for word, _ in split.pre_tokenize_str(content)] == [content]:
            raise Inexact(
                f"its pattern takes the special token {content!r} as one word, so text could not be told from it. "
                "Give that token a name that the pattern splits"
            )


def _byte_level_step(use_regex: bool = False) -> Step:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}
