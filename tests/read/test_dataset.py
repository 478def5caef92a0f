import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import lmshard
from lmshard import LmshardError, Loader
from lmshard.read import stream
from lmshard.storage import local
from tests.support import ROOT, decoded, write_bare


@pytest.fixture
def copy(dataset, tmp_path):
    return shutil.copytree(dataset.path, tmp_path / "copy")


def test_documents_know_their_source(dataset, corpus, texts):
    for split in ("train", "val"):
        assert decoded(dataset, split) == [texts[document.row - 1] for document in dataset.documents(split)]
    documents = dataset.documents("train")
    assert (documents[-1].source, documents[-1].row) == (str(corpus), documents[len(documents) - 1 :][0].row)
    assert documents[np.int64(7)].loss_mask.all()


def test_a_whole_stream_is_not_read_by_accident(dataset):
    for use in (list, dataset.decode, lambda tokens: tokens[0]):
        with pytest.raises(TypeError, match="in slices"):
            use(dataset.tokens())


def test_the_shards_folder_is_a_dataset_too(dataset):
    whole, bare = (next(Loader(path, 64, 8)) for path in (dataset.path, dataset.path / "shards"))
    assert (whole["input_ids"] == bare["input_ids"]).all()


@pytest.mark.parametrize("dtype", ["uint16", "int32", "int64", ">u2"])
def test_bare_shards_are_ordered_by_number(tmp_path, dtype):
    folder = write_bare(tmp_path, np.arange(120, dtype=dtype).reshape(12, 10), first=1)
    data = lmshard.open(folder)
    assert (data.splits, data.tokens()[:].tolist()) == (["train"], list(range(120)))
    assert next(Loader(folder, 119))["targets"].tolist() == [list(range(1, 120))]
    with pytest.raises(LmshardError, match="no val split"):
        Loader(folder, 8, split="val")


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("damage", ["missing", "short", "wider", "same size"])
def test_a_damaged_shard_is_named_and_never_served(copy, damage, bare):
    (shard,) = copy.glob("shards/*_i_000002_*")
    if damage == "missing":
        shard.unlink()
    elif damage == "short":
        os.truncate(shard, shard.stat().st_size - 2)
    else:
        np.save(shard, np.load(shard).astype("uint32" if damage == "wider" else "float16"))
    with pytest.raises(LmshardError, match="_i_000002_"):
        list(Loader(copy / "shards" if bare else copy, 64, 64, epochs=1))


@pytest.mark.parametrize("folder", ["shards", "masks"])
@pytest.mark.parametrize("missing", [(0.5, 1), (0.98, 1), (0.3, 0.4)])
def test_a_file_that_was_partly_copied_is_named_and_never_served(chat_dataset, tmp_path, folder, missing):
    copy = shutil.copytree(chat_dataset.path, tmp_path / "copy")
    (file,) = copy.glob(f"{folder}/*_i_000002*")
    array = np.load(file, mmap_mode="r+")
    array[int(missing[0] * len(array)) : int(missing[1] * len(array))] = 0
    array.flush()
    for read in (lambda: list(Loader(copy, 64, 64, epochs=1)), lambda: list(lmshard.open(copy).documents())):
        with pytest.raises(LmshardError, match=f"{file.name} is damaged"):
            read()


def test_an_id_outside_the_vocabulary_is_named_and_never_served(tmp_path):
    copy = shutil.copytree(ROOT / "tests/compat/v2/text", tmp_path / "copy")  # which has no probes to find it first
    file = sorted(copy.glob("shards/*"))[-1]
    array = np.load(file, mmap_mode="r+")
    array[9] = 65_513
    array.flush()
    for read in (lambda: list(Loader(copy, 4, 3, epochs=1)), lambda: list(lmshard.open(copy).documents())):
        with pytest.raises(LmshardError, match=f"{file.name} is damaged: it holds the id 65,513"):
            read()


def test_a_step_that_failed_is_served_once_the_shard_is_back(copy):
    loader, expected = Loader(copy, 64, 500), next(Loader(copy, 64, 500))
    (copy / "shards").rename(copy / "away")
    with pytest.raises(LmshardError, match="missing"):
        next(loader)
    (copy / "away").rename(copy / "shards")
    assert (next(loader)["input_ids"] == expected["input_ids"]).all()


