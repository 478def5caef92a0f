"""Inputs that are objects of the caller's: datasets, tables and iterables."""

import datetime
import itertools
import json
import os
import signal
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest

import lmshard
from tests import vocabularies
from tests.support import conversations, decoded, files, finish, start, write, write_jsonl

slow = pytest.mark.slow


@pytest.fixture
def make(tmp_path, tiny):
    def make(data, out="out", **options):
        return lmshard.tokenize(data, tmp_path / out, **{"tokenizer": tiny, "val_tokens": 0, "quiet": True} | options)

    return make


@slow
def test_a_dataset_is_read_as_it_now_is_and_known_by_its_content(make, tokenize, tmp_path, texts):
    datasets = pytest.importorskip("datasets")
    whole = datasets.Dataset.from_dict({"text": texts, "id": range(len(texts))})
    chosen = whole.filter(lambda record: record["id"] % 3).shuffle(seed=1).select(range(300))
    data = make(chosen, keep="id")
    assert files(data) == files(tokenize(write_jsonl(tmp_path / "in/a.jsonl", chosen), "--val-tokens", 0))
    assert data.table()["id"].to_pylist() == list(chosen["id"])
    assert make(chosen.flatten_indices(), keep="id").manifest == data.manifest
    with pytest.raises(lmshard.LmshardError, match=r"other inputs.*--overwrite.*overwrite=True, append=True"):
        make(chosen.shuffle(seed=2), keep="id")
    assert [word for word in (str(tmp_path), "/proc", "/tmp") if word in json.dumps(data.manifest["inputs"])] == []
    assert sorted(os.listdir(tmp_path)) == ["in", "out", "out1"]
    with pytest.warns(lmshard.LmshardWarning, match="cannot be read again"):
        assert lmshard.verify(data, against_source=3, quiet=True)["ok"]
    upper = whole.select(range(5)).with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert decoded(make(upper, "upper")) == [text.upper() for text in texts[:5]]
    with pytest.raises(lmshard.LmshardError, match=r"dataset\['train'\]"):
        make(datasets.DatasetDict(train=whole))


@slow
def test_an_endless_generator_runs_in_the_callers_thread_up_to_a_limit(make, texts):
    def numbered():
        for number in itertools.count():
            assert threading.current_thread() is threading.main_thread()
            yield f"{number} {texts[number % 600]}\r\n\u2028\0"

    assert decoded(make(numbered(), max_docs=9000, workers=2)) == list(itertools.islice(numbered(), 9000))
    with pytest.raises(lmshard.LmshardError, match=r"an iterator.* cannot resume"):
        make(numbered(), max_docs=9000)


@slow
def test_an_append_takes_the_same_data_once_whatever_format_the_files_had(make, tmp_path, texts):
    make(write(tmp_path / "a", "first"), format="text", encoding="latin-1")
    for _ in range(2):
        data = make(iter(["é", *texts[:9]]), append=True)
    assert decoded(data) == ["first", "é", *texts[:9]]


@slow
@pytest.mark.parametrize("first", ["Hello world", "and/or\nsetup.py"])
def test_a_list_of_texts(make, first):
    assert decoded(make([first, "word", "a/b"])) == [first, "word", "a/b"]


@slow
@pytest.mark.parametrize("given", [["", " = Title = \n", "A game.\n"], ["Pi is 3.14", "Is it?", "It is."], ["你好。"]])
def test_a_list_whose_first_text_is_odd(make, given):
    assert decoded(make(given)) == list(filter(None, given))


@slow
def test_a_column_with_a_null(make):
    pandas, given = pytest.importorskip("pandas"), ["One text.", None, "and/or"]
    for name, column in {"arrow": pa.chunked_array([given]), "pandas": pandas.Series(given, dtype="string")}.items():
        assert decoded(make(column, name)) == ["One text.", "and/or"]


