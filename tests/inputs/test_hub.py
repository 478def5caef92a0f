"""Hub datasets, through the real clients and a stand-in hub."""

import gzip
import json
import os
import random
import subprocess
import sys

import pytest

import lmshard
from lmshard.inputs import http
from tests.inputs.servers import Hub, Server, commit
from tests.inputs.test_identity import as_released
from tests.inputs.test_remote import parquet
from tests.support import decoded, finish, jsonl, library_texts, spawn, start, write

TEXTS = library_texts(600)
CARD = b"""---
configs:
- config_name: web
  default: true
  data_files: [{split: train, path: web/train-*}, {split: validation, path: web/validation-*}]
- config_name: long
  data_files: [{split: train, path: web/train-*}]
  filters: [[size, '>', 300]]
---
"""
FILES = {
    "README.md": CARD,
    **{f"web/train-{n}.parquet": parquet(TEXTS[n::2], size=list(map(len, TEXTS[n::2]))) for n in range(2)},
    "web/validation-0.parquet": parquet(["held out"], size=[8]),
}
LOAD = """
import datasets, json, sys
datasets.config.USE_PARQUET_EXPORT = False
print(json.dumps([list(datasets.load_dataset(*names, split="train")["text"]) for names in json.loads(sys.argv[1])]))
"""
# The command line, whose waits move the hub's clock and take no time.
WITHOUT_WAITING = """
import os, time, types, urllib.request
from lmshard.cli import main
from lmshard.storage import backoff
def sleep(seconds):
    urllib.request.urlopen(f"{os.environ['HF_ENDPOINT']}/sleep?{seconds}").close()
backoff.time = types.SimpleNamespace(sleep=sleep, time=time.time)
main()
"""
# The command line, with units so small that many workers share each file.
IN_SMALL_UNITS = """
from lmshard.cli import main
from lmshard.inputs import input as units
units._SMALLEST = units._SMALLEST_REMOTE = 1 << 16
main()
"""


@pytest.fixture
def hub(tmp_path, tokenize):
    with Hub() as server:
        server.repos = {
            "org/web": {"main": FILES, "v1": FILES | {"web/train-1.parquet": parquet(["old"], size=[3])}},
            "org/table": {"main": {"train.csv": b"text,n\nfirst,1\nNA,2\nthird,3\n"}},
            "org/gated": {"main": {"train.jsonl.gz": gzip.compress(jsonl(TEXTS))}},
            "org/script": {"main": {"script.py": b"raise SystemExit", "README.md": b""}},
        }
        server.tokens["org/gated"] = "hf_SECRET"
        server.env = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_TOKEN": "",
        }

        def run(*arguments, code=0, program=None, out=None, **env):
            command = [sys.executable, *(["-c", program] if program else ["-m", "lmshard"])]
            process = start([*command, *tokenize.arguments(*arguments, out=out)], env=server.env | env)
            server.output = "".join(finish(process, code))
            return server.output if code else lmshard.open(tokenize.out)

        server.run = run
        yield server


def test_rows_equal_load_datasets(hub):
    ours = [
        hub.run(*flags, "--val-tokens", 0) for flags in (["org/web"], ["org/web", "--subset", "long"], ["org/table"])
    ]
    names = json.dumps([["org/web"], ["org/web", "long"], ["org/table"]])
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", LOAD, names], env=os.environ | hub.env))
    assert [decoded(data) for data in ours] == [[text for text in rows if text] for rows in theirs]
    assert 0 < len(theirs[1]) < len(theirs[0]) == 600
    assert ours[0].documents()[0].source == f"hf://datasets/org/web@{commit(FILES)}/web/train-0.parquet"
    assert all(entry["version"] == commit(FILES) for data in ours[:2] for entry in data.manifest["inputs"])
    for data in ours[:2]:
        finish(spawn("verify", data.path, "--against-source", 9, env=hub.env))


def test_revision_validation_split_and_download(hub, tmp_path):
    data = hub.run("org/web", "--revision", "v1", "--val-input", "validation", "--download")
    assert (decoded(data), decoded(data, "val")) == ([*TEXTS[::2], "old"], ["held out"])
    assert len(list((tmp_path / "hf/hub").glob("datasets--org--web/snapshots/*/web/*.parquet"))) == 3


