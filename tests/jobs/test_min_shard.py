import random

import pytest

from tests.support import ids, write_jsonl


@pytest.mark.parametrize("seed", range(12))
def test_a_short_last_shard_joins_those_before(tokenize, tmp_path, inline, seed):
    rng = random.Random(seed)
    records = [{"input_ids": [n] * rng.choice([1, 5, 30, 250])} for n in range(40)]
    flags = [write_jsonl(tmp_path / "a.jsonl", records), "--kind", "tokens", "--shard-tokens", 100, "--val-tokens", 9]
    flags += ["--shuffle"] * (seed % 2)
    least = rng.choice([2, 40, 100, 300])
    plain, joined = tokenize(*flags), tokenize(*flags, "--min-shard-tokens", least)
    expected = [shard.tokens for shard in plain.split("train").shards]
    while expected[-1] < least:
        expected[-2:] = [sum(expected[-2:])]
    assert [shard.tokens for shard in joined.split("train").shards] == expected
    assert (ids(joined), ids(joined, "val")) == (ids(plain), ids(plain, "val"))


def test_a_shard_that_can_join_none_is_warned_of(tokenize, texts, tmp_path):
    out = tokenize(write_jsonl(tmp_path / "a.jsonl", texts[:9]), "--min-shard-tokens", "1M").path
    assert "no other training shard" in tokenize.result.stderr
    tokenize(write_jsonl(tmp_path / "b.jsonl", texts[9:18]), "--append", out=out)
    assert "an append changes no earlier shard" in tokenize.result.stderr
