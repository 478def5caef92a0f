"""Hub datasets, through the real clients and a stand-in hub."""

import gzip
import json
import os
import subprocess
import sys

import pytest

import lmshard
from tests.sources.servers import Server, commit
from tests.sources.test_remote import parquet
from tests.support import decoded, finish, jsonl, library_texts, spawn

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


@pytest.fixture
def hub(tmp_path, tokenize):
    with Server() as server:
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

        def run(*arguments, code=0, **env):
            output = finish(spawn(*tokenize.arguments(*arguments), env=server.env | env), code)
            return "".join(output) if code else lmshard.open(tokenize.out)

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
    assert "HF_TOKEN" in hub.run("org/gated", code=1)
    data = hub.run("org/gated", "--val-tokens", 0, HF_TOKEN="hf_SECRET")
    assert decoded(data) == TEXTS
    assert "SECRET" not in (data.path / "manifest.json").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["org/web", "--subset", "other"], "--subset"),
        (["org/web", "--split", "test"], "train, validation"),
        (["org/web", "--revision", "v9"], "--revision"),
        (["org/none"], "no local path"),
        (["org/script"], "@that-file.txt"),
    ],
)
def test_nothing_else_is_taken_in_its_place(hub, arguments, message):
    assert message in hub.run(*arguments, code=1)
