"""--keep, annotate and inspect --by, against the records themselves and DuckDB."""

import csv
import gzip
import json
import pickle
import random
import shutil
from collections import Counter
from datetime import datetime, timezone

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lmshard
from lmshard.jobs.output import Output
from lmshard.read.fields import Fields
from tests import vocabularies
from tests.support import ROOT, conversations, everything, files, jsonl, pack, run, run_json, write, write_jsonl

KEEP = "id,score,meta.lang"


def records_of(texts, seed=0):
    rng = random.Random(seed)
    return [
        {
            "id": f"é{number}",
            "text": text,
            "score": rng.choice([rng.randrange(5), rng.randrange(50) / 10, None]),
            "meta": {"lang": rng.choice(["en", "de"])},
        }
        for number, text in enumerate(texts)
    ]


def kept(record):
    return {"id": record["id"], "score": record["score"], "meta.lang": record["meta"]["lang"]}


def save(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, row_group_size=70)
    elif path.suffix == ".csv":
        with open(path, "w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(records[0]))
            writer.writeheader()
            writer.writerows(records)
    elif path.suffix == ".json":
        write(path, json.dumps(records))
    else:
        write(path, gzip.compress(jsonl(records)) if path.suffix == ".gz" else jsonl(records))
    return path


def by_text(data):
    """Each document's fields. The table must say the same."""
    found = {}
    for split in data.splits:
        for document, row in zip(data.documents(split), data.table(split).to_pylist(), strict=True):
            tokens, trained = len(document.tokens), document.loss_mask.sum()
            built_in = {"_source": document.source, "_row": document.row, "_tokens": tokens, "_trained_tokens": trained}
            assert row == built_in | document.fields
            found[data.decode(document.tokens[:-1])] = document.fields
    return found


@pytest.fixture
def records(texts):
    return records_of(texts[:200])


@pytest.fixture
def web(tokenize, records, tmp_path):
    flags = ("--keep", KEEP, "--shard-tokens", "15k", "--val-tokens", "10%")
    return tokenize(save(tmp_path / "a.jsonl", records), *flags, out=tmp_path / "key=it's [1]")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.jsonl.gz", "a.json", "a.csv"])
@pytest.mark.parametrize("flags", [(), ("--where", "score >= 2", "--shuffle", "--dedup")])
def test_fields_follow_their_documents_and_change_no_shard(tokenize, records, tmp_path, name, flags):
    blank = records[0] | {"id": "blank", "text": " "}
    source = save(tmp_path / name, [blank, *records, records[5]] if flags else [blank, *records])
    data = tokenize(source, "--keep", KEEP, "--shard-tokens", "9k", *flags)
    wanted = [record for record in records if not flags or (record["score"] or 0) >= 2]
    assert by_text(data) == {record["text"]: kept(record) for record in wanted}
    assert data.manifest["fields"] == {"id": "string", "score": "float", "meta.lang": "string"}
    plain = tokenize(source, "--shard-tokens", "9k", *flags)
    assert (files(plain), plain.fingerprint, plain.inputs) == (files(data), data.fingerprint, data.inputs)


def test_the_bytes_do_not_depend_on_how_the_work_is_cut(tokenize, records, tmp_path, monkeypatch):
    source, options = save(tmp_path / "a.jsonl", records), {"keep": KEEP, "shuffle": True, "shard_tokens": "20k"}
    sizes = {"unit_bytes": 9000, "part_tokens": 2000, "run_tokens": 3000, "fan_in": 3, "direct_runs": 1}
    results = [tokenize.sized(source, each, **options) for each in ({}, sizes)]
    assert files(results[0], ["fields"]) == files(results[1], ["fields"])


def test_other_programs_read_the_files(web, records, monkeypatch):
    monkeypatch.chdir(web.path)
    query = "SELECT id, score, \"meta.lang\" FROM 'fields/*.parquet' ORDER BY _row"
    assert duckdb.connect().execute(query).fetchall() == [tuple(kept(record).values()) for record in records]
    document = web.documents()[3]
    assert pickle.loads(pickle.dumps(document)).fields == document.fields


def test_a_shard_of_many_row_groups(tokenize, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "n": n} for n in range(70_000)])
    data = tokenize(source, "--keep", "n", "--val-tokens", 0)
    assert data.table()["n"].to_pylist() == list(range(70_000))
    assert [data.documents()[n].fields["n"] for n in (32_767, 32_768, -1)] == [32_767, 32_768, 69_999]


