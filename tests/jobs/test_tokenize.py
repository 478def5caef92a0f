"""Shards, splits and limits."""

import random
import re

import numpy as np
import pytest

from lmshard.jobs.tokenize.parts import Part
from lmshard.tokenizer.engine import content_hashes
from tests.support import decoded, files, ids, jsonl, rows, run, write, write_jsonl


def test_the_layout_can_be_read_with_numpy_alone(dataset):
    names = sorted(path.name for path in (dataset.path / "shards").iterdir())
    assert len(names) > 3
    for number, name in enumerate(names):
        tokens, index = (
            np.load(dataset.path / "shards" / name),
            np.load(dataset.path / f"index/index_i_{number:06}.npy"),
        )
        assert re.fullmatch(rf"shard_i_{number:06}_t_{tokens.size}\.npy", name)
        assert (tokens.dtype, tokens.ndim) == (np.uint16, 1)
        assert (index["end"] - 1).tolist() == np.flatnonzero(tokens == 0).tolist()
        assert number in (0, len(names) - 1) or abs(tokens.size - 20_000) < 2000
    assert sorted(path.name for path in dataset.path.iterdir()) == ["index", "manifest.json", "shards", "tokenizer"]


@pytest.mark.parametrize("flags", [[], ["--shuffle"]])
@pytest.mark.slow
def test_any_number_of_workers_gives_the_same_bytes(tokenize, tmp_path, texts, flags):
    source = write_jsonl(tmp_path / "a.jsonl", [f"{n} {text}" for n in range(12) for text in texts])
    made = [tokenize(source, "--workers", workers, "--shard-tokens", "200k", *flags) for workers in (1, 2, 5)]
    assert files(made[0]) == files(made[1]) == files(made[2])
    assert made[0].manifest == made[1].manifest == made[2].manifest


@pytest.mark.parametrize("seed", range(20))
def test_any_division_of_the_work_keeps_the_same_run_of_documents(tokenize, tmp_path, texts, seed):
    rng = random.Random(seed)
    lines = [rng.choice([text, text, text, text, "", {"text": 1}]) for text in texts[:90]]
    for number in range(3):
        write_jsonl(tmp_path / "in" / f"{number}.jsonl", lines[30 * number : 30 * number + 30])
    everything = tokenize(tmp_path / "in", "--val-tokens", 0, "--on-error", "skip", "--max-errors", 1).documents()
    skip, most, tokens = rng.choice([0, 1, 25]), rng.choice([None, 1, 20, 500]), rng.choice([None, 3000, 5000])
    expected = list(everything)[skip:][:most]
    expected = [
        d for d, total in zip(expected, np.cumsum([len(d.tokens) for d in expected])) if total <= (tokens or total)
    ]
    options = {
        "skip_docs": skip,
        "max_docs": most,
        "max_tokens": tokens,
        "val_tokens": 0,
        "shard_tokens": 900,
        "on_error": "skip",
        "max_errors": 1.0,
    }
    whole, divided = (
        tokenize.sized(tmp_path / "in", sizes, **options)
        for sizes in ({"unit_bytes": 10**6}, {"unit_bytes": rng.choice([700, 4000]), "part_tokens": 1})
    )
    assert [(d.source, d.row, d.tokens.tolist()) for d in divided.documents()] == [
        (d.source, d.row, d.tokens.tolist()) for d in expected
    ]
    assert files(whole) == files(divided)
    assert whole.manifest == divided.manifest
    assert whole.manifest["accounting"]["skipped"].get("skip_docs", 0) == skip
    run("verify", divided.path)


def test_what_lies_beyond_a_limit_is_not_counted(tokenize, tmp_path):
    source = write(tmp_path / "a.jsonl", jsonl(["a", "", "b", "", "c"]) + b"broken\n")
    data = tokenize(source, write(tmp_path / "b.parquet", "junk"), "--max-docs", 2, "--val-tokens", 0)
    assert (decoded(data), data.manifest["accounting"]["records"]) == (["a", "b"], 3)
    assert "line 6" in tokenize.error(source, "--max-docs", 4)


def test_a_document_longer_than_a_shard(tokenize, tmp_path):
    texts = ["a", "long " * 500, "b", "c"]
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", texts), "--shard-tokens", 100, "--val-tokens", 0)
    assert decoded(data) == texts
    assert [(shard["number"], shard["documents"]) for shard in data.manifest["shards"]] == [(1, 2), (2, 2)]