def test_a_gated_dataset(hub):
    assert "Accept its terms" in hub.run("org/gated", code=1)
    assert "Accept its terms" in hub.run("hf://datasets/org/gated/*.gz", code=1)
    data = hub.run("org/gated", "--val-tokens", 0, HF_TOKEN="hf_SECRET")
    assert decoded(data) == TEXTS
    assert "SECRET" not in (data.path / "manifest.json").read_text()
    assert {authorization for _, authorization in hub.cdn.seen} == {None}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["org/web", "--subset", "other"], "--subset"),
        (["org/web", "--split", "test"], "train, validation"),
        (["org/web", "--revision", "v9"], "--revision"),
        (["org/none"], "no local path"),
        (["org/aggregated-401-config"], "Check the name"),
        (["hf://datasets/org/aggregated/*.jsonl"], "Check the address"),
        (["hf://datasets/org/web/none.jsonl"], "No data files match"),
        (["hf://datasets"], "hf://datasets/owner/name"),
        (["org/script"], "@that-file.txt"),
    ],
)
def test_nothing_else_is_taken_in_its_place(hub, arguments, message):
    assert message in hub.run(*arguments, code=1)


def test_offline_mode_is_obeyed_at_once(hub):
    error = hub.run("hf://datasets/org/web/web/train-*", code=1, HF_HUB_OFFLINE="1")
    assert ("offline mode" in error, "attempts" in error) == (True, False)


@pytest.mark.parametrize("path", ["/web/train-*", "/web", "@main/web/train-0.parquet", "@v1/**/train-0.parquet", ""])
def test_an_hf_url_is_pinned_to_a_commit(hub, path):
    files = hub.repos["org/web"]["v1" if "@v1" in path else "main"]
    hub.cdn.faults = [lambda: hub.repos["org/web"].update(old=FILES, main={"web/train-1.parquet": parquet(["new"])})]
    data = hub.run(f"hf://datasets/org/web{path}", "--val-tokens", 0)
    wanted = TEXTS[::2] if "train-0" in path else TEXTS[::2] + TEXTS[1::2] + ["held out"] * ("train" not in path)
    assert decoded(data) == wanted
    first = data.manifest["inputs"][0]
    assert first["name"] == f"hf://datasets/org/web@{commit(files)}/web/train-0.parquet"
    assert first["version"] == commit(files)


def test_a_name_that_exists_is_no_pattern(hub):
    hub.repos["org/odd"] = {"main": {name: jsonl([name]) for name in ("a[1].jsonl", "a1.jsonl", "b[1]/c.jsonl")}}
    arguments = (f"hf://datasets/org/odd/{name}" for name in ("a[1].jsonl", "b[1]/*.jsonl"))
    assert decoded(hub.run(*arguments, "--val-tokens", 0)) == ["a[1].jsonl", "b[1]/c.jsonl"]


@pytest.mark.parametrize("url", ["hf://datasets/org/web/web/train-*", "org/web"])
def test_an_append_at_a_later_commit(hub, url):
    out = hub.run(url, "--val-tokens", 0).path
    hub.repos["org/web"]["main"] = grown = FILES | {"web/train-2.parquet": parquet(["new"])}
    assert decoded(hub.run(url, "--append", out=out)) == [*TEXTS[::2], *TEXTS[1::2], "new"]
    assert hub.resolves("train-0.parquet") == 1  # so the append did not read it again
    hub.repos["org/web"]["main"] = grown | {"web/train-2.parquet": parquet(["wen"])}
    assert "train-2.parquet: it has other records" in hub.run(url, "--append", out=out, code=1)


def test_a_rerun_on_an_hf_url(hub):
    url = "hf://datasets/org/web/web/train-*"
    out = hub.run(url).path
    hub.repos["org/web"]["main"] = FILES | {"other": b""}
    assert commit(FILES) in hub.run(url, out=out, code=1)
    as_released(out, lambda entry: {"name": entry["name"].replace(f"@{commit(FILES)}", ""), "version": ""})
    hub.run(url, out=out)
    assert "already complete" in hub.output


def test_a_file_is_the_same_under_each_of_its_names(hub):
    by_url = f"{hub.url}/datasets/org/web/resolve/main/web/train-1.parquet?download=true"
    for name in (by_url, "hf://datasets/org/web/web/train-1.parquet"):
        data = hub.run("org/web", "--val-input", name)
        assert (decoded(data), decoded(data, "val")) == (TEXTS[::2], TEXTS[1::2])


@pytest.fixture
def many_groups(hub):
    """The texts of org/large. Its 100 row groups lie too far apart for their ranges to be merged."""
    rng = random.Random(0)
    data = parquet(TEXTS, group_rows=6, image=[rng.randbytes(12_000) for _ in TEXTS])
    hub.repos["org/large"] = {"main": {"train.parquet": data}}
    hub.cdn.etag = lambda data: f'"{len(data)}"'
    return TEXTS