def test_unfinished_and_newer_datasets_are_refused(copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    (copy / "manifest.json").write_text(json.dumps(manifest | {"format_version": 99}))
    with pytest.raises(LmshardError, match="format version 99"):
        lmshard.open(copy)
    (copy / "manifest.json").unlink()
    with pytest.raises(LmshardError, match="no finished dataset"):
        lmshard.open(copy)
    (copy / "lmshard-work").mkdir()
    with pytest.raises(LmshardError, match="unfinished"):
        lmshard.open(copy)


def test_tokens_beyond_two_to_the_32(tmp_path):
    size = 3 * 10**9
    for number in (1, 2, 3):
        shard = np.lib.format.open_memmap(tmp_path / f"s_i_{number}_t_{size}.npy", "w+", "uint16", (size,))
        shard[:4], shard[-4:] = 10 * number + np.arange(4), 100 * number + np.arange(4)
        del shard
    loader = Loader(tmp_path, 7, shuffle=False)
    loader.seek(2 * size // 7)
    assert next(loader)["input_ids"].tolist() == [[203, 30, 31, 32, 33, 0, 0]]


@pytest.mark.slow
def test_many_shards_under_a_low_limit_of_open_files(tmp_path):
    write_bare(tmp_path, np.arange(30_000, dtype="uint16").reshape(300, 100), first=1)
    program = """
import resource, sys, lmshard
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
print(sum(int(batch["targets"].sum()) for batch in lmshard.Loader(sys.argv[1], 131, 1, epochs=1)))
print(sorted({*sys.modules, *(name.split(".")[0] for name in sys.modules)}))
"""
    total, imported = subprocess.check_output([sys.executable, "-I", "-c", program, tmp_path], text=True).splitlines()
    assert int(total) == sum(range(29_999 // 131 * 131 + 1))
    assert not {"torch", "tokenizers", "msgspec", "click", "xxhash", "pyarrow", "transformers"} & set(eval(imported))
    assert not [name for name in eval(imported) if "store" in name.replace("stored", "") or "connection" in name]


def test_maps_are_let_go_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "_MAX_MAPS", 3)
    monkeypatch.setattr(stream, "_budget", stream._MapBudget())
    tokens = lmshard.open(write_bare(tmp_path, np.arange(200).reshape(20, 10), first=1)).tokens()
    held = tokens[:5]
    assert (tokens[:].tolist(), held.tolist()) == (list(range(200)), [0, 1, 2, 3, 4])
    with open("/proc/self/maps") as maps:
        assert maps.read().count(str(tmp_path)) == 4


@pytest.mark.parametrize("source", ["dataset", "chat_dataset"])
def test_past_the_limit_rows_are_read_with_no_new_map(request, monkeypatch, source):
    def loader():
        return Loader(path, 16, 40, epochs=2, isolate_documents=True)

    path = request.getfixturevalue(source).path
    expected = [{name: values.tolist() for name, values in batch.items()} for batch in loader()]
    shards = len(os.listdir(path / "shards"))
    monkeypatch.setattr(stream, "_MAX_MAPS", shards)  # which the indexes take
    monkeypatch.setattr(stream, "_budget", stream._MapBudget())
    mapped, map_file = [], local.map_file
    monkeypatch.setattr(local, "map_file", lambda *arguments: mapped.append(arguments) or map_file(*arguments))
    assert [{name: values.tolist() for name, values in batch.items()} for batch in loader()] == expected
    assert len(mapped) < 20 * shards < 40 * len(expected) / 10


@pytest.mark.parametrize("change", ["touched", "written over", "removed"])
def test_a_file_that_changes_after_its_map_is_gone(dataset, tmp_path, monkeypatch, change):
    monkeypatch.setattr(stream, "_MAX_MAPS", 0)
    path = shutil.copytree(dataset.path, tmp_path / "copy")
    loader = Loader(path, 4, 500)
    first = next(loader)["input_ids"]
    loader.seek(0)
    for file in (path / "shards").iterdir():
        if change == "written over":
            np.load(file, mmap_mode="r+")[:] = 7
        os.remove(file) if change == "removed" else os.utime(file, (1, 1))
    if change == "touched":
        assert np.array_equal(next(loader)["input_ids"], first)
    else:
        with pytest.raises(LmshardError, match="opened"):
            next(loader)