def test_types(tokenize, tmp_path):
    when = datetime(2024, 1, 31, 12, tzinfo=timezone.utc)
    first = {"text": "a", "tags": [], "meta": {"a": 1}, "ok": True, "when": when, "zip": "00501"}
    save(tmp_path / "t/lang=en/0.parquet", [first])
    save(tmp_path / "t/lang=de/1.jsonl", [{"text": "b", "tags": ["x"], "meta": {"b": "\U0001f600"}, "OK": False}])
    save(tmp_path / "t/lang=fr/2.csv", [{"text": "c", "ok": "true", "zip": "10001", "n": 7}])
    data = tokenize(tmp_path / "t", "--keep", "tags,meta,ok,when,zip,lang,n", "--val-tokens", 0)
    nulls = dict.fromkeys(["tags", "meta", "when", "zip", "n"])
    assert by_text(data) == {
        "a": nulls | {"tags": [], "meta": {"a": 1, "b": None}, "ok": True, "when": when, "zip": "00501", "lang": "en"},
        "b": nulls | {"tags": ["x"], "meta": {"a": None, "b": "\U0001f600"}, "ok": False, "lang": "de"},
        "c": nulls | {"ok": True, "zip": "10001", "lang": "fr", "n": 7},
    }


def test_a_field_of_two_types_or_of_none_is_refused_early(tokenize, records, tmp_path):
    first, second = save(tmp_path / "a.jsonl", records), save(tmp_path / "b.parquet", [{"text": "b", "score": "high"}])
    assert "b.parquet: the field 'score' holds text, and before held numbers" in tokenize.error(
        first, second, "--keep", "score"
    )
    assert not tokenize.out.exists()
    assert "No record has the field 'scor'" in tokenize.error(first, "--keep", "id,scor")
    late = save(tmp_path / "late.jsonl", [*records * 8, {"text": "c", "score": [1]}])
    assert "holds lists" in tokenize.error(late, "--keep", "score")
    assert "beyond int64" in tokenize.error(save(tmp_path / "big.jsonl", [{"text": "a", "n": 2**70}]), "--keep", "n")
    assert "lmshard gives" in run("tokenize", first, "-o", tmp_path / "o", "--keep", "_row", code=2).stderr


def test_appending_packing_and_the_tail(tokenize, web, records, texts, tmp_path):
    rows = pack(web, tmp_path / "rows", "--seq-len", 128)
    more = [record | {"id": f"new{record['id']}", "score": 1} for record in records_of(texts[200:230])]
    grown = tokenize(save(tmp_path / "b.parquet", more), "--append", out=web.path)
    assert by_text(grown) == {record["text"]: kept(record) for record in records + more}
    assert "--keep was" in tokenize.error(tmp_path / "b.parquet", "--append", "--keep", "id", out=web.path)
    wrong = save(tmp_path / "c.jsonl", [{"text": "c", "score": "high"}])
    assert "holds text" in tokenize.error(wrong, "--append", out=web.path)

    rows = pack(grown, rows.path, "--append")
    origins = {(each.source, each.row): each.fields for split in grown.splits for each in grown.documents(split)}
    assert all(
        piece.fields == origins[piece.source, piece.row] for split in rows.splits for piece in rows.documents(split)
    )
    assert len(by_text(rows)) > len(origins)

    book = tokenize(save(tmp_path / "book.jsonl", [{"id": 1, "text": "\n".join(texts[:30])}]), "--keep", "id")
    assert list(by_text(book).values()) == [{"id": 1}] * 2


@pytest.mark.parametrize(("job", "score"), [("pack", 9), ("pack", "high"), ("append", 9), ("export", "high")])
def test_an_annotation_between_two_shards_stops_a_copy(
    tokenize, web, records, texts, tmp_path, monkeypatch, job, score
):
    command = ["pack", web.path, "-o", tmp_path / "out", "--seq-len", 128, "--shard-tokens", "15k", "--workers", 1]
    if job == "append":
        run(*command)
        more = [record | {"id": f"new{record['id']}"} for record in records_of(texts[200:230])]
        tokenize(save(tmp_path / "b.jsonl", more), "--append", out=web.path)
        command, records = [*command, "--append"], records + more
    if job == "export":
        command = ["export", web.path, "-o", tmp_path / "out", "--format", "parquet"]
    scores = write_jsonl(tmp_path / "scores.jsonl", [{"id": record["id"], "score": score} for record in records])
    read, done = Fields.read, tmp_path / "annotated"

    def annotating(*arguments):
        table = read(*arguments)
        if not done.exists():
            done.touch()
            run("annotate", web.path, scores, "--on", "id", "--overwrite")
        return table

    monkeypatch.setattr(Fields, "read", annotating)
    assert "was annotated while" in run(*command, code=1).stderr
    run(*command)
    if job != "export":
        rows = lmshard.open(tmp_path / "out").table().to_pylist()
        assert {row["score"] for row in rows if job == "pack" or row["id"].startswith("new")} == {score}