@pytest.mark.parametrize(
    "arguments",
    [
        ["org/large"],
        ["hf://datasets/org/large/*.parquet", "--kind", "text"],  # with the kind given, the driver reads nothing
        ["{hub}/datasets/org/large/resolve/main/train.parquet"],
    ],
)
def test_a_file_is_resolved_once(hub, many_groups, arguments):
    arguments = [argument.format(hub=hub.url) for argument in arguments]
    data = hub.run(*arguments, "--val-tokens", 0, "--workers", 6, program=IN_SMALL_UNITS)
    assert decoded(data) == many_groups
    assert hub.resolves("train.parquet") == 1
    assert hub.cdn.requests > 100


def test_an_expired_address_is_resolved_again_by_one_worker(hub, many_groups):
    hub.cdn.seconds_a_request = 30
    data = hub.run("org/large", "--val-tokens", 0, "--workers", 4, program=IN_SMALL_UNITS)
    assert decoded(data) == many_groups
    assert 1 < hub.resolves("train.parquet") <= 1 + hub.now // 3600


def test_a_new_address_that_is_refused_ends_the_run(hub, tokenize):
    hub.cdn.faults = [403] * 9
    assert "HTTP 403" in hub.run("hf://datasets/org/web/web/train-0.parquet", "--kind", "text", code=1)
    assert (hub.resolves("train-0.parquet"), "SIGNED" in hub.output) == (1, False)
    signed = [path for path in tokenize.out.rglob("*") if path.is_file() and b"SIGNED" in path.read_bytes()]
    assert [path.stat().st_mode & 0o777 for path in signed] == [0o600]


@pytest.mark.parametrize("name", ["org/web", "hf://datasets/org/web/web/train-*", "org/table"])
def test_rate_limits_are_waited_out(hub, name):
    hub.limits = {"resolvers": 2 if name == "org/table" else 1, "api": 1}  # a small file takes two requests
    data = hub.run(name, "--val-tokens", 0, "--workers", 1, program=WITHOUT_WAITING)
    assert decoded(data) == (["first", "third"] if name == "org/table" else TEXTS[::2] + TEXTS[1::2])
    assert hub.refused.keys() == {"resolvers", "api"}
    assert hub.now >= 250 * hub.refused.total()  # no request was sent again too early
    assert "Waiting 301 s" in hub.output


def test_the_token_goes_to_the_hubs_own_urls_alone(hub, tmp_path):
    hub.repos["org/gated"]["main"]["small.jsonl"] = jsonl(["small"])
    path = "/datasets/org/gated/resolve/main"
    with Server() as other:
        other.files[f"{path}/a.jsonl"] = jsonl(["other"])
        addresses = [f"{hub.url}{path}/train.jsonl.gz", f"{other.url}{path}/a.jsonl"]
        listing = write(tmp_path / "urls.txt", "\n".join(addresses))
        assert "HF_TOKEN" in hub.run(f"@{listing}", code=1)
        data = hub.run(f"@{listing}", f"{hub.url}{path}/small.jsonl", "--val-tokens", 0, HF_TOKEN="hf_SECRET")
    assert decoded(data) == [*TEXTS, "other", "small"]
    assert {authorization for _, authorization in other.seen + hub.cdn.seen} == {None}


@pytest.mark.parametrize(
    ("origin", "is_hub"),
    [
        ("https://huggingface.co", True),
        ("https://HuggingFace.co", True),
        ("http://huggingface.co", False),
        ("https://huggingface.co:8443", False),
        ("https://cdn-lfs.huggingface.co", False),
        ("https://huggingface.co.example", False),
        ("https://huggingface.co@other.example", False),
        ("https://other.example/https://huggingface.co", False),
    ],
)
def test_which_urls_are_the_hubs(monkeypatch, origin, is_hub):
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    assert http.is_hub_file(f"{origin}/datasets/org/web/resolve/main/a.parquet") == is_hub


def test_a_test_set_on_the_hub(hub, dataset):
    card = b"---\nconfigs:\n- config_name: default\n  data_files: [{split: test, path: test.parquet}]\n---\n"
    hub.repos["org/exam"] = {"main": {"README.md": card, "test.parquet": parquet(sorted(TEXTS, key=len)[-5:])}}
    output, _ = finish(spawn("find", dataset.path, "--overlap", "org/exam", "--json", env=hub.env))
    assert json.loads(output)["overlap"]["found"] == 5
