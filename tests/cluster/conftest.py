"""Real clusters and stores. They start only where loopback is the whole network, as `scripts/test` arranges."""

import os
import shutil
import socket
import uuid

import pytest

from tests.cluster.servers import Bucket, Minio, Proxy, variables
from tests.support import Tokenize, decoded, everything, files, run, write_jsonl


@pytest.fixture(scope="session")
def require():
    def check(condition, reason):
        if not condition:
            (pytest.fail if os.environ.get("LMSHARD_REQUIRE_CLUSTER") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def isolated(require):
    with open("/proc/net/route") as routes:
        only_loopback = all(line.startswith(("Iface", "lo\t")) for line in routes)
    require(
        only_loopback and "eth0" not in dict(socket.if_nameindex()).values(),
        "run `scripts/test tests/cluster`, as root",
    )


@pytest.fixture(scope="session")
def minio(isolated, require, tmp_path_factory):
    require(Minio.is_installed(), "the tests on an S3 server need `minio` on PATH: see CONTRIBUTING.md")
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def bucket(minio, monkeypatch):
    """A new one, which lmshard reaches through `bucket.proxy`."""
    bucket = Bucket(minio, f"b{uuid.uuid4().hex[:12]}", Proxy(minio.port))
    for name in list(os.environ):
        if name.startswith("AWS_"):
            monkeypatch.delenv(name)
    for name, value in variables(bucket.proxy.port).items():
        monkeypatch.setenv(name, value)
    yield bucket
    bucket.proxy.close()


@pytest.fixture(scope="session")
def large(tmp_path_factory, texts):
    return write_jsonl(
        tmp_path_factory.mktemp("large") / "a.jsonl", [f"{n} {text}" for n in range(40) for text in texts]
    )


@pytest.fixture(scope="session")
def flags(large):
    return (large, "--shuffle", "--shard-tokens", "700k")


@pytest.fixture(scope="session")
def local(tmp_path_factory, tiny, flags):
    """What every executor must make."""
    data = Tokenize(tmp_path_factory.mktemp("local"), tiny)(*flags)
    assert len(files(data)) > 8
    return data


@pytest.fixture
def append(tokenize, tmp_path, texts):
    """The arguments of an append, its OUT, and the files that it must leave there."""
    out = tokenize(write_jsonl(tmp_path / "old.jsonl", texts[:200]), "--shard-tokens", "30k").path
    arguments = ("tokenize", write_jsonl(tmp_path / "new.jsonl", texts[::-1]), "--append")
    here = shutil.copytree(out, tmp_path / "here")
    run(*arguments, "-o", here)
    assert len(files(here)) > len(files(out))
    return (*arguments, "-o", out), out, files(here)


@pytest.fixture
def choosing(tokenize, tmp_path, texts):
    """The arguments of a run that filters and deduplicates, and what it makes on this machine."""
    records = [{"text": text, "meta": {"score": n % 5}} for n, text in enumerate(texts)]
    inputs = [write_jsonl(tmp_path / f"{n}.jsonl", records[100 * n : 100 * n + 400]) for n in range(3)]
    arguments = (*inputs, "--where", "meta.score >= 2", "--dedup", "--val-tokens", 0, "--shard-tokens", "20k")
    data = tokenize(*arguments)
    assert decoded(data) == [record["text"] for record in records if record["meta"]["score"] >= 2]
    return arguments, data


@pytest.fixture
def selecting(tokenize, tmp_path, texts):
    """A parent with fields, the flags of a selection, and what that makes on this machine."""
    source = write_jsonl(tmp_path / "scored.jsonl", [{"text": text, "n": n} for n, text in enumerate(texts * 2)])
    parent = tokenize(source, "--keep", "n", "--shard-tokens", "50k", out=tmp_path / "parent")
    flags = ("--where", "n > 99", "--dedup", "--sample", "50%", "--repeat", 2, "--shuffle", "--shard-tokens", "50k")
    run("select", parent.path, "-o", tmp_path / "selected-here", *flags)
    return parent, flags, everything(tmp_path / "selected-here")
