"""The patterns by which the usual tokenizers split a text into words, and a tokenizer's steps as plain data."""

import json
from typing import Any

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

LLAMA3 = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])
QWEN = "|".join([_CONTRACTION, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES])
QWEN35 = "|".join([_CONTRACTION, _LEAD + r"[\p{L}\p{M}]+", r"\p{N}", r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*", _SPACES])
_CASED_WORDS = [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"]
O200K = "|".join([*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _SYMBOLS + r"[\r\n/]*", _SPACES])
TEKKEN = "|".join([*_CASED_WORDS, r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES])
DEEPSEEK = (  # three splits, one after another
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)


def steps_of(component: Any) -> list[dict[str, Any]]:
    """The steps of a normalizer or a pre-tokenizer, in order, as tokenizer.json has them."""
    return [] if component is None else _flattened(json.loads(component.__getstate__()))


def _flattened(step: dict[str, Any]) -> list[dict[str, Any]]:
    if step["type"] != "Sequence":
        return [step]
    return [inner for each in step.get("normalizers", step.get("pretokenizers", [])) for inner in _flattened(each)]
