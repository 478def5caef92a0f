"""Excluded documents become padding, and nothing else moves."""

import gzip
import json
import os
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from lmshard import LmshardError, LmshardWarning, Loader
from tests.jobs.finding import train
from tests.support import Tokenize, counting, jsonl, pack, run, run_json, write, write_jsonl

FIELDS = ("input_ids", "targets", "labels", "attention_mask", "position_ids", "segment_ids", "cu_seqlens")
FIELDS += ("sample_ids", "source_ids")

pytestmark = pytest.mark.filterwarnings("error::lmshard.LmshardWarning")


def some_of(data, share, seed=0):
    documents = [document for split in data.splits for document in data.documents(split)]
    names = sorted({(document.source, document.row) for document in documents})
    return [
        {"source": source, "row": row} for source, row in random.Random(seed).sample(names, int(share * len(names)))
    ]


def excluded_places(data, listed, split):
    """A flag for each token of the split, from the files alone."""
    names = {(item["source"], item["row"]) for item in listed}
    flags = []
    for shard in data.manifest["shards"]:
        if (shard["number"] == 0) == (split == "val"):
            flags.append(np.zeros(shard["tokens"], bool))
            for entry in np.load(data.path / f"index/index_i_{shard['number']:06}.npy"):
                flags[-1][entry["start"] : entry["end"]] = (data.sources[entry["file"]], entry["row"]) in names
    return np.concatenate([*flags, np.zeros(100, bool)])


@pytest.mark.parametrize("split", ["train", "val"])
@pytest.mark.parametrize("strategy", [None, "best-fit", "concat", "pad"])
def test_only_the_listed_documents_change(dataset, chat_dataset, tmp_path, strategy, split):
    sources = [dataset, chat_dataset]
    if strategy:
        options = ("--seq-len", 64, "--strategy", strategy, "--overlong", "split")
        sources = [pack(data, tmp_path / str(n), *options) for n, data in enumerate(sources)]
    first, second = some_of(sources[0], 0.3), some_of(sources[1], 0.5)
    flags = [excluded_places(data, first + second, split) for data in sources]
    for data, listed in ((sources[0], first), (dict.fromkeys(sources, 1), first + second)):
        options = {"split": split, "fields": FIELDS, "max_samples": None if split == "val" else 700}
        plain, loader = Loader(data, 64, 9, **options), Loader(data, 64, 9, exclude=listed, **options)
        tokens = 0
        for expected, batch in zip(plain, loader, strict=True):
            picks = zip(expected["source_ids"], expected["sample_ids"])
            hit = np.array([flags[s][n * 64 : n * 64 + 65] if n >= 0 else [False] * 65 for s, n in picks])
            tokens += hit[:, :-1].sum()
            expected["input_ids"][hit[:, :-1]] = sources[0].pad_id
            expected["labels"][hit[:, :-1]] = expected["targets"][hit[:, 1:]] = -100
            expected["attention_mask"][hit[:, :-1]] = expected["segment_ids"][hit[:, :-1]] = 0
            assert all(np.array_equal(batch[field], expected[field]) for field in FIELDS)
        assert loader.excluded_tokens == tokens
        assert tokens or split == "val"


@pytest.mark.parametrize("packed", [False, True])
def test_an_epoch_counts_each_document_once(dataset, tmp_path, packed):
    data = pack(dataset, tmp_path / "packed", "--seq-len", 32) if packed else dataset
    documents = dataset.documents()[:-5:3]
    listed = [{"source": document.source, "row": document.row} for document in documents]
    ranks = [Loader(data, 32, 50, epochs=1, rank=rank, world_size=2, exclude=listed * 2) for rank in range(2)]
    for loader in ranks:
        list(loader)
    assert sum(loader.excluded_documents for loader in ranks) == len(documents)
    assert sum(loader.excluded_tokens for loader in ranks) == sum(len(document.tokens) for document in documents)


def test_a_whole_source_by_its_relative_path(tokenize, tmp_path, monkeypatch):
    data = tokenize(*(write_jsonl(tmp_path / f"{word}.jsonl", [word * 3] * 30) for word in "xy"), "--val-tokens", 0)
    monkeypatch.chdir(tmp_path)
    loader = Loader(data, 8, 100, epochs=1, fields=("text",), exclude=[{"source": "x.jsonl"}])
    text = "".join(next(loader)["text"])
    assert "xx" not in text
    assert text.count("y") > 80


def test_an_excluded_question_is_served_like_filling(choice_dataset):
    listed = [{"source": choice_dataset.sources[0], "row": 2}]
    plain = next(Loader(choice_dataset, 256, 3, split="val"))
    loader = Loader(choice_dataset, 256, 3, split="val", exclude=listed)
    batch = next(loader)
    assert all(np.array_equal(batch[field][[0, 2]], plain[field][[0, 2]]) for field in plain)
    assert (batch["answer_token_id"][1], batch["attention_mask"][1].sum(), batch["targets"][1].max()) == (-100, 0, -100)
    assert (loader.excluded_documents, loader.excluded_tokens) == (1, plain["attention_mask"][1].sum())


