"""What needs no server: addresses, and the arithmetic of fetching ranges. tests/cluster has the real store."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import lmshard
from lmshard.format.layout import PACKED_INDEX
from lmshard.jobs import copying
from lmshard.read import index_search as search
from lmshard.read.shards import Shard
from lmshard.read.stream import Stream
from lmshard.storage import arrays, connection, locate
from lmshard.storage.arrays import LazyArray, sorted_between
from tests.support import run


class Served(LazyArray):
    """Stands in for an array in a store, and counts the requests."""

    def __init__(self, items):
        self.items, self.dtype, self.requests = items, items.dtype, 0

    def __len__(self):
        return len(self.items)

    def request(self, start, stop):
        assert 0 <= start < min(stop, len(self))
        self.requests += 1
        return SimpleNamespace(is_ready=True, items=lambda: self.items[start:stop])


@pytest.fixture
def small_requests(monkeypatch):
    for module in (arrays, copying):
        monkeypatch.setattr(module, "REQUEST_BYTES", 4096)
    monkeypatch.setattr(arrays, "_GAP_BYTES", 64)
    monkeypatch.setattr(copying, "_BATCH_BYTES", 3000)
    monkeypatch.setattr(copying, "_SHUFFLED_BATCH_BYTES", 50_000)


@pytest.mark.parametrize("seed", range(20))
def test_ranges_are_copied_as_from_memory(seed, small_requests):
    rng = np.random.default_rng(seed)
    whole = [rng.integers(1 << 16, size=20_000, dtype=np.uint16) for _ in range(3)]
    which, starts = rng.integers(3, size=200), rng.integers(20_000, size=200)
    if seed % 2:
        which, starts = np.array(sorted(zip(which, starts))).T
    ends = np.minimum(20_000, starts + rng.choice([1, 30, 500, 9000], 200))
    sources = [Served(whole[0]), whole[1], Served(whole[2])]
    expected = np.concatenate([whole[number][start:end] for number, start, end in zip(which, starts, ends)])
    assert (np.concatenate(list(copying.copy_ranges(sources, which, starts, ends))) == expected).all()


@pytest.mark.parametrize("seed", range(10))
def test_a_stream_gives_what_its_files_hold(seed, small_requests):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 5000, size=6).tolist()
    whole = np.arange(1, sum(counts) + 1, dtype=np.uint32)
    files = [Served(some) for some in np.split(whole, np.cumsum(counts)[:-1])]
    stream = Stream(files.__getitem__, counts, whole.dtype)
    for width in (1, 65, 7000):
        starts = [*rng.integers(len(whole), size=9).tolist(), *range(0, len(whole), max(64, width - 1))]
        padded = np.append(whole, np.zeros(width, whole.dtype))
        assert stream.gather(starts, width).tolist() == [padded[start : start + width].tolist() for start in starts]
        assert all((stream[start : start + width] == whole[start : start + width]).all() for start in starts)


def index_of(lengths, gaps):
    entries = np.zeros(len(lengths), PACKED_INDEX)
    entries["end"] = np.cumsum(lengths + gaps) - gaps
    entries["start"] = entries["end"] - lengths
    return entries


def searcher_of(entries):
    served = Served(entries)
    shard = Shard(1, int(entries["end"][-1]) + 9, documents=len(entries))
    return served, search.IndexSearcher([shard], Stream(lambda _: served, [len(entries)], entries.dtype))


@pytest.mark.parametrize("seed", range(30))
def test_a_search_finds_what_overlaps_in_few_requests_however_uneven_the_lengths(seed, monkeypatch, small_requests):
    monkeypatch.setattr(search, "_PAGE_ENTRIES", 4)
    monkeypatch.setattr(search, "_KEPT_PAGES", 8)
    rng = np.random.default_rng(seed)
    count = int(rng.choice([1, 4, 9, 4096]))
    lengths = 1 + (rng.pareto(0.7, count) * 9).astype(np.int64)
    entries = index_of(np.sort(lengths) if seed % 3 else lengths, rng.integers(9, size=count) * (seed % 2))
    served, searcher = searcher_of(entries)
    for low in [*rng.choice(entries["end"], 40), *rng.integers(entries["end"][-1] + 9, size=40)]:
        high, before = int(low + rng.integers(1, 200)), served.requests
        expected = entries[(entries["end"] > low) & (entries["start"] < high)]
        assert searcher.begin((0, int(low), high)).entries.tolist() == expected.tolist()
        assert served.requests - before <= 26 + len(expected) / 4
        first, found = sorted_between(served, "start", int(low), high)
        assert [first, first + len(found)] == entries["start"].searchsorted([low, high]).tolist()


def test_a_row_in_a_new_shard_takes_about_two_requests():
    rng = np.random.default_rng(0)
    entries = index_of(1 + rng.exponential(700, 140_000).astype(np.int64), 0)
    requests = 0
    for low in rng.integers(entries["end"][-1], size=50).tolist():
        served, searcher = searcher_of(entries)
        searcher.begin((0, low, low + 2048))
        requests += served.requests
    assert requests / 50 < 2.5


def test_a_search_of_a_damaged_index_ends():
    entries = np.frombuffer(np.random.default_rng(0).bytes(PACKED_INDEX.itemsize * 9000), PACKED_INDEX).copy()
    entries["end"][-1] = 10**6
    _, searcher = searcher_of(entries)
    assert all(searcher.begin((0, low, low + 9)).entries is not None for low in range(0, 10**6, 9999))


def test_a_url_has_one_spelling():
    assert str(locate("S3://bucket//a/b/")) == "s3://bucket/a/b"
    assert str(locate("gs://bucket/a").parent.parent) == "gs://bucket"


@pytest.mark.parametrize(
    "url, cause",
    [
        ("s3://key:SECRET@bucket/a", "credentials"),
        ("s3://key:SECRET/x@bucket/a", "credentials"),
        ("https://host/a?sig=SECRET", "credentials"),
        ("az://box/a?sv=1&sig=SECRET", "credentials"),
        ("s3://", "no valid bucket"),
        ("s3://bucket/../SECRET", "Spell its path out"),
        ("s3:/bucket/a", "one slash"),
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url, cause, tokenize, corpus, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    commands = [tokenize.arguments(corpus, out=url), ["inspect", url], ["status", url]]
    commands += [["export", dataset.path, "--format", "llmc", "-o", url], ["find", url, "--text", "a"]]
    for command in commands:
        said = run(*command, code=1).stderr
        assert cause in said
        assert "SECRET" not in said
    assert os.listdir() == []


def test_the_extra_is_named_if_it_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.setattr(connection, "_connections", [])
    for scheme in ("s3", "gs", "az", "https"):
        with pytest.raises(lmshard.LmshardError, match="`cloud` extra"):
            lmshard.open(f"{scheme}://127.0.0.1/a")


@pytest.mark.parametrize("name", [" s3://bucket/out", "simplecache::s3://bucket/out", "s3_://bucket/out"])
def test_what_is_nearly_a_url_is_never_a_folder(name):
    with pytest.raises(lmshard.LmshardError, match="neither a URL"):
        locate(name)
