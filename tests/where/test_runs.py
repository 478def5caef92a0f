"""Whole runs with --where."""

import random
import subprocess
import sys

import pytest

from lmshard.errors import LmshardError
from lmshard.jobs.tokenize import estimate, plan
from tests import vocabularies
from tests.inputs.servers import Server
from tests.support import conversations, files, ids, questions, rows, run, run_json, write, write_jsonl
from tests.where.forms import save

SMALL = {"unit_bytes": 9000, "part_documents": 20}
NO_VAL = ("--val-tokens", 0)


@pytest.fixture(scope="module")
def records(texts):
    rng = random.Random(0)
    return [{"text": text, "score": rng.randrange(5), "meta": {"lang": "en"}} for text in texts[:300]]


@pytest.mark.parametrize("form", ["a.jsonl", "a.parquet"])
def test_it_equals_filtering_beforehand(tokenize, tmp_path, records, form):
    source = save(tmp_path / form, records)
    kept = [row for row, record in enumerate(records, 1) if record["score"] >= 3]
    data = tokenize(source, "--where", "score>=3", *NO_VAL)
    assert ids(data) == ids(tokenize(write_jsonl(tmp_path / "kept.jsonl", [records[row - 1] for row in kept]), *NO_VAL))
    assert rows(data) == kept
    assert data.manifest["accounting"]["skipped"] == {"filtered": 300 - len(kept)}
    assert data.manifest["options"]["where"] == "score >= 3"
    assert files(tokenize.sized(source, SMALL, where="score >= 3", val_tokens=0)) == files(data)
    run("verify", data.path, "--against-source", 20)

    for sizes in ({}, SMALL):
        limited = tokenize.sized(source, sizes, where="score >= 3", val_tokens=0, skip_docs=30, max_docs=25)
        assert rows(limited) == kept[30:55]
        assert limited.manifest["accounting"]["skipped"] == {"filtered": kept[54] - 55, "skip_docs": 30}
        tokens = sum(map(len, ids(data)[:40])) + 1
        limited = tokenize.sized(source, sizes, where="score >= 3", val_tokens=0, max_tokens=tokens)
        assert limited.manifest["accounting"]["skipped"] == {"filtered": kept[40] - 41}


@pytest.mark.parametrize("form", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_field_that_a_file_lacks(tokenize, tmp_path, records, form):
    source = save(tmp_path / form, records)
    message = tokenize.error(source, "--where", "score > 9 and scor is None", "--on-error", "skip")
    assert "'scor' that --where names. Its fields are: text, score, meta" in message
    assert "Did you mean 'score'?" in message and not tokenize.out.exists()
    assert "write 'en'" in tokenize.error(source, "--where", "meta.lang == en")
    first = write_jsonl(tmp_path / "first.jsonl", [{"text": "a", "lang": "en"}])
    with pytest.raises(LmshardError, match=f"{form}: no record has the field 'lang'"):
        tokenize.sized([first, source], SMALL, where="lang == 'en'", on_error="skip")
    assert "applies to --val-input too" in tokenize.error(first, "--val-input", source, "--where", "lang == 'en'")


def test_a_field_that_one_record_has(tokenize, tmp_path, records, monkeypatch):
    source = write_jsonl(tmp_path / "a.jsonl", [*records * 20, {"text": "last", "rare": 1}])
    assert rows(tokenize.sized(source, {"unit_bytes": 360_000}, where="rare == 1", val_tokens=0)) == [6001]
    monkeypatch.setattr(plan, "_MOST_ROWS", 10)
    assert rows(tokenize(source, "--where", "rare is None", "--max-docs", 2, *NO_VAL)) == [1, 2]
    assert "none of the first" in tokenize.result.stderr and "before the limit" in tokenize.result.stderr


def test_text_against_a_number(tokenize, tmp_path, records):
    source = write_jsonl(tmp_path / "a.jsonl", [*records, {"text": "a", "score": "4"}, *records])
    for sizes in ({}, SMALL):
        with pytest.raises(
            LmshardError, match=r"line 301: .*the text '4' with the number 3\..* fields are: text, score"
        ):
            tokenize.sized(source, sizes, where="score > 3", on_error="skip", max_errors="100%")
    assert len(rows(tokenize(source, "--where", "score > 3", "--max-docs", 9, *NO_VAL))) == 9
    parquet = save(tmp_path / "a.parquet", records)
    assert "row 1: --where cannot test score == '3'" in tokenize.error(parquet, "--where", "score == '3'")


def test_nothing_is_kept(tokenize, tmp_path, records):
    source = write_jsonl(tmp_path / "a.jsonl", records)
    assert '300 filtered). Check --where "score > 9"' in tokenize.error(source, "--where", "score>9")
    assert '--where "score > 9"' in tokenize.error(source, "--where", "score>9", "--dry-run")


def test_the_text_field_is_asked_of_the_whole_file(tokenize, tmp_path):
    good = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "n": 1}])
    sparse = write_jsonl(tmp_path / "b.jsonl", [{"text": "b", "n": 0}, {"n": 1}])
    assert tokenize.texts(good, sparse, "--where", "n == 1", "--max-errors", "50%") == ["a"]
    other = write_jsonl(tmp_path / "c.jsonl", [{"body": "b", "n": 0}, {"body": "c", "n": 1}])
    assert "--text-field" in tokenize.error(good, other, "--where", "n == 1")