def test_the_pieces_of_show_serve_as_they_are(dataset, tmp_path):
    step = ("show", dataset.path, "--step", 3, "--seq-len", 64)
    pieces = run_json(*step)["steps"][0]["rows"][0]["pieces"]
    lines = write(tmp_path / "a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, pieces)))
    for listed in (pieces, lines, str(write(tmp_path / "a.json", json.dumps(pieces, indent=1)))):
        loader = Loader(dataset, 64, exclude=listed, fields=("attention_mask",))
        loader.seek(3)
        assert next(pickle.loads(pickle.dumps(loader)))["attention_mask"].sum() == 0
    assert run(*step, "--exclude", lines).stdout.count("(excluded, and served as padding)") == len(pieces)


def test_show_marks_an_excluded_document(dataset, tmp_path):
    listed = write_jsonl(tmp_path / "bad.jsonl", [run_json("show", dataset.path, "--doc", 1)])
    marked = ["excluded" in run_json("show", dataset.path, "--doc", n, "--exclude", listed) for n in range(3)]
    assert marked == [False, True, False]


def test_a_state_loads_under_any_list(dataset):
    listed = some_of(dataset, 0.1)
    loader = Loader(dataset, 16, exclude=listed)
    next(loader)
    Loader(dataset, 16, exclude=listed[::-1] + listed).load_state_dict(loader.state_dict())
    Loader(dataset, 16, exclude=[]).load_state_dict(Loader(dataset, 16).state_dict())
    for saved, other in ((loader, None), (loader, listed[1:]), (Loader(dataset, 16), listed)):
        resumed = Loader(dataset, 16, exclude=other)
        with pytest.warns(LmshardWarning, match="exclusion list differs"):
            resumed.load_state_dict(saved.state_dict())
        assert resumed.position == saved.position


@pytest.mark.parametrize(
    "line",
    [
        '{"row": 1}',
        '{"source": "S", "content_id": "abc"}',
        '{"source": "S", "content_id": []}',
        "7",
        '"a"',
        "{",
        *(f'{{"source": "S", {rest}}}' for rest in ('"row": 0', '"row": null', '"rows": [1]')),
    ]
    + [f'{{"source": "S", "row": {row}}}' for row in ("true", '"3"', "1.5", "-1", "1" + "0" * 30)],
)
def test_a_faulty_line_is_named(dataset, tmp_path, line):
    good = json.dumps({"source": dataset.sources[0], "row": 1})
    with pytest.raises(LmshardError, match="line 5001"):
        Loader(dataset, 16, exclude=write(tmp_path / "bad.jsonl", f"{good}\n" * 5000 + line))


def test_what_names_no_source_is_refused(dataset, tmp_path):
    with pytest.raises(LmshardError, match=f"'corpus.jsonl', which is no source.*Did you mean '{dataset.sources[0]}'"):
        Loader(dataset, 16, exclude=[{"source": "corpus.jsonl", "row": 1}])
    with pytest.raises(LmshardError, match="bare folder"):
        Loader(counting(tmp_path, 99), 16, exclude=[{"source": "a"}])
    with pytest.raises(LmshardError, match="Cannot read the exclusion list"):
        Loader(dataset, 16, exclude=tmp_path / "absent.jsonl")
    with pytest.raises(LmshardError, match="a file's path or a list"):
        Loader(dataset, 16, exclude={"source": dataset.sources[0]})


def test_a_name_that_two_different_inputs_have(tokenize, tmp_path):
    sources = [tokenize(write_jsonl(tmp_path / "a.jsonl", [word] * 99), "--val-tokens", 0) for word in ("a", "bb")]
    with pytest.warns(LmshardWarning, match="2 inputs that may differ"):
        Loader(dict.fromkeys(sources, 1), 8, exclude=[{"source": tmp_path / "a.jsonl", "row": np.int64(1)}])


def records(word):
    return [{"text": f"{word} {n} {'spam' if n % 4 == 1 else 'fine'}", "n": n} for n in range(12)]


def spam_list(data, out):
    run("find", data.path, "--text", "spam", "-o", out, "--workers", 1)
    return out


def served(data, exclude):
    """Each source's text in order, at least once over."""
    batch = next(Loader(data, 8, 200, shuffle=False, fields=("text", "source_ids"), exclude=exclude))
    return "".join(batch["text"][row] for row in np.argsort(batch["source_ids"], kind="stable"))


@pytest.fixture
def corpus_of(tokenize, tmp_path, inline):
    """Writes files of records, unless they are None, and tokenizes them."""

    def make(files, *flags):
        paths = [write_jsonl(tmp_path / name, its) if its else tmp_path / name for name, its in files.items()]
        return tokenize(*paths, "--val-tokens", 0, *flags)

    return make


def test_a_list_follows_its_data(corpus_of, tmp_path):
    first = corpus_of({"a.jsonl": records("a"), "b.jsonl": records("b")})
    found = spam_list(first, tmp_path / "found")
    shown = [run_json("show", first.path, "--doc", n) for n in range(24) if n % 4 == 1]
    write(tmp_path / "new/z.jsonl.gz", gzip.compress(jsonl(records("a"))))
    moved = corpus_of({"new/y.jsonl": records("b"), "new/z.jsonl.gz": None})
    other_tokenizer = Tokenize(tmp_path / "other", train("byte-fallback", tmp_path / "tokenizer.json"))
    datasets = [moved, other_tokenizer(tmp_path / "new", "--val-tokens", 0)]
    datasets.append(corpus_of({"a.jsonl": None, "b.jsonl": None}, "--where", "n > 2"))
    datasets.append(corpus_of({"a.jsonl": None, "b.jsonl": None}, "--max-docs", 20))
    datasets.append(corpus_of({"b.jsonl": None}))
    for data in datasets:
        for listed in (found, shown):
            text = served(data, listed)
            assert ("spam" in text, "b 4 fine" in text) == (False, True)
    assert pack(moved, tmp_path / "packed", "--seq-len", 64, "--exclude", found).packing["excluded_documents"] == 6

    by_name = [{"source": item["source"], "row": item["row"]} for item in shown]
    assert Loader(first, 8, exclude=found).state_dict() == Loader(first, 8, exclude=by_name).state_dict()


@pytest.mark.parametrize("case", ["in place", "same time", "moved", "filtered", "cut short"])
def test_a_list_is_refused_on_changed_data(corpus_of, tmp_path, case):
    found = spam_list(corpus_of({"a.jsonl": records("a"), "b.jsonl": records("b")}), tmp_path / "found")
    folder, before = "new/" if case == "moved" else "", os.stat(tmp_path / "b.jsonl")
    changed = write_jsonl(tmp_path / f"{folder}b.jsonl", records("b")[::-1])
    if case == "same time":
        os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    flags = {"filtered": ("--where", "n > 2"), "cut short": ("--max-docs", 20)}.get(case, ())
    data = corpus_of({f"{folder}a.jsonl": records("a") if folder else None, f"{folder}b.jsonl": None}, *flags)
    with pytest.raises(LmshardError, match=r"rows of \S+b.jsonl were counted in other data.*Make the list again"):
        served(data, found)
    error = run("pack", data.path, "-o", tmp_path / "packed", "--seq-len", 64, "--exclude", found, code=1).stderr
    assert "counted in other data" in error


def test_another_separator_makes_other_rows(tokenize, tmp_path, inline):
    source = write(tmp_path / "a.txt", "one\nspam\n\nthree\nfour\n")
    lines, paragraphs = (tokenize(source, "--separator", each, "--val-tokens", 0) for each in ("\\n", "\\n\\n"))
    with pytest.raises(LmshardError, match="counted in other data"):
        served(paragraphs, spam_list(lines, tmp_path / "found"))


def test_a_mixture_of_two_versions_of_a_file(corpus_of, tmp_path):
    old, new = corpus_of({"a.jsonl": records("a")}), corpus_of({"a.jsonl": records("a")[::-1]})
    lists = [spam_list(data, tmp_path / f"found-{n}") for n, data in enumerate((old, new))]
    with pytest.warns(LmshardWarning, match="name nothing there"):
        assert "spam" in served({old: 1, new: 1}, lists[0])
    both = write(tmp_path / "both", b"".join(map(Path.read_bytes, lists)))
    text = served({old: 1, new: 1}, both)
    assert ("spam" in text, "a 2 fine" in text) == (False, True)


def test_a_list_must_match_some_source(corpus_of, tmp_path):
    first, second = corpus_of({"x/a.jsonl": records("a")}), corpus_of({"y/a.jsonl": records("b")})
    with pytest.raises(LmshardError, match=r"is no source of.*Make the list again"):
        served(second, spam_list(first, tmp_path / "found"))
    by_hand = [{"source": first.sources[0], "row": 1}, {"source": "a.jsonl", "row": 3}]
    with pytest.warns(LmshardWarning, match=f"'a.jsonl', which is no source.*Did you mean '{first.sources[0]}'"):
        text = served(first, by_hand)
    assert ("a 0 fine" in text, "a 2 fine" in text) == (False, True)


def test_a_released_dataset_takes_what_show_writes():
    released = Path(__file__).parents[1] / "compat/v1/text"
    listed = [run_json("show", released, "--doc", 0)]
    loader = Loader(released, 8, 500, epochs=1, exclude=listed)
    next(loader)
    assert loader.excluded_documents == 1


def test_a_content_id_keeps_its_form(tokenize, tmp_path):
    """Lists outlive releases. The middle part is of the file's path, so it differs from run to run."""
    data = tokenize(write_jsonl(tmp_path / "a.jsonl", records("a")), "--val-tokens", 0)
    digest, _, reading = run_json("show", data.path, "--doc", 0)["content_id"].split("-")
    assert (digest, reading) == (data.inputs[0]["digest"]["hash"], "df2fcecc")
