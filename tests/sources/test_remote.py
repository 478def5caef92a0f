"""URLs and object stores, through the real clients."""

import gzip
import io
import random
import time
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmshard
from lmshard.sources import remote
from tests.sources.servers import Server
from tests.support import decoded, files, finish, jsonl, run, spawn, write


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(remote, "_FIRST_WAIT", 0.001)
    with Server() as server:
        yield server


def parquet(texts, **columns):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": texts, **columns}), sink, row_group_size=200)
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
    monkeypatch.setattr(remote, "time", SimpleNamespace(sleep=waits.append, time=time.time))
    server.files["/a"], server.faults = b"data", [429]
    assert (remote.describe(f"{server.url}/a").size, waits) == (4, [1])
    server.faults = [503] * 50
    with pytest.raises(lmshard.LmshardError, match=r"gave up after 7 attempts: HTTP 503"):
        remote.describe(f"{server.url}/a")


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


@pytest.mark.slow
def test_s3(tokenize, texts):
    import boto3
    from moto.server import ThreadedMotoServer

    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        endpoint = "http://{}:{}".format(*moto.get_host_and_port())
        client = boto3.client(
            "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="a", aws_secret_access_key="b"
        )
        client.create_bucket(Bucket="corpus")
        objects = {
            "1.jsonl": jsonl(texts * 3),
            "2.parquet": parquet(texts),
            "deep/3.jsonl.gz": gzip.compress(jsonl(texts)),
            "README.md": b"no",
        }
        for key, body in objects.items():
            client.put_object(Bucket="corpus", Key=f"web/{key}", Body=body)
        env = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "a",
            "AWS_SECRET_ACCESS_KEY": "b",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        finish(spawn(*tokenize.arguments("s3://corpus/web/", "s3://corpus/web/*.parquet", "--val-tokens", 0), env=env))
        data = lmshard.open(tokenize.out)
        assert decoded(data) == texts * 6
        assert data.documents()[-1].source == "s3://corpus/web/2.parquet"
        assert "404" in finish(spawn(*tokenize.arguments("s3://corpus/none.jsonl"), env=env), code=1)[1]
    finally:
        moto.stop()