def test_a_table_mixes_no_old_values_with_new_ones(web, records, tmp_path):
    assert web.documents()[0].fields
    scores = write_jsonl(tmp_path / "scores.jsonl", [{"id": record["id"], "score": "new"} for record in records])
    run("annotate", web.path, scores, "--on", "id", "--overwrite")
    assert set(web.fields.table(web.split("train"))["score"].to_pylist()) == {"new"}  # web.table() lists them anew


def test_fields_are_taken_a_row_group_at_a_time(web, monkeypatch):
    """Arrow cannot take from over 2 GB of text at once."""
    split, table, sizes = web.split("train"), web.table(), []

    def read(split, first, last, names):
        sizes.append(last - first)
        return table.select(names).slice(first, last - first)

    monkeypatch.setattr("lmshard.read.fields.GROUP_ROWS", 16)
    monkeypatch.setattr(web.fields, "read", read)
    for count in (0, 1, 5, 300):
        documents = np.random.default_rng(count).integers(len(table), size=count)
        taken = list(web.fields.take(split, documents, ["id", "score"]))
        expected = table.select(["id", "score"]).take(documents).to_pylist()
        assert [row for each in taken for row in each.to_pylist()] == expected
        assert max([*sizes, *map(len, taken)], default=0) <= 16


def test_digits_in_a_table_join_a_field_of_text(tokenize, tmp_path):
    data = tokenize(write(tmp_path / "a.csv", "text,id,n\na,007,1\n"), "--keep", "id,n", "--val-tokens", 0)
    data = tokenize(write(tmp_path / "b.csv", "text,id,n\nb,123,2\n"), "--append", out=data.path)
    assert data.table().select(["id", "n"]).to_pydict() == {"id": ["007", "123"], "n": [1, 2]}
    run("annotate", data.path, write(tmp_path / "d.csv", "n,code\n1,x\n"), "--on", "n")
    run("annotate", data.path, write(tmp_path / "e.csv", "n,code\n2,456\n"), "--on", "n")
    assert lmshard.open(data.path).table()["code"].to_pylist() == ["x", "456"]
    assert "holds text" in tokenize.error(write(tmp_path / "c.csv", "text,id,n\nc,4,x\n"), "--append", out=data.path)


def test_conversations_count_their_trained_tokens(tokenize, tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [each | {"n": n} for n, each in enumerate(conversations(30))])
    data = tokenize(source, "--chat-template", vocabularies.unjoinable_template(tmp_path), "--per-turn", "--keep", "n")
    by_text(data)
    assert [document.fields["n"] + 1 for document in data.documents()] == data.table()["_row"].to_pylist()


@pytest.mark.parametrize("name", ["q.parquet", "q.jsonl", "q.csv"])
def test_annotate(web, records, tmp_path, name):
    loader, before = lmshard.Loader(web.path, 16, 2, epochs=1), files(web)
    expected = lmshard.Loader(shutil.copytree(web.path, tmp_path / "copy"), 16, 2, epochs=1)
    next(loader), next(expected)
    table = [{"id": record["id"], "quality": n % 7, "note": f"n{n}"} for n, record in enumerate(records[20:])]
    table += [table[0], {"id": "unknown", "quality": 1, "note": "x"}]
    random.Random(0).shuffle(table)
    result = run_json("annotate", web.path, save(tmp_path / name, table), "--on", "id")
    assert (result["matched"], result["unmatched"]) == (180, 20)

    given = {row["id"]: row for row in table}
    nulls = {"quality": None, "note": None}
    assert by_text(web) == {record["text"]: kept(record) | given.get(record["id"], nulls) for record in records}
    assert all((ours["input_ids"] == theirs["input_ids"]).all() for theirs, ours in zip(expected, loader))
    now = lmshard.open(web.path)
    assert (files(now), now.fingerprint) == (before, web.fingerprint)
    lmshard.Loader(web.path, 16, 2, epochs=1).load_state_dict(loader.state_dict())
    assert len(list(web.path.glob("fields/*"))) == len(now.manifest["shards"])
    assert run_json("inspect", web.path)["appends"] == []

    state = everything(web.path)
    assert not run_json("annotate", web.path, tmp_path / name, "--on", "id")["changed"]
    assert everything(web.path) == state


