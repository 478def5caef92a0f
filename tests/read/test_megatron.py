"""Pairs that megatron-core's own builder wrote, read in place."""

import os
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import lmshard
from tests.support import ids, pack, run, run_json

pytestmark = pytest.mark.filterwarnings("ignore", "error::lmshard.LmshardWarning")
FIELDS = ("input_ids", "targets", "position_ids", "cu_seqlens")


def build(prefix, documents, dtype=np.uint16, seed=0, **options):
    """Each document is cut into sequences at random, some of them empty."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    rng, builder = random.Random(seed), IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype, **options)
    for tokens in documents:
        cuts = sorted(rng.randint(0, len(tokens)) for _ in range(rng.choice([0, 0, 1, 3])))
        if tokens or cuts:
            for sequence in np.split(np.array(tokens, np.int64), cuts):
                builder.add_item(torch.from_numpy(sequence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def with_empty_ones(documents, seed):
    rng = random.Random(seed)
    return [[], *(each for tokens in documents for each in [tokens] + [[]] * rng.choice([0, 0, 0, 2])), []]


def assert_same_batches(first, second, seq_len, **options):
    loaders = [lmshard.Loader(data, seq_len, 16, epochs=1, fields=FIELDS, **options) for data in (first, second)]
    for ours, theirs in zip(*loaders, strict=True):
        real = ours["targets"] != -100
        assert np.array_equal(ours["input_ids"][real], theirs["input_ids"][real])
        assert all(np.array_equal(ours[name], theirs[name]) for name in FIELDS[1:])


@pytest.mark.parametrize(("seed", "dtype"), [*enumerate([np.uint16, np.int32, np.int64, np.int16])])
def test_it_serves_and_packs_as_our_own_dataset_does(dataset, tmp_path, seed, dtype):
    documents = with_empty_ones(ids(dataset), seed)
    prefix = build(tmp_path / "corpus.v1_text", documents, dtype, seed)
    os.makedirs(f"{prefix}/cache")
    data = pickle.loads(pickle.dumps(lmshard.open(prefix + [".idx", "", ".bin", ""][seed])))
    assert (ids(data), data.splits, data.documents()[-1].row) == (documents, ["train"], len(documents))
    assert_same_batches(dataset, data, 100, isolate_documents=True)

    strategy = ["best-fit", "concat", "greedy", "pad"][seed]
    ours, theirs = (
        pack(each, tmp_path / name, "--seq-len", 200, "--strategy", strategy)
        for each, name in ((dataset, "a"), (data, "b"))
    )
    assert_same_batches(ours, theirs, 200, isolate_documents=True)
    assert theirs.manifest["accounting"]["skipped"] == {"no_tokens": documents.count([])}
    assert "is OK" in run("verify", theirs.path).stdout
    assert (
        "already complete" in run("pack", data.path, "-o", theirs.path, "--seq-len", 200, "--strategy", strategy).stdout
    )


def test_looking_excluding_and_mixing(dataset, tmp_path):
    prefix = build(tmp_path / "a", [[5, 6, 7], [], [8, 9], [10] * 20])
    found = run_json("inspect", prefix)
    assert (found["splits"], found["lengths"]["longest"]) == (
        {"train": {"shards": 1, "tokens": 25, "documents": 4}},
        20,
    )
    assert "Megatron" in run("inspect", prefix).stdout
    assert f"{prefix}.bin, row 3, 2 tokens\n8 9" in run("show", prefix, "--doc", 2).stdout
    listed = [{"source": f"{prefix}.bin", "row": 3}]
    assert next(lmshard.Loader(prefix, 6, shuffle=False, exclude=listed))["input_ids"].tolist() == [[5, 6, 7, 0, 0, 10]]
    packed = pack(lmshard.open(prefix), tmp_path / "p", "--seq-len", 32, "--pad-token", 99)
    assert packed.tokens()[24:27].tolist()[1:] == [99, 99]
    assert "names no tokenizer" in run("find", packed.path, "--text", "a", code=1).stderr
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = lmshard.Loader(
            {build(tmp_path / "b", [[3] * 99]): 1, packed: 1, dataset: 1}, 32, 9, fields="source_ids"
        )
        assert sorted(next(loader)["source_ids"]) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    assert ["cannot be compared" in str(warning.message) for warning in caught] == [True]


def test_a_state_moves_with_the_pair_and_refuses_another(tmp_path):
    documents = [list(range(n, n + 30)) for n in range(40)]
    loader = lmshard.Loader(build(tmp_path / "a", documents), 16, 4)
    next(loader)
    moved = lmshard.Loader(build(tmp_path / "b", documents) + ".idx", 16, 4)
    moved.load_state_dict(loader.state_dict())
    assert next(moved)["targets"].tolist() == next(loader)["targets"].tolist()
    with pytest.raises(lmshard.LmshardError):
        lmshard.Loader(build(tmp_path / "c", documents[::-1]), 16, 4).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("suffix", "edit", "message"),
    [
        (".bin", lambda data: data[:-2], "calls for"),
        (".bin", None, "a.bin is missing"),
        (".idx", lambda data: data[:-8], "calls for"),
        (".idx", lambda data: b"TNTIDX" + data, "no index of Megatron"),
        (".idx", lambda data: data[:17] + b"\7" + data[18:], "no integer"),
        (".idx", lambda data: data[:-8] + bytes(8), "belong to no document"),
        (".idx", lambda data: data[:-24] + b"\xff" * 8 + data[-16:], "is damaged"),
    ],
)
def test_damage_is_named(tmp_path, suffix, edit, message):
    file = Path(build(tmp_path / "a", [[n] * 9 for n in range(9)]) + suffix)
    file.write_bytes(edit(file.read_bytes())) if edit else file.unlink()
    assert message in run("inspect", tmp_path / "a", code=1).stderr


def test_other_refusals(tmp_path):
    assert "multimodal" in run("inspect", build(tmp_path / "a", [[1, 2]], multimodal=True), code=1).stderr
    assert "a.idx" in run("inspect", tmp_path, code=1).stderr
    negative = build(tmp_path / "b", [[1, -100]], np.int32)
    assert "no token ids" in run("pack", negative, "-o", tmp_path / "p", "--seq-len", 8, code=1).stderr


@pytest.mark.parametrize(("dtype", "number"), [(np.int32, -100), (np.int16, 40_000), (np.int64, 1 << 33)])
def test_numbers_that_are_no_ids_are_not_served(tmp_path, dtype, number):
    prefix = build(tmp_path / "a", [[1, 2, number, 4, 5]], dtype)
    with pytest.raises(lmshard.LmshardError, match="no token ids"):
        next(lmshard.Loader(prefix, 4))


def test_an_offset_that_disagrees_with_the_lengths(tmp_path):
    prefix = build(tmp_path / "a", [list(range(1, 9))] * 9)
    data = bytearray(Path(f"{prefix}.idx").read_bytes())
    sequences = int.from_bytes(data[18:26], "little")
    np.frombuffer(data, "<i8", sequences, 34 + 4 * sequences)[sequences // 2] += 2
    Path(f"{prefix}.idx").write_bytes(data)
    with pytest.raises(lmshard.LmshardError, match="is damaged"):
        list(lmshard.Loader(prefix, 8, epochs=1, isolate_documents=True))
    os.remove(f"{prefix}.idx")
    with pytest.raises(lmshard.LmshardError, match=r"a\.idx is missing"):
        lmshard.open(prefix)
