"""select, against a plain Python model."""

import json
import random
import shutil
import warnings
from collections import Counter

import numpy as np
import pytest

import lmshard
from lmshard.display import Observer
from lmshard.jobs.select.job import select as select_job
from lmshard.jobs.select.scan import ScanDocuments
from lmshard.options.commands import SelectOptions, Sizes
from lmshard.runner import workspace
from lmshard.runner.local import LocalExecutor
from tests import vocabularies
from tests.support import (
    ROOT,
    Tokenize,
    everything,
    files,
    finish,
    pack,
    receipts,
    run,
    spawn,
    wait_for,
    write,
    write_jsonl,
)

SMALL = Sizes(part_tokens=3000, part_documents=40, run_tokens=9000, fan_in=3, direct_runs=1, group_documents=90)


@pytest.fixture(scope="module")
def parents(tmp_path_factory, tiny, texts):
    """Two corpora that share some texts, each with copies of its own."""
    folder, rng = tmp_path_factory.mktemp("parents"), random.Random(0)
    made = []
    for name, some in (("web", texts[:300]), ("news", texts[200:450])):
        records = [
            {"id": f"{name}{n}", "score": rng.randrange(5), "text": text} for n, text in enumerate(some + some[:40])
        ]
        source = write_jsonl(folder / f"{name}.jsonl", records)
        flags = ("--keep", "id,score", "--shard-tokens", "20k", "--val-tokens", "10%")
        made.append(Tokenize(folder, tiny)(source, *flags, out=folder / name))
    return made


@pytest.fixture
def select(tmp_path):
    def run_it(*arguments, code=0, out=None):
        run_it.out = out or tmp_path / f"selection{len(list(tmp_path.glob('selection*')))}"
        run_it.result = run("select", *(getattr(each, "path", each) for each in arguments), "-o", run_it.out, code=code)
        return run_it.result.stderr if code else lmshard.open(run_it.out)

    return run_it


def documents(data, split="train"):
    """All that a selection must carry over, but for `_part`."""
    return [
        (
            tuple(each.tokens.tolist()),
            tuple(each.loss_mask.tolist()),
            each.source,
            each.row,
            row.get("id"),
            row.get("score"),
        )
        for each, row in zip(data.documents(split), data.table(split).to_pylist())
    ]


def contents(data, split="train"):
    return [each[0] for each in documents(data, split)]


@pytest.mark.parametrize("seed", range(10))
def test_against_a_model(parents, tmp_path, seed, inline):
    rng = random.Random(seed)
    dedup, shuffle, parts, expected, seen = rng.random() < 0.5, rng.random() < 0.5, [], [], set()
    chosen = [rng.choice(parents) for _ in range(rng.randint(1, 3))]
    val = [each for parent in dict.fromkeys(chosen) for each in documents(parent, "val")]
    for number, parent in enumerate(chosen):
        least, rows = 4 - number - rng.randrange(2), rng.sample(range(1, 250), 20)
        left = [each for each in documents(parent) if each[3] not in rows and each[5] >= least and len(each[0]) > 30]
        left = [each for each in left if each[0] not in {held[0] for held in val}]
        left = [each for each in left if not dedup or not (each[0] in seen or seen.add(each[0]))]
        sample = rng.choice([{}, {"sample": 0.5}, {"sample_docs": 7}, {"sample_tokens": 700}])
        exclude = [{"source": parent.sources[0], "row": row} for row in rows]
        where = f"score >= {least} and _tokens > 30"
        parts.append({"dataset": parent.path, "name": f"p{number}", "where": where, "exclude": exclude, **sample})
        parts[-1]["repeat"] = rng.randint(1, 3)
        expected.append(left)

    def selected(name, sizes):
        options = {"dedup": dedup, "shuffle": shuffle, "shard_tokens": "9k", "sizes": sizes, "seed": seed}
        select_job(SelectOptions(datasets=parts, out=tmp_path / name, **options), Observer())
        return lmshard.open(tmp_path / name)

    data = selected("a", Sizes())
    assert everything(selected("b", SMALL).path) == everything(data.path)
    assert documents(data, "val") == val
    labelled = list(zip(documents(data), data.table()["_part"].to_pylist()))
    in_order = []
    for part, left in zip(parts, expected):
        counts = Counter(each for each, label in labelled if label == part["name"])
        taken = [each for each in left if each in counts]
        assert counts == dict.fromkeys(taken, part["repeat"])
        if "sample_tokens" in part:
            lengths = [len(each[0]) for each in taken]
            assert sum(lengths) - max(lengths) < 700 <= sum(lengths)
        else:
            assert len(taken) == part.get("sample_docs", round(part.get("sample", 1) * len(left)))
        in_order += taken * part["repeat"]
    assert (documents(data) == in_order) != shuffle
    run("verify", data.path, "--against-source", 9)