def test_a_corpus_smaller_than_a_shard_is_still_split(tokenize, corpus):
    data = tokenize(corpus)
    val, tokens = len(data.tokens("val")), data.manifest["accounting"]["tokens"]
    assert [shard["number"] for shard in data.manifest["shards"]] == [0, 1]
    assert tokens // 100 <= val < tokens // 100 + max(map(len, ids(data, "val")))


@pytest.mark.parametrize(("texts", "flags"), [(["one"], []), (["same"] * 50, []), (["a", "b"], ["--val-tokens", "1k"])])
def test_a_corpus_too_small_to_split(tokenize, tmp_path, texts, flags):
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", texts), *flags)
    assert (data.splits, decoded(data)) == (["train"], texts)
    assert "too small to split" in tokenize.result.stderr


@pytest.mark.parametrize("copies", [1, 50])
def test_one_huge_document_does_not_take_the_corpus_for_validation(tokenize, tmp_path, copies):
    small, huge = list(map(str, range(8))), "huge " * (20_000 // copies)
    source = write_jsonl(tmp_path / "a.jsonl", [*small[:4], *[huge] * copies, *small[4:]])
    utf8 = [text.encode() for text in (huge, *small)]
    by_place = {sorted(content_hashes(utf8, seed)).index(content_hashes(utf8[:1], seed)): seed for seed in range(99)}
    for place in (0, 1, 8):  # of the huge one among the hashes
        data = tokenize(source, "--seed", by_place[place], "--shard-tokens", "9k")
        assert 0 < len(data.tokens("val")) < 100
        assert sorted(decoded(data) + decoded(data, "val")) == sorted(small + [huge] * copies)
        assert rows(data) == sorted(rows(data))
        assert "stays in training" in tokenize.result.stderr


def test_validation_far_over_its_target_is_warned_of(tokenize, tmp_path):
    tokenize(write_jsonl(tmp_path / "a.jsonl", ["huge " * 20_000, "a", "b"]), "--val-from", "head")
    assert "because it holds one huge" in tokenize.result.stderr


def test_assembling_small_shards_reads_each_entry_about_once(tokenize, corpus, inline, monkeypatch):
    read, entries = [], Part.entries
    monkeypatch.setattr(Part, "entries", lambda *arguments: read.append(found := entries(*arguments)) or found)
    data = tokenize(corpus, "--shuffle", "--shard-tokens", 900, "--val-tokens", 0)
    assert len(data.manifest["shards"]) > 50
    assert sum(map(len, read)) <= 3 * 600  # the shuffle's two tasks read them all too


@pytest.mark.slow
def test_validation_samples_all_of_a_sorted_corpus_and_shares_no_text_with_training(tokenize, tmp_path):
    texts = [f"topic {topic} text {n % 700}" for topic in range(10) for n in range(1400)]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    data = tokenize.sized(source, {"unit_bytes": 9000}, val_tokens=10_000)
    assert not set(decoded(data, "val")) & set(decoded(data))
    assert sorted(rows(data) + rows(data, "val")) == list(range(1, 14_001))
    assert rows(data) == sorted(rows(data))
    by_topic = np.bincount((np.array(rows(data, "val")) - 1) // 1400, minlength=10)
    assert by_topic.min() > by_topic.mean() / 2
    assert 10_000 <= len(data.tokens("val")) < 10_040
    assert (
        files(data)
        == files(tokenize(source, "--val-tokens", "10k"))
        != files(tokenize(source, "--val-tokens", "10k", "--seed", 1))
    )


@pytest.mark.parametrize("shuffle", [False, True])
def test_validation_from_the_head(tokenize, corpus, texts, shuffle):
    data = tokenize.sized(
        corpus, {"unit_bytes": 9000}, val_from="head", val_tokens=7000, shard_tokens=5000, shuffle=shuffle
    )
    count = len(data.documents("val"))
    assert (decoded(data, "val"), sorted(decoded(data))) == (texts[:count], sorted(texts[count:]))
    assert 0 <= len(data.tokens("val")) - 7000 < len(ids(data, "val")[-1])


def test_validation_inputs_stay_fixed_and_out_of_training(tokenize, tmp_path, texts):
    write_jsonl(tmp_path / "in/train.jsonl", texts[:100])
    held_out = write_jsonl(tmp_path / "in/val.jsonl", texts[100:200])
    data = tokenize(tmp_path / "in", "--val-input", held_out, "--shard-tokens", "1k")
    assert (decoded(data), decoded(data, "val")) == (texts[:100], texts[100:200])
    assert data.documents("val")[0].source == str(held_out)
    assert ids(tokenize(tmp_path / "in", "--val-input", held_out, "--max-docs", 5, "--shuffle"), "val") == ids(
        data, "val"
    )
