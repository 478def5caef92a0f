"""pack and export leave out the documents of an exclusion list."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import lmshard
from lmshard.display import Observer
from lmshard.jobs.pack.job import pack as pack_job
from lmshard.options.commands import PackOptions
from tests.support import pack, run, run_json, write_jsonl


@pytest.mark.parametrize("form", ["megatron", "llmc", "datatrove", "olmo", "parquet"])
def test_an_export_equals_that_of_a_corpus_without_them(tokenize, texts, tmp_path, form):
    source, gone = tmp_path / "a.jsonl", set(range(1, 200, 3))
    listed = write_jsonl(tmp_path / "bad.jsonl", [{"source": str(source), "row": row} for row in gone])
    whole = tokenize(write_jsonl(source, texts[:200]), "--val-tokens", 0)
    blanked = ["" if row in gone else text for row, text in enumerate(texts[:200], 1)]
    clean = tokenize(write_jsonl(source, blanked), "--val-tokens", 0)
    result = run_json("export", whole.path, "-o", tmp_path / "a", "--format", form, "--exclude", listed)
    run("export", clean.path, "-o", tmp_path / "b", "--format", form)
    assert all((tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes() for name in result["files"])
    assert result["excluded_documents"] == len(gone)
    assert result["excluded_tokens"] == len(whole.tokens()) - len(clean.tokens())


def test_an_export_of_packed_rows_and_of_nothing(dataset, tmp_path):
    packed, source = pack(dataset, tmp_path / "packed", "--seq-len", 256), dataset.sources[0]
    gone = {document.row for document in dataset.documents("val")} | set(range(1, 300))
    listed = write_jsonl(tmp_path / "bad.jsonl", [{"source": source, "row": row} for row in gone])
    result = run("export", packed.path, "-o", tmp_path / "a", "--format", "parquet", "--exclude", listed)
    assert "Every document of the val split is excluded" in result.stderr
    table = pq.read_table(tmp_path / "a/train-000001.parquet").to_pydict()
    kept = [document.tokens for document in packed.documents() if document.row not in gone]
    assert np.array_equal(np.concatenate(table["input_ids"]), np.concatenate(kept))
    assert [sum(lengths) for lengths in table["seq_lengths"]] == list(map(len, table["input_ids"]))
    assert max(map(len, table["input_ids"])) <= 256
    write_jsonl(listed, [{"source": source}])
    result = run("export", packed.path, "-o", tmp_path / "b", "--format", "parquet", "--exclude", listed, code=1)
    assert "leaves nothing" in result.stderr


def whole_documents(data):
    """By source and row, joined from their pieces."""
    found = {}
    for piece in sorted((piece for split in data.splits for piece in data.documents(split)), key=lambda p: p.offset):
        found.setdefault((piece.source, piece.row), []).extend(piece.tokens.tolist())
    return found


@pytest.mark.parametrize("strategy", ["best-fit", "greedy", "pad", "concat"])
def test_pack_keeps_all_the_others(dataset, tmp_path, strategy, inline):
    documents = whole_documents(dataset)
    gone = {name for name in documents if name[1] % 3 == 0 or 100 < name[1] < 250}  # and so some whole groups
    listed = write_jsonl(tmp_path / "bad.jsonl", [{"source": source, "row": row} for source, row in gone])
    options = {"seq_len": 64, "strategy": strategy, "exclude": listed, "shard_tokens": 9000}
    pack_job(PackOptions(dataset=dataset.path, out=tmp_path / "out", group_documents=40, **options), Observer())
    packed = lmshard.open(tmp_path / "out")
    run("verify", packed.path)
    assert whole_documents(packed) == {name: tokens for name, tokens in documents.items() if name not in gone}
    assert packed.packing["excluded_documents"] == packed.packing["dropped_documents"] == len(gone)
    assert packed.packing["excluded_tokens"] == sum(len(documents[name]) for name in gone)
    predicted = run_json("pack", dataset.path, "--seq-len", 64, "--exclude", listed, "--dry-run")["strategies"]
    assert {report["excluded_documents"] for report in predicted} == {len(gone)}


def test_pack_with_a_list_that_changes(tokenize, texts, tmp_path):
    def grown(number):
        source = write_jsonl(tmp_path / f"{number}.jsonl", texts[20 * number : 20 * number + 20])
        listed.append({"source": str(source), "row": 3})
        write_jsonl(tmp_path / "bad.jsonl", listed)
        return tokenize(source, "--append", "--val-tokens", 0, out=tmp_path / "out")

    listed = []
    command = (
        "pack",
        tmp_path / "out",
        "-o",
        tmp_path / "packed",
        "--seq-len",
        64,
        "--exclude",
        tmp_path / "bad.jsonl",
    )
    for number in range(2):
        grown(number)
        assert "warning" not in run(*command, "--append").stderr
    assert "already complete" in run(*command).stdout
    assert "--exclude named other documents" in run(*command[:-2], code=1).stderr
    listed.append({"source": str(tmp_path / "0.jsonl"), "row": 4})
    data = grown(2)
    result = run(*command, "--append")
    assert ("give the list to the loader" in result.stderr, "3 documents of those dropped" in result.stdout) == (
        True,
        True,
    )
    assert whole_documents(data).keys() - whole_documents(lmshard.open(tmp_path / "packed")).keys() == {
        (source, 3) for source in data.sources
    }
    run("verify", tmp_path / "packed")
    write_jsonl(tmp_path / "bad.jsonl", [{"source": source} for source in data.sources])
    assert "leaves nothing" in run(*command, "--overwrite", code=1).stderr


@pytest.mark.parametrize("rows", [[5000], []])
def test_a_list_that_excludes_nothing_is_warned_of(dataset, tmp_path, rows, inline):
    listed = write_jsonl(tmp_path / "bad.jsonl", [{"source": dataset.sources[0], "row": row} for row in rows])
    commands = [
        ("pack", "--seq-len", 256, "-o", tmp_path / "packed"),
        ("pack", "--seq-len", 256, "--dry-run"),
        ("export", "--format", "llmc", "-o", tmp_path / "export"),
    ]
    for command in commands:
        assert run(*command, dataset.path, "--exclude", listed).stderr.count("leaves nothing out") == 1


def test_an_append_warns_only_of_a_list_that_misses_the_new_documents(tokenize, texts, tmp_path, inline):
    items = []
    for day, row, is_warned_of in [(0, 2, False), (1, None, False), (2, 5000, True)]:
        source = write_jsonl(tmp_path / f"{day}.jsonl", texts[day * 5 : day * 5 + 5])
        data = tokenize(source, "--append", "--val-tokens", 0, out=tmp_path / "out")
        if row:
            items.append({"source": str(source), "row": row})
        listed = write_jsonl(tmp_path / "bad.jsonl", items)
        result = run("pack", data.path, "-o", tmp_path / "packed", "--seq-len", 256, "--append", "--exclude", listed)
        assert ("leaves nothing out" in result.stderr) == is_warned_of
        assert "does not keep that list" not in result.stderr


def test_an_append_without_the_list_says_so_if_it_adds_anything(tokenize, texts, tmp_path, inline):
    first, second = (write_jsonl(tmp_path / f"{day}.jsonl", texts[day * 5 : day * 5 + 5]) for day in range(2))
    data = tokenize(first, "--val-tokens", 0)
    command = "pack", data.path, "-o", tmp_path / "packed", "--seq-len", 256, "--append"
    run(*command, "--exclude", write_jsonl(tmp_path / "bad.jsonl", [{"source": str(first), "row": 2}]))
    assert "does not keep that list" not in run(*command).stderr
    tokenize(second, "--append", out=data.path)
    assert "does not keep that list" in run(*command).stderr


@pytest.mark.slow
def test_python_takes_a_list(dataset, tmp_path):
    items = [{"source": dataset.sources[0], "row": np.int64(7), "unpicklable": lambda: None}]
    packed = lmshard.pack(dataset, tmp_path / "packed", seq_len=256, exclude=items, workers=1, quiet=True)
    assert packed.packing["excluded_documents"] == 1
    with pytest.warns(lmshard.LmshardWarning, match="leaves nothing out"):
        lmshard.export(packed, tmp_path / "export", format="parquet", exclude=iter(items), quiet=True)
    with pytest.raises(lmshard.LmshardError, match="counted in other data"):
        lmshard.export(dataset, tmp_path / "other", format="llmc", exclude=[items[0] | {"content_id": "0-0-0"}])
    with pytest.raises(lmshard.LmshardError, match="item 0"):
        lmshard.export(dataset, tmp_path / "other", format="llmc", exclude=[{"row": 7}])