@pytest.mark.parametrize("form", ["a.jsonl", "a.parquet"])
def test_the_kind_is_guessed_from_the_kept_records(tokenize, tmp_path, form):
    chats = [{"text": None, "sort": "chat", **record} for record in conversations(5)]
    source = save(tmp_path / form, [*chats, {"text": "a text", "sort": "web"}])
    assert tokenize.texts(source, "--where", "sort == 'web'") == ["a text"]
    data = tokenize(
        source, "--where", "len(messages) > 2", "--chat-template", vocabularies.template("smollm2"), *NO_VAL
    )
    assert rows(data) == [row for row, chat in enumerate(chats, 1) if len(chat["messages"]) > 2]


@pytest.mark.parametrize("form", ["a.jsonl", "a.csv", "a.parquet"])
def test_only_kept_answers_decide_the_answer_form(tokenize, tmp_path, form):
    kept = [record | {"set": "a"} for record in questions(30)]
    from_one = [record | {"set": "b", "answer": len(record["choices"])} for record in questions(60)]
    data = tokenize(save(tmp_path / form, from_one + kept), "--where", "set == 'a'")
    assert data.manifest["accounting"]["skipped"] == {"filtered": 60}
    assert ids(data, "val") == ids(tokenize(save(tmp_path / f"kept-{form}", kept)), "val")


def test_append(tokenize, tmp_path, records):
    first, second = (write_jsonl(tmp_path / f"{n}.jsonl", records[n::2]) for n in range(2))
    out = tokenize(first, "--where", "score >= 3", *NO_VAL).path
    data = tokenize(second, "--append", "--where", " (score>=3)", out=out)
    assert data.manifest["accounting"]["skipped"] == {"filtered": sum(record["score"] < 3 for record in records)}
    assert "--where" in tokenize.error(second, "--append", "--where", "score >= 2", out=out)
    lacking = write_jsonl(tmp_path / "c.jsonl", ["no score"])
    assert "OUT fixes --where" in tokenize.error(lacking, "--append", out=out)
    message = tokenize.error(write_jsonl(tmp_path / "d.jsonl", [{"body": "a", "score": 4}]), "--append", out=out)
    assert "OUT fixes that the records are text" in message and "--text-field" not in message


def test_resume(tokenize, tmp_path, records, inline):
    good, other = write_jsonl(tmp_path / "a.jsonl", records * 3), write(tmp_path / "b.jsonl", "{broken\n")
    tokenize.error(good, other, "--where", "score>=3", "--workers", 1)
    out, before = tokenize.out, len(inline)
    write_jsonl(other, records[:9])
    resumed = tokenize(good, other, "--where", "score >= 3", "--workers", 1, out=out)
    resuming = len(inline) - before
    assert files(resumed) == files(tokenize(good, other, "--where", "score >= 3", "--workers", 1))
    assert resuming < len(inline) - before - resuming


@pytest.mark.parametrize("form", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_dry_run(tokenize, tmp_path, texts, form, monkeypatch):
    monkeypatch.setattr(estimate, "_SAMPLE_BYTES", 4000)
    rng = random.Random(0)
    source = save(
        tmp_path / form, [{"text": f"{n} {texts[n % 600][:90]}", "n": n, "p": rng.random()} for n in range(12_000)]
    )
    for where, share in (("p < 0.3", 0.3), ("n in (7001, 11999)", 2 / 12_000)):
        predicted = run_json(*tokenize.arguments(source, "--where", where, "--dry-run"))
        assert predicted["documents"] == pytest.approx(12_000 * share, rel=0.15)


def test_only_the_needed_columns_are_fetched(tokenize, tmp_path, records):
    rng = random.Random(0)
    padded = [record | {"meta": {"lang": "en", "html": rng.randbytes(30_000)}} for record in records]
    with Server() as server:
        server.files["/a.parquet"] = save(tmp_path / "a.parquet", padded).read_bytes()
        data = tokenize(f"{server.url}/a.parquet", "--where", "score == 4 and meta.lang == 'en'", *NO_VAL)
        assert len(rows(data)) == sum(record["score"] == 4 for record in records)
        assert server.sent < len(server.files["/a.parquet"]) / 8


@pytest.mark.slow
def test_parquet_is_filtered_without_loading_pandas(tmp_path, records):
    program = """if True:
        import sys
        from tests.where.forms import read
        assert read(sys.argv[1], "score > 2.5 and meta.lang in ('en',) and len(text) > 9 and 'a' in text")[0]
        assert "pandas" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, save(tmp_path / "a.parquet", records)], check=True)