def test_a_list_of_keys_becomes_a_boolean(web, tmp_path):
    for name in ("copies.txt", "copies"):
        run("annotate", web.path, write(tmp_path / name, "\ufeffé3\r\n\r\né150 \r\n"), "--on", "id", "--as", "copy")
        assert {fields["id"] for fields in by_text(web).values() if fields["copy"] is not False} == {"é3", "é150"}
    assert "--as" in run("annotate", web.path, tmp_path / "copies.txt", "--on", "id", code=1).stderr


def test_annotate_refuses_and_changes_nothing(web, tmp_path):
    def error(rows, *flags, name="t.jsonl"):
        state = everything(web.path)
        message = run("annotate", web.path, save(tmp_path / name, rows), *(flags or ("--on", "id")), code=1).stderr
        assert everything(web.path) == state
        return message

    assert "'é1' stands twice" in error([{"id": "é1", "q": 1}, {"id": "é1", "q": 2}])
    assert "such as 'é0', and the table such as '1'" in error([{"id": 1, "q": 1}])
    assert "holds text" in error([{"id": "é1", "q": 1}, {"id": "é2", "q": "a"}])
    assert "no field 'url'" in error([{"url": "a", "q": 1}], "--on", "url")
    assert "--overwrite" in error([{"id": f"é{n}", "score": 9} for n in range(9)])
    for name in ("t.jsonl", "t.parquet", "t.csv"):
        assert "--on id=NAME" in error([{"key": "é1", "q": 1}], name=name)


@pytest.mark.parametrize("name", ["t.jsonl", "t.parquet"])
def test_annotate_may_take_one_column_for_two_keys(tokenize, tmp_path, name):
    links = [{"text": "a loop", "source": 1, "target": 1}, {"text": "a link", "source": 1, "target": 2}]
    data = tokenize(save(tmp_path / "links.jsonl", links), "--keep", "source,target", "--val-tokens", 0)
    run("annotate", data.path, save(tmp_path / name, [{"page": 1, "q": 7}]), "--on", "source=page,target=page")
    assert data.table()["q"].to_pylist() == [7, None]


def test_annotate_fills_nulls_or_replaces(web, records, tmp_path):
    unscored = next(record for record in records if record["score"] is None)
    table = save(tmp_path / "t.jsonl", [{"key": unscored["id"], "score": 9}])
    run("annotate", web.path, table, "--on", "id=key")
    assert by_text(web) == {each["text"]: kept(each) | ({"score": 9} if each is unscored else {}) for each in records}
    run("annotate", web.path, table, "--on", "id=key", "--overwrite")
    assert Counter(fields["score"] for fields in by_text(web).values()) == {None: 199, 9: 1}


@pytest.mark.parametrize("step", ["_write_whole", "remove_files", "clean_up"])
def test_an_annotation_that_is_cut_short_is_whole_or_absent(web, tokenize, records, tmp_path, monkeypatch, step):
    table = save(tmp_path / "t.jsonl", [{"id": record["id"], "q": 1} for record in records])
    real, states = getattr(Output, step), []

    def copy_first(self, *arguments):
        states.append(shutil.copytree(web.path, tmp_path / f"state{len(states)}"))
        real(self, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Output, step, copy_first)
        run("annotate", web.path, table, "--on", "id")
    for state in states:
        run("verify", state)
        assert len({fields.get("q") for fields in by_text(lmshard.open(state)).values()}) == 1
        run("annotate", state, table, "--on", "id")
        assert everything(state) == everything(web.path)


def test_the_commands_around_an_annotation(web, tokenize, records, tmp_path):
    rows = pack(web, tmp_path / "rows", "--seq-len", 128)
    run("annotate", web.path, save(tmp_path / "t.jsonl", [{"id": "é1", "q": 1}]), "--on", "id")
    tokenize(tmp_path / "a.jsonl", "--keep", KEEP, "--shard-tokens", "15k", "--val-tokens", "10%", out=web.path)
    assert "already complete" in tokenize.result.stdout
    assert "annotated after" in run("pack", web.path, "-o", rows.path, "--seq-len", 128).stderr
    grown = tokenize(save(tmp_path / "b.jsonl", [{"text": "new", "id": "n"}]), "--append", out=web.path)
    assert by_text(grown)["new"] == {"id": "n", "score": None, "meta.lang": None, "q": None}

    file = sorted(web.path.glob("fields/*"))[1]
    write(file, file.read_bytes()[:-1])
    assert file.name in run("verify", web.path, code=1).stdout
    with pytest.raises(lmshard.LmshardError, match="damaged"):
        web.table()
    tokenize(tmp_path / "b.jsonl", "--overwrite", out=web.path)
    assert not (web.path / "fields").exists()


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_a_released_dataset_is_annotated_by_source_and_row(tmp_path, release):
    data = lmshard.open(shutil.copytree(ROOT / "tests/compat" / release / "text", tmp_path / "old"))
    table = data.table().append_column("n", [list(range(len(data.documents())))])
    pq.write_table(table, tmp_path / "t.parquet")
    run("annotate", data.path, tmp_path / "t.parquet", "--on", "_source,_row")
    assert data.table() == table
    run("verify", data.path)


