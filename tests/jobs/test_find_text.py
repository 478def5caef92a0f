"""find --text gives the documents that decoding every one and searching that does."""

import random
from itertools import pairwise

import numpy as np
import pytest
from tokenizers import Tokenizer

from lmshard.jobs.find import documents
from lmshard.jobs.find.decoder import BatchDecoder
from tests import vocabularies
from tests.jobs.finding import SCRIPTS, TOKENIZERS, holders, mixed_texts, search, train, whole_documents
from tests.support import Tokenize, conversations, pack, real, run, write_jsonl

WORST = ["e", " the", "    ", " ", "\n", "\ufffd", "</s>", "<|endoftext|>"]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder, built = tmp_path_factory.mktemp("text"), {}
    source = write_jsonl(folder / "a.jsonl", mixed_texts(120))

    def build(name):
        if name not in built:
            tokenize = Tokenize(folder, train(name, folder / f"{name}.json"))
            built[name] = tokenize(source, "--shard-tokens", "4k", "--val-tokens", "1k", out=folder / name)
        return built[name]

    return build


def strings(data, count=60):
    """Cut from decoded documents at any character, with their starts and ends among them."""
    rng, decoded = random.Random(0), [data.decode(ids) for _, ids in whole_documents(data)]
    chosen = [*WORST, *(script[1:4] for script in SCRIPTS)]
    for text in rng.choices(decoded, k=count):
        length = rng.choice([1, 2, 5, 12, 40, 150])
        start = rng.choice([0, max(0, len(text) - length), rng.randrange(len(text)), rng.randrange(len(text))])
        chosen.append(text[start : start + length])
    chosen += [before[-6:] + after[:6] for before, after in pairwise(decoded[:6])]  # in no one document
    return list(dict.fromkeys(chosen))


def assert_exact(data, out, texts, expected=None, **options):
    expected = holders(data, texts) if expected is None else expected
    findings, hits = search(data, out, text=texts, **options)
    assert {key: hit["texts"] for key, hit in hits.items()} == expected
    assert findings["hits"] == len(expected)
    assert [text["hits"] for text in findings["texts"]] == [
        sum(number in held for held in expected.values()) for number in range(1, len(texts) + 1)
    ]


@pytest.mark.parametrize("name", TOKENIZERS)
def test_any_string_with_any_tokenizer(build, tmp_path, name):
    data = build(name)
    assert_exact(data, tmp_path / "many", strings(data), task_tokens=5000)
    assert_exact(data, tmp_path / "few", WORST)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_the_table_decodes_any_ids_as_the_decoder_does(build, name):
    assert_decodes_alike(build(name).tokenizer, is_fast=name != "end-of-word")


@pytest.mark.slow
@pytest.mark.parametrize("name", [vocabularies.GPT2, "EleutherAI/pythia-70m", "FacebookAI/xlm-roberta-base", "llama"])
def test_real_tokenizers_have_the_fast_path(name):
    from huggingface_hub import hf_hub_download

    path = (
        real("tokenizers/llama_sp_bpe.tokenizer.json") if name == "llama" else hf_hub_download(name, "tokenizer.json")
    )
    assert_decodes_alike(Tokenizer.from_file(str(path)), is_fast=True)


def assert_decodes_alike(tokenizer, is_fast):
    size, rng = tokenizer.get_vocab_size(), np.random.default_rng(1)
    decoder = BatchDecoder(tokenizer, size)
    assert decoder.is_fast == is_fast
    texts = [np.array(tokenizer.encode(text).ids) for text in mixed_texts(120)]
    cut = [ids[rng.integers(len(ids)) :][:20] for ids in texts * 5]  # which splits characters
    added = [np.array([token, 300, token]) for token in tokenizer.get_added_tokens_decoder()]
    cases = [*texts, *cut, *added, *rng.integers(size, size=(500, 3)), *rng.integers(400, size=(500, 3))]
    decoded = decoder.decode(np.concatenate(cases).astype(np.uint32), np.cumsum([0, *map(len, cases)]))
    assert decoded == [tokenizer.decode(ids.tolist(), skip_special_tokens=False) for ids in cases]


@pytest.mark.parametrize("name", ["byte-level", "byte-fallback"])
@pytest.mark.parametrize(
    "flags", [("best-fit",), ("concat",), ("greedy",), ("pad",), ("best-fit", "--overlong", "truncate")], ids=" ".join
)
def test_a_match_across_the_cuts_of_packing(build, tmp_path, monkeypatch, name, flags):
    monkeypatch.setattr(documents, "_ENTRIES_AT_ONCE", 50)
    monkeypatch.setattr(documents, "_BATCH_TOKENS", 500)
    data = build(name)
    packed = pack(data, tmp_path / "packed", "--seq-len", 23, "--shard-tokens", "5k", "--strategy", *flags)
    texts = strings(data)
    expected = holders(packed if "truncate" in flags else data, texts)
    assert_exact(packed, tmp_path / "hits", texts, expected, task_tokens=3001)


def test_an_appended_dataset_and_its_appended_pack(tokenize, tmp_path):
    texts = mixed_texts(120)
    old = tokenize(write_jsonl(tmp_path / "old.jsonl", texts[:70]), "--shuffle")
    pack(old, tmp_path / "packed", "--seq-len", 50, "--strategy", "concat")
    data = tokenize(write_jsonl(tmp_path / "new.jsonl", texts[70:]), "--append", out=old.path)
    wanted = strings(data)
    assert_exact(data, tmp_path / "a", wanted)
    assert_exact(pack(data, tmp_path / "packed", "--append"), tmp_path / "b", wanted, holders(data, wanted))


def test_a_conversation_with_a_document_for_each_turn_is_listed_once(tokenize, tmp_path):
    source = write_jsonl(tmp_path / "chat.jsonl", conversations(25))
    data = tokenize(source, "--chat-template", vocabularies.unjoinable_template(tmp_path), "--per-turn", "--shuffle")
    assert data.manifest["accounting"]["extra_documents"]
    texts = strings(data)
    expected = holders(data, texts)
    assert_exact(data, tmp_path / "hits", texts, expected, task_tokens=4000)
    for strategy in ("concat", "best-fit"):
        packed = pack(data, tmp_path / strategy, "--seq-len", 40, "--strategy", strategy, "--overlong", "split")
        assert_exact(packed, tmp_path / f"{strategy}.jsonl", texts, expected, task_tokens=4000)
    assert "does not say which turn" in run("find", packed.path, "--text", "a").stderr


def test_what_cannot_be_found_or_is_slow_gets_a_word(build):
    assert "pass --text 'hello, world'" in run("find", build("wordpiece").path, "--text", "Hello,  World").stderr
    assert "pass --text 'fine'" in run("find", build("unigram").path, "--text", "ﬁne").stderr
    assert "(BPEDecoder) has no fast path" in run("find", build("end-of-word").path, "--text", "a").stderr
    for name in ("byte-level", "byte-fallback", "unigram", "wordpiece"):
        assert "warning" not in run("find", build(name).path, "--text", " the", "--text", "eturn ").stderr
