"""A later release may add a manifest key, an option or a state key, and what is stored today stays as good."""

import dataclasses
import json
import shutil

import pytest

import lmshard
from lmshard.format import manifest
from lmshard.format.recipe import TokenizeRecipe
from lmshard.jobs.tokenize import plan
from lmshard.read import state
from tests.support import ROOT, run

RELEASED = ROOT / "tests/compat/v1"


def with_field(shape, default):
    field = ("later", type(default), dataclasses.field(default=default))
    return dataclasses.make_dataclass(shape.__name__, [field], bases=(shape,), frozen=True)


def test_a_key_of_a_later_release_is_passed_over(tmp_path):
    copy = shutil.copytree(RELEASED / "text", tmp_path / "copy")
    stored = {**lmshard.open(copy).manifest, "later": []}
    (copy / "manifest.json").write_text(json.dumps(stored | {"checksum": manifest.manifest_checksum(stored)}))
    assert lmshard.open(copy).manifest["later"] == []
    run("verify", copy)


def test_a_new_option_at_its_default_changes_nothing(tokenize, corpus, monkeypatch):
    before = tokenize(corpus)
    monkeypatch.setattr(plan, "TokenizeRecipe", with_field(TokenizeRecipe, False))
    tokenize(corpus, out=before.path)
    assert "already complete" in tokenize.result.stdout
    assert (tokenize(corpus).path / "manifest.json").read_bytes() == (before.path / "manifest.json").read_bytes()


def test_a_new_option_that_is_used_is_a_difference_both_ways(tokenize, corpus, monkeypatch):
    later, before = with_field(TokenizeRecipe, False), tokenize(corpus)
    with monkeypatch.context() as patch:
        patch.setattr(plan, "TokenizeRecipe", lambda **fields: later(**fields, later=True))
        assert "--later was False, and is now True" in tokenize.error(corpus, out=before.path)
        after = tokenize(corpus)
    assert after.manifest["options"]["later"] is True
    assert "--later was True" in tokenize.error(corpus, out=after.path)


def test_a_new_state_key(monkeypatch):
    monkeypatch.chdir(RELEASED)
    monkeypatch.setattr(state, "SavedState", with_field(state.SavedState, 0))
    for case in map(json.loads, (RELEASED / "states.jsonl").read_text().splitlines()):
        loader = lmshard.Loader(case["data"], batch_size=3, **case["options"])
        loader.load_state_dict(case["state"])
        assert next(loader)["input_ids"].tolist() == case["batches"][0]["input_ids"]
        assert loader.state_dict()["later"] == 0


def test_what_every_release_wrote_must_be_there(tmp_path):
    copy = shutil.copytree(RELEASED / "text", tmp_path / "copy")
    loader = lmshard.Loader(copy, 8)
    with pytest.raises(lmshard.LmshardError, match="lacks 'seed'"):
        loader.load_state_dict({key: value for key, value in loader.state_dict().items() if key != "seed"})
    stored = {key: value for key, value in lmshard.open(copy).manifest.items() if key != "dtype"}
    (copy / "manifest.json").write_text(json.dumps(stored | {"checksum": manifest.manifest_checksum(stored)}))
    with pytest.raises(lmshard.LmshardError, match="lacks 'dtype'"):
        lmshard.open(copy)
