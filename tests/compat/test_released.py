"""What released versions wrote must open, whole, for ever. Never edit or regenerate a v*/ folder: add the next."""

import json
import shutil
from pathlib import Path

import pytest

import lmshard
from tests.support import pack, run, write_jsonl

RELEASES = sorted(Path(__file__).parent.glob("v*/"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_datasets(release, tmp_path):
    for name, splits in json.loads((release / "documents.json").read_text()).items():
        data = lmshard.open(release / name)
        for split, expected in splits.items():
            documents = data.documents(split)
            assert [[d.row, data.decode(d.tokens), data.decode(d.tokens[d.loss_mask])] for d in documents] == expected
        run("verify", data.path)
        run("inspect", data.path)
    run("verify", pack(lmshard.open(release / "chat"), tmp_path / "packed", "--seq-len", 64).path)


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_loader_states_stand_for_the_same_batches(release, monkeypatch):
    monkeypatch.chdir(release)
    for case in map(json.loads, (release / "states.jsonl").read_text().splitlines()):
        loader = lmshard.Loader(case["data"], batch_size=3, **case["options"])
        loader.load_state_dict(case["state"])
        for expected in case["batches"]:
            assert {name: values.tolist() for name, values in next(loader).items()} == expected


@pytest.mark.parametrize("release", RELEASES[2:], ids=lambda path: path.name)
def test_fields(release):
    for name, splits in json.loads((release / "tables.json").read_text()).items():
        data = lmshard.open(release / name)
        assert {split: data.table(split).to_pylist() for split in data.splits} == splits


def test_states_of_plans_stand_for_the_same_steps(monkeypatch):
    """Add to plan_states.jsonl, and never edit it."""
    monkeypatch.chdir(Path(__file__).parent)
    for case in map(json.loads, Path("plan_states.jsonl").read_text().splitlines()):
        loader = lmshard.Loader(lmshard.Plan(case["plan"]), fields=list(case["batches"][0]))
        loader.load_state_dict(case["state"])
        assert [{name: values.tolist() for name, values in batch.items()} for batch in loader] == case["batches"]


def test_a_released_pack_is_complete_and_can_be_appended_to(tmp_path):
    for name in ("text", "packed"):
        shutil.copytree(RELEASES[1] / name, tmp_path / name)
    before = lmshard.open(tmp_path / "packed").tokens()[:].tolist()
    command = ("pack", tmp_path / "text", "-o", tmp_path / "packed")
    assert "already complete" in run(*command, "--seq-len", 32).stdout
    run(
        "tokenize",
        write_jsonl(tmp_path / "new.jsonl", [{"text": "one more text", "n": 1}]),
        "-o",
        tmp_path / "text",
        "--append",
    )
    run(*command, "--append")
    after = lmshard.open(tmp_path / "packed").tokens()[:].tolist()
    assert after[:-32] == before
    run("verify", tmp_path / "packed")
