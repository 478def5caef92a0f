"""Each shipped config from end to end, and what the manual's recipe for it promises."""

import gzip
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import zstandard
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import lmshard
from tests import vocabularies
from tests.inputs.servers import Server
from tests.support import ROOT, conversations, ids, jsonl, library_texts, questions, rows, run, write, write_jsonl

NEOX = "EleutherAI/pythia-70m"
IGNORED = -100


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def texts():
    return library_texts(3000)


def build(name, *arguments):
    """Run a config's commands, and open what `tokenize` wrote."""
    config = ROOT / f"configs/{name}.yaml"
    run("tokenize", "--config", config, *arguments)
    if "pack:" in config.read_text():
        run("pack", "--config", config)
    outs = re.findall(r"^ *out: (\S+)", config.read_text(), re.MULTILINE)
    for out in outs:
        run("verify", out)
    return lmshard.open(outs[0])


def recipe(name, **given):
    """Run the Python block of a config's recipe, and return its variables."""
    sections = (ROOT / "docs/recipes.md").read_text().split("\n## ")
    (section,) = (part for part in sections if f"--config configs/{name}.yaml" in part)
    (code,) = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    exec(code, names := {"lmshard": lmshard, **given})
    return names


def section_of(title):
    (section,) = (part for part in (ROOT / "docs/recipes.md").read_text().split("\n## ") if part.startswith(title))
    return section


def follow(section):
    """Run its commands and Python blocks in turn, and return its variables."""
    names = {"lmshard": lmshard}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", section, re.DOTALL):
        if language == "python":
            exec(code, names)
            continue
        for line in code.splitlines():
            command, _, target = line.partition(" > ")
            printed = run(*shlex.split(command, comments=True)[1:]).stdout
            if target:
                Path(target).write_text(printed)
    return names


def shapes(batch):
    return {name: values.shape for name, values in batch.items()}


def with_eos(tokenizer, texts):
    return [[*tokens, tokenizer.eos_token_id] for tokens in tokenizer(texts)["input_ids"]]


def assert_sampled(data, expected):
    """Each row of the input is in exactly one split, with the expected ids."""
    assert rows(data, "val")
    assert sorted(rows(data) + rows(data, "val")) == list(range(1, len(expected) + 1))
    for split in ("train", "val"):
        assert ids(data, split) == [expected[row - 1] for row in rows(data, split)]


def assert_windows(batch, documents, seq_len):
    """Each row, with its last target, is another window of the joined documents."""
    stream = np.concatenate(documents).tolist()
    windows = {tuple(stream[at : at + seq_len + 1]) for at in range(0, len(stream), seq_len)}
    served = {(*inputs, targets[-1]) for inputs, targets in zip(batch["input_ids"].tolist(), batch["targets"].tolist())}
    assert len(served) == len(batch["input_ids"])
    assert served <= windows
    assert (batch["targets"][:, :-1] == batch["input_ids"][:, 1:]).all()


def scored(loader):
    return [token for batch in loader for token in batch["targets"].ravel().tolist() if token != IGNORED]


def test_every_config_is_tested():
    for path in (ROOT / "configs").iterdir():
        assert f"test_{path.stem.replace('-', '_')}" in globals()


def test_fineweb_gpt2(tmp_path, texts):
    data = build("fineweb-gpt2", write_jsonl(tmp_path / "in.jsonl", texts))
    assert_sampled(data, with_eos(AutoTokenizer.from_pretrained(vocabularies.GPT2), texts))
    assert (data.dtype, rows(data)) == (np.uint16, sorted(rows(data)))
    assert len(data.tokens("val")) == pytest.approx(data.manifest["accounting"]["tokens"] / 100, rel=0.5)

    names = recipe("fineweb-gpt2")
    assert shapes(names["batch"]) == {"input_ids": (8, 1024), "targets": (8, 1024)}
    assert_windows(names["batch"], ids(data), 1024)
    assert names["loader"].position == 10 * 16 * 256 // 1024 + 10 * 8


