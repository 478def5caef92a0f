import gzip
import itertools
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from tests.support import conversations, files, jsonl, library_texts, run_json, write, write_jsonl
from tests.vocabularies import template


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet"])
@pytest.mark.slow
def test_a_dry_run_predicts_the_run_and_writes_nothing(tokenize, tmp_path, name):
    texts = library_texts(9000)
    data = jsonl(texts)
    write(tmp_path / name, gzip.compress(data) if "gz" in name else zstandard.compress(data) if "zst" in name else data)
    pq.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=500)
    for flags in ([], ["--max-docs", 4000]):
        predicted = run_json(*tokenize.arguments(tmp_path / name, "--shard-tokens", "600k", "--dry-run", *flags))
        assert not tokenize.out.exists()
        manifest = tokenize(tmp_path / name, "--shard-tokens", "600k", *flags).manifest
        assert predicted["tokens"] == pytest.approx(manifest["accounting"]["tokens"], rel=0.1)
        assert abs(predicted["shards"] - len(manifest["shards"])) <= 1
        assert predicted["documents"] == pytest.approx(manifest["accounting"]["documents"], rel=0.1)
        assert predicted["output_bytes"] == pytest.approx(sum(map(len, files(tokenize.out).values())), rel=0.1)


def test_the_size_of_a_chat_dataset_includes_its_masks(tokenize, tmp_path):
    arguments = (write_jsonl(tmp_path / "a.jsonl", conversations(120)), "--chat-template", template("smollm2"))
    predicted = run_json(*tokenize.arguments(*arguments, "--dry-run"))
    assert predicted["output_bytes"] == pytest.approx(sum(map(len, files(tokenize(*arguments)).values())), rel=0.02)


@pytest.mark.parametrize(("workers", "shard_tokens"), [(1, 5000), (3, 5000), (3, 7000)])
def test_peak_disk_is_the_output_and_a_shard_for_each_worker(tokenize, corpus, workers, shard_tokens):
    found = run_json(*tokenize.arguments(corpus, "--dry-run", "--workers", workers, "--shard-tokens", shard_tokens))
    assert found["peak_disk_bytes"] == found["output_bytes"] + workers * shard_tokens * 2


@pytest.mark.parametrize("flags", [("--shard-tokens", "5k", "--shuffle"), ("--shard-tokens", "100M")])
def test_peak_disk_is_twice_the_output_with_a_shuffle_or_a_single_shard(tokenize, corpus, flags):
    found = run_json(*tokenize.arguments(corpus, "--dry-run", "--workers", 2, *flags))
    assert found["peak_disk_bytes"] == 2 * found["output_bytes"]


@pytest.fixture
def predict(tokenize, tmp_path, monkeypatch):
    """A dry run on many copies of one file, with a clock that moves by `tick` seconds each time it is read."""
    source = write_jsonl(tmp_path / "a.jsonl", library_texts(1200))

    def predict(*flags, tick, workers=1, copies=4000):
        listing = write(tmp_path / "list.txt", f"{source}\n" * copies)
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", itertools.count(0, tick).__next__)
            return run_json(*tokenize.arguments(f"@{listing}", "--dry-run", "--workers", workers, *flags))

    return predict


def test_the_time_to_encode_follows_the_clock_the_input_and_the_workers(predict):
    whole = predict(tick=60)
    half = whole["documents"] // 2

    def share(*flags, tick=60, **options):
        return pytest.approx(predict(*flags, tick=tick, **options)["seconds"] / whole["seconds"], rel=0.01)

    assert whole["seconds"] == pytest.approx(4000 * 60, rel=0.01)  # a sample is one file, and takes one tick
    assert share(tick=120) == 2
    assert share(copies=2000) == 0.5
    assert share(workers=4) == 0.25
    assert share("--max-docs", half) == 0.5
    assert share("--max-tokens", whole["tokens"] // 4) == 0.25
    assert share("--skip-docs", half, "--max-docs", half // 2) == 0.75  # skipped documents are still tokenized


def test_more_workers_do_not_shorten_the_loading_of_the_tokenizer(predict):
    assert predict(tick=60, workers=10**8)["seconds"] == 60


@pytest.mark.parametrize(
    ("flags", "workers", "writes"),
    [
        (("--max-tokens", "400M"), 1, 2),  # parts, then shards
        (("--max-tokens", "400M"), 2, 2),
        (("--max-tokens", "400M", "--shuffle"), 1, 3),
        (("--max-tokens", "600M", "--shuffle"), 1, 4),  # above 512M tokens, a shuffle takes two passes
    ],
)
def test_the_time_to_write_is_at_300_mb_a_second_for_each_worker(predict, flags, workers, writes):
    found = predict(*flags, tick=0, workers=workers, copies=6000)
    assert found["seconds"] == pytest.approx(writes * found["output_bytes"] / 300e6 / workers, abs=0.051)