@slow
@pytest.mark.parametrize("mistake", [{"tokenizer": "./absent"}, {"shard_tokens": "lots"}])
def test_a_generator_that_a_refused_call_has_read_from_is_not_taken_for_whole(make, mistake):
    given = (f"Text number {number}." for number in range(200_000))
    with pytest.raises(lmshard.LmshardError):
        make(given, **mistake)
    with pytest.raises(lmshard.LmshardError, match="Make it again"):
        make(given)
    assert next(given).startswith("Text number")  # it is still the caller's


@slow
def test_texts_that_are_taken_for_names_are_told_the_remedy(make):
    make(["A first text."])
    for texts, options in ((["hello", "world"], {}), (["Is it?\n" * 999], {"append": True})):
        with pytest.raises(lmshard.LmshardError, match="give them as records") as refusal:
            make(texts, **options)
        assert len(str(refusal.value)) < 600
    assert decoded(make([{"text": "Is it?"}], append=True)) == ["A first text.", "Is it?"]


@slow
def test_records_and_their_validation(make, tokenize, tmp_path):
    records, template = conversations(30), vocabularies.template("smollm2")
    train, val = write_jsonl(tmp_path / "a.jsonl", records[:25]), write_jsonl(tmp_path / "b.jsonl", records[25:])
    others = {"n": np.int64(3), "day": datetime.date.today(), "score": float("nan")}
    given = (record | others for record in records[:25])
    data = make(given, val_input=records[25:], val_tokens=None, chat_template=template)
    assert files(data) == files(tokenize(train, "--val-input", val, "--chat-template", template))


@slow
def test_a_generator_that_fails_leaves_no_dataset(make, tmp_path, texts):
    def failing():
        yield from texts * 5
        raise OSError("mine")

    with pytest.raises(OSError, match="mine"):
        make(failing())
    assert not (tmp_path / "out/manifest.json").exists()


@slow
def test_a_caller_that_is_killed_leaves_no_dataset(tmp_path, tiny):
    program = f"""import os, lmshard
def texts():
    yield from (f"text number {{n}}" for n in range(50_000))
    os.kill(os.getpid(), 9)
lmshard.tokenize(texts(), "out", tokenizer={str(tiny)!r})"""
    finish(start([sys.executable, "-c", program], cwd=tmp_path), code=-signal.SIGKILL)
    assert not (tmp_path / "out/manifest.json").exists()


@slow
def test_a_table_annotates_and_names_stay_names(make, tmp_path, texts):
    pandas = pytest.importorskip("pandas")
    source = write_jsonl(tmp_path / "a b.jsonl", [{"text": text, "id": n} for n, text in enumerate(texts[:3])])
    data = make(map(str, [source]), keep="id")
    lmshard.annotate(data, pandas.DataFrame({"id": [2, 0], "a": [0.5, 1.5]}, index=[7, 3]), on="id", quiet=True)
    lmshard.annotate(data, pa.table({"id": [1], "b": ["x"]}), on="id", quiet=True)
    assert data.table().select(["a", "b"]).to_pydict() == {"a": [1.5, None, 0.5], "b": [None, "x", None]}


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        (["my corpus/train", "another"], {}, "give them as records"),
        (["my corpus.jsonl"], {}, "give them as records"),
        (["my corpus", __file__], {}, "give them as records"),
        (itertools.chain(["and/or"], itertools.repeat("a text")), {}, "give them as records"),
        ([{"text": "a"}, {"text": object()}], {}, "Item 2 of the list"),
        ([{"text": b"\xff"}], {}, "Item 1 of the list"),
        ([pa.table({"text": ["a"]})], {}, "join several"),
        (iter([]), {}, "empty"),
        ({"text": ["a text"]}, {}, "pyarrow.table"),
        ([{"text": "a"}], {"executor": "slurm"}, "A cluster cannot see"),
        ([{"text": "a"}], {"shard_tokens": "lots"}, r"--shard-tokens.*shard_tokens=\.\.\."),
    ],
)
def test_what_is_refused_before_anything_runs(make, tmp_path, given, options, words):
    with pytest.raises(lmshard.LmshardError, match=words):
        make(given, **options)
    assert os.listdir(tmp_path) == []