def test_fineweb_edu_qwen3(tmp_path, texts):
    path = vocabularies.qwen(tmp_path / "tokenizer.json")  # a stand-in, given the real one's EOS
    write(tmp_path / "tokenizer_config.json", '{"eos_token": "<|im_end|>"}')
    data = build("fineweb-edu-qwen3", write_jsonl(tmp_path / "in.jsonl", texts), "--tokenizer", path)
    reference = Tokenizer.from_file(str(path))
    assert_sampled(data, [reference.encode(text + "<|endoftext|>").ids for text in texts])
    assert data.dtype == np.uint32
    assert rows(data) != sorted(rows(data))
    packed = lmshard.open("out/fineweb-edu-qwen3-32k")
    for split in ("train", "val"):
        assert sorted(ids(packed, split)) == sorted(ids(data, split))

    batch = recipe("fineweb-edu-qwen3")["batch"]
    edges = batch["cu_seq_lens_q"].numpy()
    batch = {name: batch[name].numpy() for name in ("input_ids", "labels", "position_ids")}
    assert shapes(batch) == dict.fromkeys(["input_ids", "labels", "position_ids"], (1, 32768))
    assert (edges[0], edges[-1]) == (0, 32768)
    segments = list(zip(*(np.split(batch[name][0], edges[1:-1]) for name in ("input_ids", "labels", "position_ids"))))
    if (segments[-1][1] == IGNORED).all():  # padding
        segments.pop()
    assert len(segments) > 1
    documents = ids(data)
    for tokens, labels, positions in segments:
        assert tokens.tolist() in documents
        assert labels.tolist() == [IGNORED, *tokens[1:]]
        assert positions.tolist() == list(range(len(tokens)))


def test_dolma_olmo(tmp_path, texts):
    with Server() as server:
        server.files = {f"/{n}.json.gz": gzip.compress(jsonl(texts[n::3])) for n in range(3)}
        write(tmp_path / "dolma-v1_7.txt", "\n".join(server.url + path for path in server.files))
        write(tmp_path / "dolma-held-out.txt", f"{server.url}/2.json.gz")
        data = build("dolma-olmo", "--tokenizer", NEOX)  # a stand-in
    reference = AutoTokenizer.from_pretrained(NEOX)
    train, val = with_eos(reference, texts[0::3] + texts[1::3]), with_eos(reference, texts[2::3])
    assert ids(data, "val") == val
    assert sorted(ids(data)) == sorted(train)
    assert len({document.source for document in data.documents()[:50]}) == 2  # shuffled across the files

    names = recipe("dolma-olmo")
    batch = names["batch"]
    assert shapes(batch) == {"input_ids": (4, 1024), "targets": (4, 1024), "text": (4,)}
    assert_windows(batch, ids(data), 1024)
    assert batch["text"].tolist() == [reference.decode(row) for row in batch["input_ids"].tolist()]
    assert scored(names["held_out"]) == np.concatenate(val)[1:].tolist()


