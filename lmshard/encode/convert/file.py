"""Convert a file of any form, with what a tokenizer_config.json beside it adds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from lmshard.encode.convert.converted import AddedToken, Converted, Inexact
from lmshard.encode.convert.forms import Form
from lmshard.encode.convert.rank_file import convert_rank_file
from lmshard.encode.convert.sentencepiece import convert_sentencepiece
from lmshard.encode.convert.tekken import convert_tekken
from lmshard.encode.description import Description, config_beside, describe
from lmshard.errors import LmshardError, brief

ADDED_TOKENS_FILE = "added_tokens.json"  # what transformers wrote before `added_tokens_decoder`
_CONVERTERS = {
    Form.RANK_FILE: convert_rank_file,
    Form.TEKKEN: convert_tekken,
    Form.SENTENCEPIECE: convert_sentencepiece,
}


def describe_converted(path: Path, form: Form) -> Description:
    """Raises Inexact."""
    if form is Form.PICKLE:
        raise Inexact(
            "it is a pickle, which can run any code as it loads. Save the tokenizer as a rank file; "
            "docs/tokenizers.md has the lines for nanochat's"
        )
    converted = _CONVERTERS[form](path)
    try:
        config = config_beside(path)
        added = _added_tokens(path, config)
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        raise Inexact(f"a config file beside it is not valid ({brief(error)}). Correct or remove that") from None
    converted = _with_added(converted, added)
    roles = converted.roles | _named_roles(config, converted)
    adds_bos = config.get("add_bos_token")
    converted = replace(converted, roles=roles, adds_bos=converted.adds_bos if adds_bos is None else bool(adds_bos))
    return describe(converted.to_json(), config | roles)


def refused(path: Path, refusal: Inexact) -> LmshardError:
    return LmshardError(f"Cannot use the tokenizer {path}: {refusal}.")


def _added_tokens(path: Path, config: dict[str, Any]) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in config:
        return msgspec.convert(config["added_tokens_decoder"], dict[int, AddedToken], str_keys=True)
    if (file := path.with_name(ADDED_TOKENS_FILE)).is_file():
        ids = msgspec.json.decode(file.read_bytes(), type=dict[str, int])
        special = {_content(value) for value in [*config.values(), *(config.get("additional_special_tokens") or [])]}
        return {number: AddedToken(content, special=content in special) for content, number in ids.items()}
    return {}


def _with_added(converted: Converted, tokens: dict[int, AddedToken]) -> Converted:
    """A config may add tokens, rename special ones, and call an ordinary one special."""
    added = dict(converted.added)
    for number, token in tokens.items():
        ordinary = converted.tokens.get(number)
        if ordinary is not None and ordinary != token.content:
            raise Inexact(
                f"the config beside it gives the id {number} to {token.content!r}, which the file gives to "
                f"{ordinary!r}. To use the file alone, copy it to a folder of its own"
            )
        if number in added:
            added[number] = AddedToken(token.content)
        elif ordinary is None or token.special:
            added[number] = token
    return replace(converted, added=added)


def _named_roles(config: dict[str, Any], converted: Converted) -> dict[str, str]:
    known = {*converted.tokens.values(), *(token.content for token in converted.added.values())}
    named = {role: _content(value) for role, value in config.items() if role.endswith("_token")}
    return {role: token for role, token in named.items() if token in known}


def _content(value: Any) -> str:
    """A config names a token by a string, or by an object. Empty for any other value."""
    content = value.get("content") if isinstance(value, dict) else value
    return content if isinstance(content, str) else ""
