"""URLs and object stores, through the real clients."""

import gzip
import io
import random
import time
from types import SimpleNamespace

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmshard
from lmshard.inputs import input as names
from lmshard.inputs import urls
from lmshard.inputs.discover import Finder
from lmshard.inputs.stream import Raw
from lmshard.storage import backoff
from tests.support import decoded, files, jsonl, run, write


def parquet(texts, group_rows=200, **columns):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": texts, **columns}), sink, row_group_size=group_rows)
    return sink.getvalue()


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_faults_in_transfer_give_the_bytes_of_a_clean_run(tokenize, tmp_path, server, texts, name, ranges):
    data = {
        "a.jsonl": jsonl(texts * 4),
        "a.jsonl.gz": gzip.compress(jsonl(texts * 4)),
        "a.parquet": parquet(texts * 4),
    }[name]
    server.files[f"/{name}"], server.ranges = data, ranges
    # The first request to succeed asks for the size. Without ranges, the next one to succeed is the last.
    server.faults = [503, 408, None, "drop", 500, "drop", 502, "drop", 504]
    if ranges:  # each drop then makes progress, so more than 7 faults in a row are survived
        server.faults += ["drop", 500, "drop"]
    assert files(tokenize(f"{server.url}/{name}", "--kind", "text")) == files(tokenize(write(tmp_path / name, data)))
    assert server.faults == []


def test_retry_after_is_honoured_and_attempts_are_bounded(server, monkeypatch):
    waits = []
    monkeypatch.setattr(backoff, "time", SimpleNamespace(sleep=waits.append, time=time.time))
    server.files["/a"], server.faults = b"data", [429]
    assert (urls.describe(f"{server.url}/a").size, waits) == (4, [1])
    server.faults = [503] * 50
    with pytest.raises(lmshard.LmshardError, match=r"gave up after 7 attempts: HTTP 503"):
        urls.describe(f"{server.url}/a")


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_fails_at_once(tokenize, server, status):
    server.files["/a.jsonl"], server.faults = b"{}", [status]
    error = tokenize.error(f"{server.url}/a.jsonl?signature=SECRET")
    assert f"a.jsonl: HTTP {status}" in error
    assert ("SECRET" in error, server.requests) == (False, 1)


def test_no_secret_is_stored_or_shown(tokenize, tmp_path, server, texts):
    server.files["/a.jsonl"] = jsonl(texts)
    listing = write(tmp_path / "urls.txt", server.url.replace("//", "//me:SECRET@") + "/a.jsonl?sig=SECRET")

    def assert_clean(output):
        stored = b"".join(path.read_bytes() for path in tokenize.out.rglob("*") if path.is_file())
        assert "SECRET" not in output + stored.decode("latin-1")

    server.faults = [None, *[500] * 7]
    assert_clean(tokenize.error(f"@{listing}", "--kind", "text"))
    data = tokenize(f"@{listing}", out=tokenize.out)
    assert_clean(tokenize.result.output)
    assert data.documents()[0].source == f"{server.url}/a.jsonl"
    run("verify", data.path, "--against-source", 5)


def test_a_limit_fetches_little(tokenize, server, texts):
    server.files["/big.jsonl"] = jsonl(texts) * 500
    data = tokenize(*[f"{server.url}/big.jsonl"] * 20, "--max-docs", 1000, "--val-tokens", 0)
    assert decoded(data) == (texts * 2)[:1000]
    assert server.sent < 5 << 20 < len(server.files["/big.jsonl"]) // 10


def test_only_the_text_column_is_fetched(tokenize, server, texts):
    rng = random.Random(0)
    server.files["/a.parquet"] = parquet(texts, image=[rng.randbytes(30_000) for _ in texts])
    assert tokenize.texts(f"{server.url}/a.parquet", "--workers", 1, "--kind", "text") == texts
    assert server.sent < len(server.files["/a.parquet"]) // 8


def test_ranges_are_merged(tokenize, server, texts):
    server.files["/a.parquet"] = parquet(texts * 10, group_rows=60, number=range(6000))
    assert tokenize.texts(f"{server.url}/a.parquet", "--kind", "text") == texts * 10
    assert server.requests < 20  # for 100 row groups
    assert server.sent < 1.2 * len(server.files["/a.parquet"])