def test_all_of_a_dataset_is_that_dataset(select, parents):
    data = select(parents[0], "--shard-tokens", "20k")
    assert (files(data), data.fingerprint) == (files(parents[0]), parents[0].fingerprint)
    assert data.manifest["format_version"] == 1


def test_samples_are_nested_and_go_by_content(select, parents, tokenize):
    web = parents[0]
    small, large = (contents(select(web, "--sample", share)) for share in ("10%", "30%"))
    assert Counter(small) < Counter(large) and set(contents(select(web, "--sample-docs", 9))) < set(small)
    assert len(select(select.out, "--sample", "34%").documents()) == 3
    assert set(contents(select(web, "--sample", "10%", "--seed", 1))) != set(small)
    shuffled = tokenize(web.sources[0], "--shuffle", "--val-tokens", "10%")
    assert sorted(contents(select(shuffled, "--sample", "10%"))) == sorted(small)


def test_validation_is_each_parents_once(select, parents, tmp_path):
    web, news = parents
    arms = [select(web, "--where", f"score >= {least}") for least in (1, 4)]
    assert next(iter(files(arms[0]).values())) == next(iter(files(web).values()))
    merged = select(arms[0], news, arms[1], "--dedup")
    again = select(news, merged, web)
    assert documents(merged, "val") == documents(web, "val") + documents(news, "val")
    assert documents(again, "val") == documents(news, "val") + documents(web, "val")
    assert not set(contents(again)) & set(contents(again, "val"))
    rows = [pack(arm, tmp_path / f"rows{n}", "--seq-len", 64, "--overlong", "drop") for n, arm in enumerate(arms)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for sources in ([*arms, web], rows):
            lmshard.Loader({str(each.path): 1 for each in sources}, 64, 1)


def test_text_joins_chat_and_is_trained_whole(select, parents, chat_dataset, tmp_path):
    config = {"shuffle": True, "dedup": True, "parts": [{"dataset": str(chat_dataset.path), "repeat": 2}]}
    config["parts"].append({"dataset": str(parents[0].path), "where": "score >= 4", "sample-tokens": "2k"})
    data = select("--config", write(tmp_path / "mix.yaml", json.dumps(config)))
    assert data.manifest["kind"] == "chat" and "web: 2," in select.result.stdout
    chats, texts = Counter(documents(chat_dataset) * 2), Counter(documents(parents[0]))
    assert chats < Counter(documents(data)) < chats + texts
    run("verify", data.path)
    assert "different options" in run("verify", data.path, "--against-source", 1, code=1).stderr
    rows = pack(data, tmp_path / "rows", "--seq-len", 2048)
    assert rows.table()["_trained_tokens"].to_numpy().sum() == data.table()["_trained_tokens"].to_numpy().sum()
    assert Counter(rows.table()["_part"].to_pylist()) == Counter(data.table()["_part"].to_pylist())


def test_a_selection_needs_neither_corpus_nor_parent(select, parents, tmp_path):
    copy = shutil.copytree(parents[0].path, tmp_path / "web")
    data = select(copy, "--where", "score == 2")
    shutil.rmtree(copy)
    assert documents(data) == [each for each in documents(parents[0]) if each[5] == 2]
    assert data.decode(next(lmshard.Loader(data.path, 8, 1))["input_ids"][0])


@pytest.mark.parametrize("release", ["v1", "v2"])
@pytest.mark.parametrize("kind", ["text", "chat"])
def test_released_datasets(select, release, kind):
    old = lmshard.open(ROOT / "tests/compat" / release / kind)
    least = int(np.median([len(each.tokens) for each in old.documents()]))
    data = select(old, "--where", f"_tokens >= {least}")
    assert documents(data) == [each for each in documents(old) if len(each[0]) >= least]
    assert documents(data, "val") == documents(old, "val")


def test_refusals(select, parents, tokenize, tiny, choice_dataset, tmp_path):
    web = parents[0]
    assert "Did you mean 'score'" in select(web, "--where", "scor > 1", code=1)
    assert "is packed" in select(pack(web, tmp_path / "rows", "--seq-len", 64), code=1)
    assert "does not write over" in select(web, "--overwrite", out=web.path, code=1)
    assert "multiple choice" in select(web, choice_dataset, code=1)
    assert "BOS or EOS" in select(web, tokenize(web.sources[0], "--no-eos"), code=1)
    worded = write_jsonl(tmp_path / "worded.jsonl", [{"text": "a", "score": "high"}])
    assert "'score' holds text" in select(web, tokenize(worded, "--keep", "score"), code=1)
    tokenize.tokenizer = vocabularies.train_tiny(tmp_path / "other.json", 600)
    assert "different tokenizers" in select(web, tokenize(worded), code=1)
    assert "Give one" in select(web, "--sample", "1%", "--sample-docs", 1, code=2)
    config = write(tmp_path / "a.yaml", f"parts: [{{dataset: {web.path}, repeats: 2}}]")
    assert "Did you mean 'repeat'" in select("--config", config, code=2)

    out = tmp_path / "corrected"  # each of these stops in mid-run, and the next command needs no --overwrite
    assert "compares the text" in select(web, "--where", "id > 1", out=out, code=1)
    assert "No training document" in select(web, "--where", "score > 9", out=out, code=1)
    assert "Ask for fewer" in select(web, "--dedup", "--sample-docs", "1M", out=out, code=1)
    assert len(select(web, "--dedup", "--sample-docs", 5, out=out).documents()) == 5
    assert "other documents" in select(web, "--dedup", "--sample-docs", 6, out=out, code=1)


def test_tokenizers_must_match_their_added_tokens_alike(select, parents, tokenize, tiny, tmp_path):
    source = json.loads(tiny.read_text())
    source["added_tokens"][1]["lstrip"] = True
    tokenize.tokenizer = write(tmp_path / "other.json", json.dumps(source))
    assert "another lstrip" in select(parents[0], tokenize(write_jsonl(tmp_path / "a.jsonl", ["a"])), code=1)


def test_an_annotation_between_two_scans_stops_the_run(select, parents, tmp_path, monkeypatch):
    web, scan = shutil.copytree(parents[0].path, tmp_path / "web"), ScanDocuments.run
    scores = write_jsonl(tmp_path / "scores.jsonl", [{"id": f"web{n}", "score": 9} for n in range(340)])

    def annotating(work, report):
        scanned = scan(work, report)
        if work.shard == 1:
            run("annotate", web, scores, "--on", "id", "--overwrite")
        return scanned

    with monkeypatch.context() as patch:
        patch.setattr(ScanDocuments, "run", annotating)
        assert "was annotated while" in select(web, "--where", "score > 2", code=1)
    data = select(web, "--where", "score > 2", out=select.out)
    assert set(data.table()["score"].to_pylist()) == {9}


def test_the_list_of_a_flag_holds_beside_a_parts_own(select, parents, tmp_path):
    web, news = parents
    rows = [each[3] for each in documents(web)[:2]]
    lists = [write_jsonl(tmp_path / f"{row}.jsonl", [{"source": web.sources[0], "row": row}]) for row in rows]
    config = write(tmp_path / "a.yaml", f"parts: [{{dataset: {web.path}, exclude: {lists[0]}}}, {news.path}]")
    data = select("--config", config, "--exclude", lists[1])
    assert data.manifest["accounting"]["skipped"]["excluded"] == 2


def test_a_damaged_parent_is_not_copied(select, parents, tmp_path):
    copy = shutil.copytree(parents[0].path, tmp_path / "web")
    file = sorted(copy.glob("shards/*"))[1]
    tokens = np.load(file, mmap_mode="r+")
    tokens[700] ^= 1
    tokens.flush()
    assert f"{file.name} is damaged" in select(copy, code=1)


def test_a_run_resumes_after_any_task(parents, tmp_path, monkeypatch):
    def attempt(out):
        flags = {"sample": "50%", "dedup": True, "shuffle": True, "repeat": 2, "shard_tokens": "30k"}
        sizes = Sizes(run_tokens=30_000, fan_in=3, direct_runs=1)
        select_job(SelectOptions(datasets=[each.path for each in parents], out=out, sizes=sizes, **flags), Observer())

    def one_task(task, *arguments):
        done.append((task.stage, task.key))
        run_task(task, *arguments)
        raise KeyboardInterrupt

    attempt(tmp_path / "whole")
    done, run_task = [], workspace.run_task
    monkeypatch.setattr("lmshard.runner.stages.run_task", one_task)
    monkeypatch.setattr(LocalExecutor, "run", lambda self, tasks: (one_task(task) for task in tasks))
    while not (tmp_path / "broken/manifest.json").exists():
        try:
            attempt(tmp_path / "broken")
        except KeyboardInterrupt:
            continue
    assert len(done) == len(set(done)) > 20
    assert everything(tmp_path / "broken") == everything(tmp_path / "whole")


@pytest.mark.slow
def test_a_killed_run_and_the_functions(parents, tmp_path):
    web, flags = parents[0], {"repeat": 30, "shuffle": True, "shard_tokens": "5k"}
    command = ("select", web.path, "-o", tmp_path / "killed", "--repeat", 30, "--shuffle", "--shard-tokens", "5k")
    process = spawn(*command)
    wait_for(lambda: len(receipts(tmp_path / "killed", "assemble")) > 3)
    process.kill()
    process.communicate()
    finish(spawn(*command))
    data = lmshard.select([{"dataset": web}], tmp_path / "whole", quiet=True, **flags)
    assert everything(tmp_path / "killed") == everything(data.path)

    result = lmshard.annotate(
        data, write(tmp_path / "ids.txt", "web7\nweb8\nweb9\n"), on="id", as_="listed", quiet=True
    )
    assert result["matched"] == sum(data.table(split)["listed"].to_pylist().count(True) for split in data.splits) > 3
