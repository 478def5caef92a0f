"""A dataset that changes under a loader gives its old bytes, or an error."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lmshard
from lmshard.read import files
from tests.support import pack, write_jsonl

PAD = ("--seq-len", 32, "--strategy", "pad", "--shard-tokens", 640, "--overwrite")


@pytest.fixture
def versions(tokenize, tmp_path):
    """Two datasets whose packed files have the same names and sizes."""
    sources = [write_jsonl(tmp_path / f"{word}.jsonl", [f"{word} {n}" for n in range(200)]) for word in "ab"]
    return [tokenize(source, "--val-tokens", 0) for source in sources]


@pytest.fixture(autouse=True)
def look_before_every_batch(monkeypatch):
    monkeypatch.setattr(files, "_CHECK_SECONDS", 0)


def rows(loader):
    return [batch["input_ids"].tolist() for batch in loader]


def replace(how, data, out, tmp_path):
    if how == "--overwrite":
        pack(data, out, *PAD)
        return
    new = pack(data, tmp_path / "new", *PAD).path
    if how == "mv":
        out.rename(tmp_path / "old")
        new.rename(out)
    elif how == "cp":
        shutil.copytree(new, out, dirs_exist_ok=True)
    else:
        for path in (new / "shards").iterdir():
            path.replace(out / "shards" / path.name)


@pytest.mark.parametrize("how", ["--overwrite", "mv", "cp", "the shards alone"])
@pytest.mark.parametrize("steps_before", [0, 3, 30])
@pytest.mark.parametrize("folder", [".", "shards"])
def test_other_data_is_never_served(versions, tmp_path, how, steps_before, folder):
    out = pack(versions[0], tmp_path / "out", *PAD).path
    expected = rows(lmshard.Loader(out / folder, 32, 4, epochs=1))
    loader = lmshard.Loader(out / folder, 32, 4, epochs=1)
    served = [next(loader)["input_ids"].tolist() for _ in range(steps_before)]
    replace(how, versions[1], out, tmp_path)
    try:
        for batch in loader:
            served.append(batch["input_ids"].tolist())
    except lmshard.LmshardError as error:
        assert "has changed since it was opened" in str(error)
        with pytest.raises(lmshard.LmshardError):
            next(loader)
    else:
        assert len(served) == len(expected)
    assert served == expected[: len(served)]


def test_shards_past_those_that_are_looked_at_on_opening(versions, tmp_path, monkeypatch):
    monkeypatch.setattr("lmshard.storage.location._MOST_LOOKED_AT", 0)
    older = pack(versions[1], tmp_path / "older", *PAD).path
    loader = lmshard.Loader(pack(versions[0], tmp_path / "out", *PAD))
    (tmp_path / "out").rename(tmp_path / "away")
    older.rename(tmp_path / "out")
    with pytest.raises(lmshard.LmshardError, match="has changed"):
        next(loader)


@pytest.mark.parametrize("how", ["--overwrite", "mv", "cp", "touch"])
def test_the_same_data_again_does_not_end_a_run(versions, tmp_path, how):
    out = pack(versions[0], tmp_path / "out", *PAD).path
    expected, loader = rows(lmshard.Loader(out, batch_size=4, epochs=1)), lmshard.Loader(out, batch_size=4, epochs=1)
    served = [next(loader)["input_ids"].tolist()]
    if how == "touch":  # as people do to keep files on a scratch disk
        for path in out.rglob("*"):
            os.utime(path, (5, 5))
    else:
        replace(how, versions[0], out, tmp_path)
    assert served + rows(loader) == expected


def test_a_shard_that_is_cut_short_in_place(versions, tmp_path):
    loader = lmshard.Loader(versions[0], 8)
    next(loader)
    np.save(next((versions[0].path / "shards").iterdir()), np.zeros(1, np.uint16))
    with pytest.raises(lmshard.LmshardError, match="has changed"):
        next(loader)


@pytest.mark.parametrize("read", [lambda data: data.documents()[0], lambda data: data.tokens()[:5]])
def test_documents_and_tokens_that_are_written_over(versions, tmp_path, read):
    data = pack(versions[0], tmp_path / "out", *PAD)
    read(data)
    replace("cp", versions[1], data.path, tmp_path)
    with pytest.raises(lmshard.LmshardError, match="has changed"):
        for _ in range(3):  # each read looks at one of the mapped files
            read(data)


def test_a_job_on_an_open_dataset_that_was_replaced(versions, tmp_path):
    data = pack(versions[0], tmp_path / "out", *PAD)
    replace("mv", versions[1], data.path, tmp_path)
    for job in (lambda: lmshard.verify(data), lambda: lmshard.export(data, tmp_path / "e", format="parquet")):
        with pytest.raises(lmshard.LmshardError, match="has changed since it was opened"):
            job()


def test_a_second_thread_that_restarts_validation(dataset):
    loader = lmshard.Loader(dataset, 16, split="val")
    with ThreadPoolExecutor(1) as other:
        other.submit(next, loader).result()
        with pytest.warns(lmshard.LmshardWarning, match="another thread"):
            iter(loader)
