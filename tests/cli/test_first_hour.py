"""What a new user tries first, and the slips that they make."""

import json
import pickle
import re
import shutil

import numpy as np
import pytest

import lmshard
from lmshard.format.manifest import manifest_checksum
from tests.support import counting, pack, run, run_json, write, write_jsonl


def plan_of(data, **stage):
    return {"sources": {"a": str(data.path)}, "stages": [{"tokens": 99, "seq_len": 8, "global_batch_size": 2} | stage]}


def test_show_alone_gives_the_start_of_a_few_documents(tokenize, tmp_path, texts):
    long = "\x1b[2J" + "".join(texts)
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", [long, "second", "third", "fourth"]), "--val-tokens", 0)
    shown = run("show", data.path).stdout
    assert len(shown) < 3000
    assert [word in shown for word in ("second", "third", "fourth", "\x1b")] == [True, True, False, False]
    assert f"{len(data.documents()[0].tokens):,} tokens" in shown
    assert [each["row"] for each in run_json("show", data.path)["documents"]] == [1, 2, 3]
    assert texts[-1] in run("show", data.path, "--doc", 0).stdout  # which is piped
    assert "--step 0" in run("show", data.path, "--seq-len", 8, code=2).stderr


def test_tokenize_ends_with_its_first_document_and_the_next_step(tokenize, tmp_path, corpus):
    tokenize(write_jsonl(tmp_path / "a.jsonl", ["é\x1b\nb"]), "--val-tokens", 0)
    assert r"'é\x1b\nb<|endoftext|>'" in tokenize.result.stdout.splitlines()[-2]
    tokenize(corpus, out=tmp_path / "it's")
    assert next(eval(tokenize.result.stdout.rpartition("in Python ")[2]))["input_ids"].shape == (1, 1024)


def test_objects_say_what_they_are(dataset, tmp_path):
    plan, document = lmshard.Plan(plan_of(dataset)), dataset.documents()[0]
    bare = lmshard.open(counting(tmp_path / "bare", 1234))
    expected = {
        f"{len(dataset.documents()):,} documents": dataset,
        "1,234 train tokens": bare,
        f"{len(dataset.tokens()):,}": dataset.tokens(),
        f"{len(dataset.documents()):,} train documents": dataset.documents(),
        f"row {document.row},": document,
        "7 steps, 112 tokens": plan,
        "step 0 of 7": lmshard.Loader(plan),
        "3 x 16 for rank 1 of 2": lmshard.Loader(dataset, 16, 3, rank=1, world_size=2),
    }
    assert [words for words, each in expected.items() if words not in repr(each) or len(repr(each)) > 400] == []


def test_text_and_vocab_size(dataset, texts):
    document = dataset.documents()[5]
    assert document.text == pickle.loads(pickle.dumps(document)).text == texts[document.row - 1] + "<|endoftext|>"
    assert dataset.vocab_size == dataset.tokenizer.get_vocab_size()


def test_decode_takes_a_batch_and_passes_over_ignored_targets(chat_dataset):
    data = chat_dataset
    targets = next(lmshard.Loader(data, 256, 3))["targets"]
    expected = [data.decode(row[row >= 0]) for row in targets]
    assert (targets == -100).any()
    assert data.decode(targets) == data.decode(targets.tolist()) == data.decode(list(targets)) == expected
    assert data.decode([targets[0], []]) == [expected[0], ""]
    assert data.decode([]) == data.decode(np.array([-100])) == ""


def test_a_mistyped_path_gets_the_right_one(tokenize, tmp_path, corpus, dataset):
    assert f"Did you mean {corpus}?" in tokenize.error(corpus.with_name("corpsu.jsonl"))
    assert f"Did you mean {tokenize.tokenizer}?" in tokenize.error(corpus, "--tokenizer", f"{tokenize.tokenizer}n")
    assert f"Did you mean {dataset.path}?" in run("inspect", f"{dataset.path}x", code=1).stderr


def test_a_limit_below_the_first_document(tokenize, tmp_path, texts):
    source = write_jsonl(tmp_path / "a.jsonl", [texts[0], "".join(texts)])
    length = len(tokenize(source, "--val-tokens", 0).documents()[0].tokens)
    for flags in ((), ("--dry-run",)):
        error = tokenize.error(source, "--max-tokens", length - 1, *flags)
        assert f"The first document has {length:,} tokens, more than --max-tokens {length - 1}" in error
    flags = ("--tokenizer", tokenize.tokenizer, "--max-tokens", length, "--dry-run")
    assert "in 1 document\n" in run("tokenize", source, "-o", tmp_path / "new", *flags).stdout


