"""The tokens under a range of characters, as their sizes give them, against the reference tokenizer's offsets."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from lmshard.encode.chat.tokens import Aligner
from lmshard.tokenizer.engine import Engine
from lmshard.tokenizer.sentencepiece import convert_sentencepiece
from tests.vocabularies import awkward_texts, train_sentencepiece

REPLACE = norm.Replace(" ", "▁")
FORMS = {
    "Llama 2": (norm.Sequence([norm.Prepend("▁"), REPLACE]), None),
    "Gemma": (REPLACE, pre.Split(" ", "merged_with_previous")),
    "Metaspace, first": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "Metaspace, always": (None, pre.Metaspace(prepend_scheme="always", split=False)),
    "Metaspace, never": (None, pre.Metaspace(prepend_scheme="never")),
    "Metaspace, split": (norm.NFC(), pre.Metaspace(prepend_scheme="always")),
}
ADDED = ["<end>", "<end>>", "[INST]", "<a▁b>", "\n\n"]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    model = train_sentencepiece(tmp_path_factory.mktemp("sp") / "t.model", byte_fallback=True)
    return convert_sentencepiece(model).to_json()


def with_steps(source, normalizer, pre_tokenizer, **flags):
    tokenizer = Tokenizer.from_str(source)
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.add_tokens([AddedToken(text, special=text == "<end>", **{"normalized": False} | flags) for text in ADDED])
    return tokenizer.to_str()


def share_by_sizes(source, parse_special=True, count=200):
    """Of the texts, those that did not need the reference. Every answer is checked."""
    engine, rng = Engine(source, parse_special, fast=False), random.Random(0)
    texts = awkward_texts(count, [*ADDED, *ADDED, "</s>"])
    spans = []
    for text in texts:
        edges = sorted(rng.sample(range(len(text) + 1), min(len(text) + 1, 8)))
        spans.append(list(zip(edges[::2], edges[1::2])))
    found = Aligner(engine).by_sizes(texts, engine.encode(texts), spans)
    for text, its_spans, ranges in zip(texts, spans, found):
        offsets = engine.reference.encode(text).offsets
        for (start, end), tokens in zip(its_spans, ranges or ()):
            under = [index for index, (first, stop) in enumerate(offsets) if first < end and start < stop]
            assert list(range(*tokens)) == under, (text, start, end)
    return sum(ranges is not None for ranges in found) / count


@pytest.mark.parametrize("parse_special", [True, False])
@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_sentencepiece(sentencepiece, form, normalized, parse_special):
    assert share_by_sizes(with_steps(sentencepiece, *FORMS[form], normalized=normalized), parse_special) > 0.6


@pytest.mark.parametrize("normalizer", [None, norm.NFC()])
def test_byte_level(tiny, normalizer):
    assert share_by_sizes(with_steps(tiny.read_text(), normalizer, pre.ByteLevel(add_prefix_space=False))) > 0.6


@pytest.mark.parametrize("form", FORMS)
def test_what_sizes_cannot_tell_is_left_to_the_reference(sentencepiece, form):
    for flag in ("lstrip", "rstrip", "single_word"):
        share_by_sizes(with_steps(sentencepiece, *FORMS[form], **{flag: True}))
    for unknown in ("<unk>", None):  # characters that the vocabulary lacks become one token, or none
        source = json.loads(with_steps(sentencepiece, *FORMS[form]))
        source["model"] |= {"byte_fallback": False, "unk_token": unknown}
        assert 0 < share_by_sizes(json.dumps(source)) < 0.6