@pytest.mark.parametrize("seed", range(10))
def test_any_order_of_reads_gives_the_files_bytes(server, seed):
    rng = random.Random(seed)
    data = server.files["/a"] = rng.randbytes(400_000)
    file = Raw(urls.describe(f"{server.url}/a")).open()
    for _ in range(60):
        start = file.seek(max(0, file.tell() + rng.choice([0, 0, 0, 9, 5000, 90_000, -100, -150_000])))
        size = rng.choice([0, 1, 3000, 20_000])
        assert file.read(size) == data[start : start + size]


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"RateLimit": '"resolvers";r=0;t=280'}, 281),
        ({"RateLimit": '"day";r=5;t=9000, "api"; t=7; r=0', "Retry-After": "2"}, 8),
        ({"RateLimit": "nonsense", "Retry-After": "nan"}, 0),
        ({"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}, pytest.approx(4102444800 - time.time(), abs=86400)),
        ({"Retry-After": "Thu, 01 Jan 1970 00:00:00 GMT"}, 0),
    ],
)
def test_the_wait_that_a_server_asks_for(headers, seconds):
    assert backoff.asked_wait(headers) == seconds


def test_a_rate_limit_is_waited_out_for_an_hour(server, monkeypatch, capsys):
    waits = []
    monkeypatch.setattr(backoff, "time", SimpleNamespace(sleep=waits.append, time=lambda: sum(waits)))
    monkeypatch.setattr(backoff, "_announced_until", 0)
    server.files["/a"], server.faults = b"data", [429] * 30
    assert urls.describe(f"{server.url}/a").size == 4
    assert "warning: HTTP 429 Too Many Requests from 127.0.0.1. Waiting" in capsys.readouterr().err
    server.faults = [429] * 500
    with pytest.raises(lmshard.LmshardError, match=r"gave up after 6\d minutes of HTTP 429"):
        urls.describe(f"{server.url}/a")


@pytest.mark.parametrize(
    "url",
    [
        "http://[::1/a.jsonl?sig=SECRET",
        "http://me:SECRET@127.0.0.1:port/a.jsonl",
        "http://127.0.0.1:99999/a?token=SECRET",
        "http://me:SECRET/SECRET@127.0.0.1/a.jsonl",
        "http://me:SECRET#SECRET@127.0.0.1/a.jsonl",
        "http://me:[SECRET]@127.0.0.1:x/a.jsonl",
        "http://127.0.0.1:x/a?to=me@home&sig=SECRET",
        "http://127..1/a?SECRET",
        "http:///a?sig=SECRET",
        "http:/127.0.0.1/a?sig=SECRET",
        "https://",
        "file://[a/b?sig=SECRET",
        "memory://[a/b?sig=SECRET",
        "memory://key:SECRET/SECRET@bucket/a.jsonl",
    ],
)
def test_a_malformed_url(tokenize, tmp_path, url):
    for argument in (url, f"@{url}", f"@{write(tmp_path / 'list.txt', url)}"):
        error = tokenize.error(argument)
        assert "is not a valid URL" in error
        assert "SECRET" not in error


@pytest.mark.parametrize(
    "url",
    [
        "https://me:p%2Fw@my_host.example.:8443/a b@c?x=1#y",
        "http://[::1]:80/a",
        "s3://bucket/a:b/c@d/[12]?.jsonl",
        "s3://arn:aws:s3:us-east-1:1:accesspoint/name/a@b",
        "zip://a.jsonl::s3://bucket/a@b.zip",
        "sftp://host:22/a@b",
        "hf://datasets/org/name@v1/**",
    ],
)
def test_an_odd_url_is_not_malformed(url):
    names.require_well_formed(url)


def test_a_name_that_exists_in_any_fsspec_store_is_no_pattern(tmp_path):
    store, root = fsspec.filesystem("memory"), f"memory:/{tmp_path}"
    for name in ("a[1].jsonl", "a1.jsonl", "b[1]/c.jsonl", "b1/c.jsonl"):
        store.pipe(f"{root}/{name}", jsonl([name]))
    found = Finder(pytest.fail).find([f"{root}/{name}" for name in ("a[1].jsonl", "b[1]", "b[1]/*.jsonl", "a[12].*")])
    store.rm(root, recursive=True)
    expected = ("a[1].jsonl", "b[1]/c.jsonl", "b[1]/c.jsonl", "a1.jsonl")
    assert [item.name for item in found] == [f"{root}/{name}" for name in expected]


@pytest.mark.parametrize("flags", [[], ["--format", "jsonl"]])
def test_a_folder_marker_causes_no_warning(tokenize, tmp_path, texts, flags):
    write(tmp_path / "web/deep_$folder$", b"")
    write(tmp_path / "web/deep/a.jsonl", jsonl(texts[:5]))
    assert tokenize.texts(tmp_path / "web", *flags) == texts[:5]
    assert "$folder$" not in tokenize.result.stderr