def test_inspect_by(web, records, tokenize, tmp_path):
    lengths = {document.row: len(document.tokens) for document in web.documents("train")}
    records = [records[row - 1] for row in lengths]
    tokens = Counter()
    for row, record in zip(lengths, records):
        tokens[record["meta"]["lang"]] += lengths[row]
    values = run_json("inspect", web.path, "--by", "meta.lang")["values"]
    assert [(each["value"], each["tokens"]) for each in values] == tokens.most_common()
    assert f"{tokens['en']:,}" in run("inspect", web.path, "--by", "meta.lang").stdout

    scores = sorted(record["score"] for record in records if record["score"] is not None)
    result = run_json("inspect", web.path, web.path, "--by", "score")
    for each in result["quantiles"]:
        assert each["documents"] == 2 * sum(score >= each["value"] for score in scores)
    assert [each["value"] for each in result["quantiles"]][::4] == [
        scores[0],
        scores[(len(scores) - 1) // 2],
        scores[-1],
    ]
    assert "quantile 50%" in run("inspect", web.path, "--by", "_tokens").stdout
    assert "Did you mean 'score'" in run("inspect", web.path, "--by", "scores", code=1).stderr
    assert len(run_json("inspect", web.path, web.path)["datasets"]) == 2


def test_a_list_of_find_is_annotated_by_content(web, records, tokenize, tmp_path):
    listed = tmp_path / "de.jsonl"
    run("find", web.path, "--where", "meta.lang == 'de'", "-o", listed)
    flags = (listed, "--on", "_source,_row", "--as", "de")
    moved = tokenize(save(tmp_path / "moved/b.jsonl", records), "--keep", KEEP, out=tmp_path / "same")
    run("annotate", moved.path, *flags)
    assert all(fields["de"] == (fields["meta.lang"] == "de") for fields in by_text(moved).values())
    assert "--as" in run("annotate", web.path, *flags[:3], code=1).stderr
    changed = tokenize(save(tmp_path / "a.jsonl", records[::-1]), out=tmp_path / "changed")
    assert "other data" in run("annotate", changed.path, *flags, code=1).stderr


def test_an_empty_list_marks_nothing(web, tmp_path):
    run("annotate", web.path, write(tmp_path / "none.txt", "\n"), "--on", "id", "--as", "bad")
    assert {fields["bad"] for fields in by_text(web).values()} == {False}


def test_cells_keep_their_meaning(tokenize, tmp_path):
    table = "text,id,n,q\na,2101.10000,1,nan\nb,2101.00010,2,1e+16\nc,1706.03762,3,0.50\n"
    data = tokenize(write(tmp_path / "a.csv", table), "--keep", "id,n,q", "--val-tokens", 0)
    run("annotate", data.path, write(tmp_path / "b.csv", "n,more\n1.0,x\n3.0,y\n"), "--on", "n")
    assert data.table().select(["id", "q", "more"]).to_pydict() == {
        "id": ["2101.10000", "2101.00010", "1706.03762"],
        "q": [None, 1e16, 0.5],
        "more": ["x", None, "y"],
    }


def test_maps_are_kept_and_binary_data_is_refused(tokenize, tmp_path):
    maps = pa.array([[("a", 1)], []], pa.map_(pa.string(), pa.int64()))
    pq.write_table(pa.table({"text": ["a", "b"], "map": maps, "md5": [b"a", b"\xff"]}), tmp_path / "a.parquet")
    data = tokenize(tmp_path / "a.parquet", "--keep", "map", "--val-tokens", 0)
    assert data.table()["map"].to_pylist() == [{"a": 1}, None]
    assert "binary data" in tokenize.error(tmp_path / "a.parquet", "--keep", "md5", out=tmp_path / "other")


def test_fields_past_what_arrow_holds_are_refused(tiny, texts, tmp_path, monkeypatch):
    monkeypatch.setattr("lmshard.jobs.fields.MOST_GROUP_BYTES", 5000)
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "html": "x" * 1000} for text in texts[:20]])
    command = ("tokenize", source, "-o", tmp_path / "out", "--tokenizer", tiny)
    assert "Leave the longest field out of --keep" in run(*command, "--keep", "html", code=1).stderr
    run(*command, "--overwrite")