def test_slimpajama(tmp_path, texts):
    for n, folder in enumerate(["train/chunk1", "train/chunk2", "validation/chunk1"]):
        write(tmp_path / f"SlimPajama-627B/{folder}/example_0.jsonl.zst", zstandard.compress(jsonl(texts[n::3])))
    data, reference = build("slimpajama"), AutoTokenizer.from_pretrained(NEOX)
    train, val = with_eos(reference, texts[0::3] + texts[1::3]), with_eos(reference, texts[2::3])
    assert (ids(data), ids(data, "val")) == (train, val)

    names = recipe("slimpajama")
    assert shapes(names["batch"]) == {"input_ids": (8, 2048), "targets": (8, 2048)}
    assert names["scored"] == sum(map(len, val)) - 1
    assert scored(names["val"]) == np.concatenate(val)[1:].tolist()
    resumed = lmshard.Loader(data, seq_len=2048, epochs=2, rank=1, world_size=3)
    resumed.load_state_dict(names["state"])
    assert resumed.position == names["train"].position >= 2 * ((sum(map(len, train)) - 1) // 2048)
    assert list(resumed) == []


def test_ultrachat_sft(tmp_path):
    chats = [record["messages"] for record in conversations(100)]
    data = build("ultrachat-sft", write_jsonl(tmp_path / "in.jsonl", [{"messages": chat} for chat in chats]))
    reference = AutoTokenizer.from_pretrained(vocabularies.SMOL)
    expected = [reference.apply_chat_template(chat, return_dict=True)["input_ids"] for chat in chats]
    assert_sampled(data, expected)

    def replica(rank):
        names = recipe("ultrachat-sft", data_parallel_rank=rank, data_parallel_size=2)
        return [names["batch"], *names["loader"]]

    first, seen = replica(0), []
    assert [batch["input_ids"].tolist() for batch in replica(0)] == [batch["input_ids"].tolist() for batch in first]
    for batch in first + replica(1):
        assert shapes(batch) == dict.fromkeys(["input_ids", "attention_mask", "labels"], (4, 2048))
        for tokens, attended, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"]):
            length, trained = attended.sum(), labels != IGNORED
            assert attended[:length].all()
            assert not trained[length:].any()
            seen.append(number := expected.index(tokens[:length].tolist()))
            answers = [turn["content"] + "<|im_end|>" for turn in chats[number] if turn["role"] == "assistant"]
            assert (labels[trained] == tokens[trained]).all()
            assert reference.decode(labels[trained].tolist()) == "".join(answers)
    assert len(set(seen)) == len(seen) == len(rows(data)) // 8 * 8
    assert {number + 1 for number in seen} <= set(rows(data))


def test_a_loss_spike_and_an_anneal(tmp_path, texts):
    for number, folder in enumerate(["crawl", "repos", "new-crawl", "proofs"]):
        write_jsonl(tmp_path / folder / "a.jsonl", texts[number::4])
    with pytest.warns(lmshard.LmshardWarning) as caught:
        names = follow(section_of("A loss spike and an anneal"))
    assert "math joins" in str(caught[-1].message)

    unbroken = lmshard.Loader({"web": 0.8, "code": 0.2}, seq_len=256, batch_size=4)
    with pytest.warns(lmshard.LmshardWarning, match="served as it was"):
        unbroken.load_state_dict(json.loads((tmp_path / "state-10.json").read_text()))
    before = [next(unbroken) for _ in range(30)]
    assert (names["again"][2]["targets"][0, :-1] == IGNORED).all()
    for batch, expected in zip(names["again"], before[10:], strict=True):
        assert ((batch["targets"] == expected["targets"]) | (batch["targets"] == IGNORED)).all()
    windows = [tuple(row) for batch in before + names["anneal"] for row in batch["input_ids"].tolist()]
    assert len(set(windows)) == len(windows)


def test_a_leaked_benchmark_and_a_bad_site(tmp_path, texts):
    asked = [f"Which {thing} did the ferryman of Zanzibar carry across on market day?" for thing in ("goat", "loom")]
    unseen = "How many moons can be seen from the tallest lighthouse in Patagonia in winter?"
    write_jsonl(tmp_path / "benchmark.jsonl", [{"question": text, "choices": ["a", "b"]} for text in (*asked, unseen)])
    bad = [f"Quiz: {text} Answer below." for text in asked] + [f"Visit www.spam.example/{n} now" for n in range(9)]
    write_jsonl(tmp_path / "crawl/a.jsonl", bad + texts[:600])
    run("tokenize", "crawl", "-o", "web")
    loader = lmshard.Loader("web", seq_len=256, batch_size=4, epochs=1)
    loader.seek(20 * 4)
    write(tmp_path / "state.json", json.dumps(loader.state_dict()))
    with pytest.warns(lmshard.LmshardWarning):
        after = list(follow((ROOT / "docs/find.md").read_text())["loader"])
    report = json.loads(Path("leaked.jsonl.report.json").read_text())
    assert [record["row"] for record in report["records"] if record["state"] == "found"] == [1, 2]
    assert sorted(json.loads(line)["row"] for line in Path("bad.jsonl").read_text().splitlines()) == [*range(1, 12)]

    data = lmshard.open("web")
    unbroken = list(lmshard.Loader(data, seq_len=256, batch_size=4, epochs=1))[20:]
    for batch, expected in zip(after, unbroken, strict=True):
        assert ((batch["targets"] == expected["targets"]) | (batch["targets"] == IGNORED)).all()
    for word in ("Zanzibar", "spam.example"):
        assert word in data.decode(scored(unbroken))
        assert word not in data.decode(scored(after))


def test_mmlu(tmp_path):
    records = questions(50)
    data = build("mmlu", write_jsonl(tmp_path / "in.jsonl", records))
    reference, expected = AutoTokenizer.from_pretrained(vocabularies.GPT2), []
    for record in records:
        choices = "".join(f"{letter}) {choice}\n" for letter, choice in zip("ABCDE", record["choices"]))
        expected.append(
            reference.encode(f"Question: {record['question']}\n{choices}Answer: {'ABCDE'[record['answer']]}")
        )
    assert (data.splits, ids(data, "val")) == (["val"], expected)

    names = recipe("mmlu")  # it leaves the last step: two questions, and six rows of filling
    assert names["batch"]["input_ids"].shape == (8, 1024)
    assert names["answers"].tolist() == [tokens[-1] for tokens in expected[48:]]
    assert names["subjects"].tolist() == [record["subject"] for record in records[48:]]
    for row, position, tokens in zip(names["batch"]["input_ids"], names["batch"]["answer_position"], expected[48:]):
        assert row[: position + 1].tolist() == tokens[:-1]
