"""tokenize, pack, export and verify from Python give what the commands give."""

import io
import os
import pydoc
import re
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest

import lmshard
from tests.support import decoded, files, jsonl, pack, run, run_json, write, write_jsonl

slow = pytest.mark.slow


@pytest.mark.parametrize("name", ["tokenize", "pack", "export", "verify", "find"])
def test_every_flag_is_a_keyword_that_help_lists(name):
    function, shown = getattr(lmshard, name), run(name, "--help").stdout
    flags = set(re.findall(r"^  (?:-\w, )?--([\w-]+)", shown, re.MULTILINE)) - {"json", "help"}
    listed = set(re.findall(r"^    (\w+): ", pydoc.render_doc(function, renderer=pydoc.plaintext), re.MULTILINE))
    assert listed - {"inputs", "dataset"} == {flag.replace("-", "_") for flag in flags}
    with pytest.raises(lmshard.LmshardError, match="Missing"):  # and no TypeError
        function(**dict.fromkeys(listed))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"shard_tokens": "lots"}, "--shard-tokens: 'lots' is no count"),
        ({"shard_tokens": True}, "--shard-tokens"),
        ({"max_docs": 1.5}, "--max-docs"),
        ({"val_from": "tail"}, "'tail' is not one of 'sample', 'head'"),
        ({"workers": 0}, "--workers: 0 is too small"),
        ({"seed": "x"}, "--seed"),
        ({"shuffle": "blocks"}, "neither true nor false"),
        ({"text_field": 3}, "--text-field"),
        ({"separator": ""}, "--separator"),
        ({"detach": True}, "--executor slurm"),
        ({"inputs": []}, "empty"),
        ({"inputs": {"a", "b"}}, "no order"),
        ({"inputs": ["a.jsonl", {"text": "a"}]}, "type dict"),
        ({"inputs": {"a.jsonl": 0.9}}, "type dict"),
        ({"inputs": io.StringIO("a line")}, "type StringIO"),
        ({"inputs": None}, "Missing argument"),
        ({"out": None}, "Missing option"),
    ],
)
def test_bad_values_are_refused_before_anything_runs(tmp_path, corpus, given, message):
    with pytest.raises(lmshard.LmshardError, match=message):
        lmshard.tokenize(**{"inputs": corpus, "out": tmp_path / "out"} | given)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["json", "sizes", "given", "command"])
def test_internal_fields_are_no_keywords(name):
    with pytest.raises(TypeError, match=rf"tokenize\(\) got an unexpected keyword argument '{name}'"):
        lmshard.tokenize("a", "out", **{name: None})


def test_a_mistyped_keyword():
    with pytest.raises(TypeError, match=r"'shard_token'\. Did you mean 'shard_tokens'"):
        lmshard.tokenize("a", "out", shard_token=5)


@slow
def test_the_same_bytes_as_the_commands(tokenize, tmp_path, tiny, corpus, capsys):
    data = lmshard.tokenize(
        [corpus], tmp_path / "a", tokenizer=tiny, shuffle=True, shard_tokens="20k", seed=np.int64(3)
    )
    assert data.manifest == tokenize(corpus, "--shuffle", "--shard-tokens", "20k", "--seed", 3).manifest
    packed = lmshard.pack(data, tmp_path / "b", seq_len=256, strategy="greedy", shard_tokens=2e4)
    assert files(packed) == files(
        pack(data, tmp_path / "c", "--seq-len", 256, "--strategy=greedy", "--shard-tokens=20k")
    )
    run("export", data.path, "-o", tmp_path / "d", "--format", "megatron")
    paths = lmshard.export(tmp_path / "a", tmp_path / "e", format="megatron")
    assert [path.name for path in paths] == ["train.bin", "train.idx", "val.bin", "val.idx"]
    assert [path.read_bytes() for path in paths] == [(tmp_path / "d" / path.name).read_bytes() for path in paths]
    assert lmshard.verify(packed, against_source=5) == run_json("verify", packed.path, "--against-source", 5)
    shown = capsys.readouterr()
    assert shown.out == ""
    assert [
        stage
        for stage in ("tokenizing", "writing output", "exporting", "verifying")
        if f"{stage}: 100%" not in shown.err
    ] == []


