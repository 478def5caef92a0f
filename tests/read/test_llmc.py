"""Folders of llm.c files, written here by its layout."""

import numpy as np
import pytest

import lmshard
from tests.support import run, run_json, write


def write_bin(path, tokens, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, len(tokens)) if dtype == "<u2" else (20240801, 7, len(tokens))
    return write(path, header.tobytes() + np.array(tokens, dtype).tobytes())


@pytest.mark.parametrize(("dtype", "base"), [("<u2", 0), ("<u4", 100_000)])
def test_windows_run_across_its_files_in_order(tmp_path, dtype, base):
    stream = np.arange(base, base + 1101)
    for number, tokens in enumerate(np.array_split(stream, 11), 1):
        write_bin(tmp_path / f"eval_test_train_{number}.bin", tokens, dtype)
    for number in range(2):
        write_bin(tmp_path / f"eval_test_val_{number}.bin", [number] * 7, dtype)
    assert lmshard.open(tmp_path).tokens("val")[:].tolist() == [0] * 7 + [1] * 7
    targets = np.concatenate([batch["targets"] for batch in lmshard.Loader(tmp_path, 10, 5, epochs=1)])
    assert sorted(targets.ravel()) == stream[1:].tolist() != targets.ravel().tolist()
    assert run_json("inspect", tmp_path)["splits"]["train"] == {"shards": 11, "tokens": 1101}


def test_our_export_opens(dataset, tmp_path):
    run("export", dataset.path, "-o", tmp_path / "c", "--format", "llmc")
    for split in ("train", "val"):
        assert lmshard.open(tmp_path / "c").tokens(split)[:].tolist() == dataset.tokens(split)[:].tolist()
    with pytest.warns(lmshard.LmshardWarning, match="cannot be compared"):
        lmshard.Loader({tmp_path / "c": 1, dataset.path: 1}, 8)
    assert (
        "needs stored document boundaries"
        in run("pack", tmp_path / "c", "-o", tmp_path / "p", "--seq-len", 8, code=1).stderr
    )


def test_what_is_left_out_gets_a_word(tmp_path):
    for name in ("a_train_1.bin", "a_train_3.bin", "a_test.bin"):
        write_bin(tmp_path / name, range(50))
    with pytest.warns(lmshard.LmshardWarning) as caught:
        assert lmshard.Loader(tmp_path, 9).samples_per_epoch == 11
    assert ["2 of the files" in str(caught[0].message), "a_test.bin" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize("fault", ["short", "no header", "wide"])
def test_a_file_that_does_not_fit_is_named(tmp_path, fault):
    whole = write_bin(tmp_path / "a_1.bin", range(50)).read_bytes()
    second = write_bin(tmp_path / "a_2.bin", range(50), "<u4")
    if fault != "wide":
        write(second, whole[:-2] if fault == "short" else whole[1024:])
    assert "a_2.bin" in run("inspect", tmp_path, code=1).stderr


def test_a_file_that_is_replaced_is_not_served(tmp_path):
    write_bin(tmp_path / "a_1.bin", range(50))
    loader = lmshard.Loader(tmp_path, 9)
    write_bin(tmp_path / "new", range(51)).replace(tmp_path / "a_1.bin")
    with pytest.raises(lmshard.LmshardError, match="has changed"):
        next(loader)