def test_the_next_step_fits_a_small_dataset_and_a_taken_name(tokenize, tmp_path, monkeypatch):
    tokenize(write_jsonl(tmp_path / "a.jsonl", ["a few words"]), "--val-tokens", 0)
    assert next(eval(tokenize.result.stdout.rpartition("in Python ")[2]))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "packed").mkdir()
    tokenize(write_jsonl(tmp_path / "b.jsonl", [{"prompt": "a", "completion": " b"}]), "--val-tokens", 0)
    assert "-o packed2 " in tokenize.result.stdout


def test_decode_takes_one_id_and_refuses_what_is_none(dataset):
    assert dataset.decode(70) == dataset.decode(np.array(70)) == dataset.decode([70, dataset.vocab_size]) != ""
    for given, words in (
        ([[70], [-1, 70]], "and no -1"),
        (next(lmshard.Loader(dataset, 8)), "input_ids"),
        *((each, "whole numbers") for each in ("text", [0.5], None, [10**30])),
    ):
        with pytest.raises(lmshard.LmshardError, match=words):
            dataset.decode(given)


def test_a_wrong_keyword_gets_the_right_one(dataset, tmp_path):
    for name, words in (("seq_length", "mean 'seq_len'"), ("device", "torch.Loader"), ("num_workers", "Leave it")):
        with pytest.raises(TypeError, match=rf"^Loader\(\).*{words}"):
            lmshard.Loader(dataset, **{name: 8})
    with pytest.raises(TypeError, match="Pass eos=False"):
        lmshard.tokenize(["a text"], tmp_path / "out", no_eos=True)


def test_show_of_a_manifest_a_missing_split_and_pieces(tokenize, tmp_path):
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", ["one", "two"]), "--val-tokens", 0)
    assert "Name the folder" in run("show", data.path / "manifest.json", code=1).stderr
    assert "has no val split" in run("show", data.path, "--split", "val", code=1).stderr
    packed = pack(data, tmp_path / "rows", "--seq-len", 64)
    assert "2 of 2 train pieces" in run("show", packed.path).stdout
    assert f"{len(data.tokens())} train tokens in 2 pieces" in repr(packed)


def test_the_readers_messages_name_flags_on_the_command_line_and_keywords_in_python(dataset, tmp_path):
    packed = pack(dataset, tmp_path / "seq_len", "--seq-len", 64)
    for data, flags, words in (
        (dataset, "", "Pass --seq-len"),
        (dataset, "--seq-len 900000", "shorter --seq-len"),
        (packed, "--seq-len 8", f"{packed.path} is packed in rows of 64, which are never cut to 8. Leave --seq-len"),
        (packed, "--rank 3", "--world-size 1, since ranks count from 0. Pass the run's --rank and --world-size."),
        (packed, "--split val --epochs 2", "--split val is one pass, and so takes no --epochs 2"),
        (packed, "--max-samples-per-source 2", "--max-samples-per-source is for --split val"),
    ):
        assert words in run("show", data.path, "--step", 0, *flags.split(), code=1).stderr
    with pytest.raises(lmshard.LmshardError, match="split='val' is one pass, and so takes no epochs=2"):
        lmshard.Loader(packed, split="val", epochs=2)


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ({"global_batch_size": "4M"}, "counts rows, not tokens"),
        ({"tokens": "1e30"}, "too large"),
        ({"tokens": 1e300}, "too large"),
        ({"seq_len": 900000}, "shorter max_seq_len"),
    ],
)
def test_slips_in_a_plan(dataset, tmp_path, stage, words):
    plan = write(tmp_path / "run.json", json.dumps(plan_of(dataset, **stage)))
    assert words in run("inspect", plan, code=1).stderr


def test_a_plans_commands_speak_of_what_they_were_given(dataset, tmp_path):
    plan = write(tmp_path / "run.json", json.dumps(plan_of(dataset)))
    state = write(tmp_path / "state.json", json.dumps(lmshard.Loader(lmshard.Plan(plan)).state_dict()))
    assert f"show PLAN.yaml --state {state}" in run("show", dataset.path, "--state", state, code=1).stderr
    for listed in (tmp_path / "none.jsonl", write_jsonl(tmp_path / "a.jsonl", [{"source": "other", "row": 1}])):
        assert not re.search("exclu", run("seen", plan, listed, code=1).stderr)


@pytest.mark.parametrize("count", ["documents", "tokens", "trained"])
def test_a_manifest_with_an_impossible_count(dataset, tmp_path, count):
    copy = shutil.copytree(dataset.path, tmp_path / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["shards"][1][count] = 10**30
    write(copy / "manifest.json", json.dumps(manifest | {"checksum": manifest_checksum(manifest)}))
    assert "is damaged" in run("show", copy, code=1).stderr