@slow
def test_dry_runs_and_configs(tmp_path, tiny, corpus, dataset, texts, capfd):
    config = write(tmp_path / "c.yaml", f"inputs: {corpus}\ntokenizer: {tiny}\nmax_docs: 9\nval_tokens: 0\nquiet: yes")
    assert lmshard.tokenize(config=config, dry_run=True)["documents"] == 9
    assert decoded(lmshard.tokenize(out=tmp_path / "a", config=config, max_docs=4)) == texts[:4]
    compared = lmshard.pack(dataset, seq_len=64, dry_run=True)
    assert compared == run_json("pack", dataset.path, "--seq-len", 64, "--dry-run")["strategies"]
    assert capfd.readouterr() == ("", "")


@slow
def test_a_separator_is_taken_as_python_spells_it(tmp_path, tiny):
    source = write(tmp_path / "a.txt", "a\\newpage b\nc")
    data = lmshard.tokenize(source, tmp_path / "a", tokenizer=tiny, separator="\\newpage ", val_tokens=0)
    assert decoded(data) == ["a", "b\nc"]


@slow
def test_warnings_are_python_warnings_at_the_callers_line(tmp_path, tiny):
    source = write(tmp_path / "a.jsonl", jsonl(["a", {"body": "b"}]) + b"broken\n")
    options = {"tokenizer": tiny, "on_error": "skip", "max_errors": "70%", "quiet": True}
    with pytest.warns(lmshard.LmshardWarning) as caught:
        lmshard.tokenize(source, tmp_path / "a", **options)
    expected = ["too small to split", "1 record that lacked the field", "1 bad record"]
    assert [words in str(warning.message) for warning, words in zip(caught, expected, strict=True)] == [True] * 3
    assert {warning.filename for warning in caught} == {__file__}
    with warnings.catch_warnings(), pytest.raises(lmshard.LmshardWarning):
        warnings.simplefilter("error")
        lmshard.tokenize(source, tmp_path / "b", **options)


@slow
def test_a_failure_that_is_caught_prints_nothing(tmp_path, capfd):
    for _ in range(8):
        with pytest.raises(lmshard.LmshardError, match="is not a folder"):
            lmshard.verify(tmp_path / "none")
    assert capfd.readouterr() == ("", "")


@slow
def test_failures_are_raised(tmp_path, tiny, dataset):
    with pytest.raises(lmshard.LmshardError, match=r"a\.jsonl, line 2"):
        lmshard.tokenize(write(tmp_path / "a.jsonl", '{"text": "a"}\nbroken'), tmp_path / "a", tokenizer=tiny)
    with pytest.raises(lmshard.LmshardError, match="Not a directory"):
        lmshard.pack(dataset, tmp_path / "a.jsonl/below", seq_len=8)
    copy = shutil.copytree(dataset.path, tmp_path / "copy")
    write(copy / "index/index_i_000001.npy", "damaged")
    with pytest.raises(lmshard.LmshardError, match=r"index_i_000001\.npy does not match its checksum"):
        lmshard.verify(copy)


@slow
def test_a_pipe_that_the_caller_has_open(tmp_path, tiny, texts):
    with subprocess.Popen(["cat", write_jsonl(tmp_path / "a.jsonl", texts)], stdout=subprocess.PIPE) as cat:
        data = lmshard.tokenize(f"/dev/fd/{cat.stdout.fileno()}", tmp_path / "a", tokenizer=tiny, val_tokens=0)
    assert decoded(data) == texts


@slow
def test_a_type_checker_knows_the_keywords_and_the_results(tmp_path):
    program = """import pathlib, lmshard
data: lmshard.Dataset = lmshard.tokenize(["a"], "out", shuffle=True, shard_tokens="100M", config=pathlib.Path())
lmshard.pack(data, "packed", seq_len=2048).tokens()
lmshard.tokenize("a", "out", shufle=True)
lmshard.pack("a", "out", seq_len=8, strategy="best")
lmshard.export(dataset=data, out=pathlib.Path(), format="llmc", exclude=[{"source": "a", "row": 1}]).pop()
lmshard.tokenize(inputs=["a"], dry_run=True)["tokens"], lmshard.find(data, text=["a"])["hits"]
lmshard.verify(data, against_source=[1])
lmshard.verify(data).tokens()
"""
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", write(tmp_path / "use.py", program)]
    lines = subprocess.run(command, capture_output=True, text=True, cwd=os.path.dirname(lmshard.__path__[0])).stdout
    assert {line.split(":")[1] for line in lines.splitlines() if ": error:" in line} == {"4", "5", "8", "9"}
