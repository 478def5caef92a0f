"""Interruptions, reruns and other runs on the same folder."""

import itertools
import json
import os
import resource
import signal
from pathlib import Path

import msgspec
import pytest

import lmshard
from lmshard.runner import stages, workspace
from lmshard.runner.local import LocalExecutor
from lmshard.storage import locate
from tests.support import (
    conversations,
    decoded,
    everything,
    files,
    finish,
    jsonl,
    receipts,
    run,
    run_json,
    spawn,
    wait_for,
    write,
    write_jsonl,
)
from tests.vocabularies import template

SLOW = ("--engine", "reference", "--workers", 2, "--shard-tokens", "500k")


def children_of(pid):
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def assert_unfinished(out):
    assert not (out / "manifest.json").exists()
    with pytest.raises(lmshard.LmshardError, match="unfinished"):
        lmshard.open(out)


@pytest.mark.parametrize(
    ("victim", "how", "code", "message"),
    [
        ("driver", signal.SIGKILL, -9, ""),
        ("group", signal.SIGINT, 130, "Interrupted"),
        ("driver", signal.SIGTERM, 130, "Interrupted"),
        ("worker", signal.SIGKILL, 1, "killed by SIGKILL"),
    ],
)
@pytest.mark.slow
def test_a_killed_run_leaves_no_worker_and_resumes(tokenize, large, victim, how, code, message):
    arguments, out = tokenize.arguments(large, *SLOW), tokenize.out
    process = spawn(*arguments, start_new_session=True)
    wait_for(lambda: len(receipts(out)) >= 3)
    workers = children_of(process.pid)
    os.kill({"driver": process.pid, "group": -process.pid, "worker": workers[0]}[victim], how)
    assert message in finish(process, code)[1]
    wait_for(lambda: all(map(is_gone, workers)))
    assert_unfinished(out)
    assert not (out / "shards").exists()
    record = workspace.read_record(locate(out / "lmshard-work"))
    assert (record.boot is None) == (code == 130)  # an orderly end flushes its parts
    done = len(receipts(out))
    assert run_json("status", out)["done"] == done
    resumed = tokenize(large, "--shard-tokens", "500k", "--workers", 3, out=out)
    assert f"resuming with {done} done already" in tokenize.result.stderr
    assert files(resumed) == files(tokenize(large, "--shard-tokens", "500k"))


@pytest.mark.slow
def test_a_second_run_is_refused_while_the_first_lives(tokenize, large):
    arguments, out = tokenize.arguments(large, *SLOW), tokenize.out
    first = spawn(*arguments)
    wait_for(lambda: receipts(out))
    first.send_signal(signal.SIGSTOP)
    try:
        assert "Another run" in tokenize.error(large, *SLOW, "--overwrite", out=out)
        status = run_json("status", out)
        assert (status["state"], status["stage"]) == ("running", "encode")
        assert status["tokens_per_second"] > 0 < status["seconds_left"]
        assert "tokens/s" in run("status", out).stdout
    finally:
        first.send_signal(signal.SIGCONT)
    finish(first)
    assert run_json("status", out)["state"] == "done"


@pytest.mark.slow
def test_a_full_disk(tokenize, large):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (900_000, 900_000))

    arguments, out = tokenize.arguments(large, "--shard-tokens", "500k"), tokenize.out
    assert "Make room" in finish(spawn(*arguments, preexec_fn=limit), code=1)[1]
    assert_unfinished(out)
    assert "Make room" in run_json("status", out)["error"]
    assert files(tokenize(large, "--shard-tokens", "500k", out=out)) == files(tokenize(large, "--shard-tokens", "500k"))


class Crash(BaseException):
    pass


def crash_at(moment, monkeypatch, command):
    """Whether the command got as far as its `moment`-th rename or removal."""
    calls = itertools.count()
    monkeypatch.setattr(os, "fsync", lambda _: None)  # which only a power cut needs, and which is slow

    def crashing(function):
        def wrapper(*arguments, **options):
            if next(calls) >= moment:
                raise Crash
            return function(*arguments, **options)

        return wrapper

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(os, name, crashing(getattr(os, name)))
        try:
            command()
        except Crash:
            return True
    return False


@pytest.mark.parametrize("command", ["tokenize", "pack"])
@pytest.mark.slow
def test_a_crash_at_every_rename_and_removal(tokenize, tmp_path, chat_dataset, inline, monkeypatch, command):
    source = write(tmp_path / "a.jsonl", jsonl(conversations(12)) + b"broken\n")
    flags = (
        "--chat-template",
        template("smollm2"),
        "--shuffle",
        "--on-error",
        "skip",
        "--max-errors",
        1,
        "--shard-tokens",
        "3k",
    )

    def build(out):
        if command == "pack":
            return run(
                "pack",
                chat_dataset.path,
                "-o",
                out,
                "--seq-len",
                256,
                "--shard-tokens",
                "15k",
                "--overlong",
                "truncate",
            )
        return tokenize(source, *flags, out=out)

    build(tmp_path / "clean")
    for moment in itertools.count():
        out = tmp_path / f"crash{moment}"
        if not crash_at(moment, monkeypatch, lambda out=out: build(out)):
            break
        build(out)
        assert everything(out) == everything(tmp_path / "clean"), moment
    assert moment > 30


def test_a_task_may_run_again_at_any_time(tokenize, corpus, inline, monkeypatch):
    expected, commit = files(tokenize(corpus, "--shuffle", "--shard-tokens", "20k")), stages.Stages.run
    inline.clear()

    def rerunning(self, *arguments):
        yield from commit(self, *arguments)
        for each in inline:  # as a twin would, that began before the receipt was there
            receipts_seen = iter([None, each.receipt()])
            with monkeypatch.context() as patch:
                patch.setattr(workspace.Task, "receipt", lambda _, seen=receipts_seen: next(seen))
                assert msgspec.json.decode(workspace.run_task(each)) == msgspec.json.decode(each.receipt_file.read())

    monkeypatch.setattr(stages.Stages, "run", rerunning)
    data = tokenize(corpus, "--shuffle", "--shard-tokens", "20k")
    assert [workspace.run_task(each) for each in inline] == [None] * len(inline)
    assert files(data) == expected
    assert not (data.path / "lmshard-work").exists()


@pytest.mark.parametrize(("flags", "most"), [([], 1.25), (["--shuffle"], 2.25)])
@pytest.mark.slow
def test_peak_disk(tokenize, large, inline, monkeypatch, flags, most):
    sizes, replace = [], os.replace

    def measuring(*arguments):
        sizes.append(sum(path.stat().st_size for path in tokenize.out.rglob("*") if path.is_file()))
        replace(*arguments)

    monkeypatch.setattr(os, "replace", measuring)
    tokenize(large, "--shard-tokens", "100k", *flags)
    assert max(sizes) < most * sizes[-1]


@pytest.mark.slow
def test_a_rerun_says_that_it_is_done_or_names_the_difference(tokenize, tmp_path):
    source, out = write_jsonl(tmp_path / "a.jsonl", ["a", "b"]), tmp_path / "out"
    before = files(tokenize(source, out=out))
    tokenize(source, "--workers", 1, "--engine", "reference", out=out)
    assert "already complete" in tokenize.result.stdout
    assert "--shard-tokens was 100000000, and is now 5" in tokenize.error(source, "--shard-tokens", 5, out=out)
    assert "--tokenizer" in tokenize.error(source, "--tokenizer", "openai-community/gpt2", out=out)
    assert "b.jsonl is new" in tokenize.error(source, write_jsonl(tmp_path / "b.jsonl", ["c"]), out=out)
    assert "a.jsonl has changed" in tokenize.error(write_jsonl(source, ["x", "y"]), out=out)
    assert files(out) == before


def test_after_bad_input_is_repaired_the_other_files_are_not_redone(tokenize, tmp_path, large):
    broken, out = write(tmp_path / "b.jsonl", "{broken\n"), tmp_path / "out"
    tokenize.error(large, broken, "--val-tokens", 0, out=out)
    done = len(receipts(out)) - 1
    data = tokenize(large, write_jsonl(broken, ["mended"]), "--val-tokens", 0, out=out)
    assert f"resuming with {done} done" in tokenize.result.stderr
    assert (len(data.documents()), data.documents()[-1].row) == (18_001, 1)


def test_overwrite_removes_only_what_lmshard_wrote(tokenize, tmp_path, corpus):
    out = tmp_path / "out"
    mine = [write(out / "notes.txt", "mine"), write(out / "tokenizer/notes.txt", "mine")]
    tokenize(corpus, "--shard-tokens", "9k", out=out)
    assert decoded(tokenize(write_jsonl(tmp_path / "a.jsonl", ["new"]), "--overwrite", out=out)) == ["new"]
    assert len(files(out)) == 2
    mine.append(write(out / "shards/mine.txt", "mine"))
    assert "is in the way" in tokenize.error(corpus, "--overwrite", out=out)
    mine.append(write(tmp_path / "theirs/shards/shard_i_000000_t_4.npy", "mine"))
    assert "is in the way" in tokenize.error(corpus, "--overwrite", out=tmp_path / "theirs")
    mine.append(write(tmp_path / "app/manifest.json", "mine"))
    tokenize.error(corpus, "--overwrite", out=tmp_path / "app")
    assert [path.read_text() for path in mine] == ["mine"] * 5
    assert decoded(lmshard.open(out)) == ["new"]


def test_unflushed_parts_are_not_trusted_after_a_reboot(tokenize, tmp_path, corpus, monkeypatch):
    broken, out = write(tmp_path / "b.jsonl", "{broken\n"), tmp_path / "out"
    tokenize.error(corpus, broken, out=out)
    for part in (*out.glob("lmshard-work/*/parts/*"), *out.glob("lmshard-work/*/done/*/*")):
        part.write_bytes(bytes(part.stat().st_size))
    monkeypatch.setattr(workspace, "_boot", lambda: "another")
    resumed = tokenize(corpus, out=out)
    assert "Starting again" in tokenize.result.stderr
    assert files(resumed) == files(tokenize(corpus))


def test_a_run_of_another_version_is_refused_and_can_be_overwritten(tokenize, tmp_path, monkeypatch):
    source, out = write(tmp_path / "a.jsonl", jsonl(["a"]) + b"broken\n"), tmp_path / "out"
    monkeypatch.setattr(workspace, "WORK_FORMAT", 1)
    assert "bad_records.jsonl" in tokenize.error(source, "--on-error", "skip", out=out)
    monkeypatch.undo()
    assert "Another version" in tokenize.error(write_jsonl(source, ["a"]), out=out)
    assert decoded(tokenize(source, "--overwrite", out=out)) == ["a"]
    assert not (out / "bad_records.jsonl").exists()


def test_a_short_run_that_goes_on_to_a_cluster_is_kept_on_other_machines(tokenize, tmp_path, large, monkeypatch):
    broken, out = write(tmp_path / "b.jsonl", "{broken\n"), tmp_path / "out"
    tokenize.error(large, broken, out=out)
    monkeypatch.setattr(LocalExecutor, "shares_memory", False)
    tokenize.error(large, broken, out=out)
    monkeypatch.setattr(workspace, "_boot", lambda: "another")
    tokenize(large, write_jsonl(broken, ["mended"]), out=out)
    assert "resuming" in tokenize.result.stderr


def test_a_tokenizer_whose_added_token_matches_otherwise_is_another(tokenize, tmp_path, tiny, corpus, monkeypatch):
    source = json.loads(tiny.read_text())
    source["added_tokens"][1]["lstrip"] = True
    other = ("--tokenizer", write(tmp_path / "other.json", json.dumps(source)))
    data = tokenize(corpus)
    assert "another lstrip" in tokenize.error(corpus, *other, out=data.path)
    with pytest.raises(lmshard.LmshardError, match=r"different tokenizers .* another lstrip"):
        lmshard.Loader({data.path: 1, tokenize(corpus, *other).path: 1}, 8)

    source["added_tokens"][1]["lstrip"], source["decoder"] = False, None  # which decides no id
    same = ("--tokenizer", write(tmp_path / "same.json", json.dumps(source)))
    assert next(lmshard.Loader({data.path: 1, tokenize(corpus, *same, "--shuffle").path: 1}, 8))

    monkeypatch.setattr(os, "fsync", lambda _: list((tmp_path / "cut").glob("*/*/corpus.json")) and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tokenize(corpus, out=tmp_path / "cut")
    assert "another lstrip" in tokenize.error(corpus, *other, out=tmp_path / "cut")


@pytest.mark.parametrize("relative", [False, True])
def test_an_out_that_is_not_utf8(tokenize, tmp_path, corpus, dataset, monkeypatch, relative):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    odd.mkdir()
    monkeypatch.chdir(odd)
    out = "out" if relative else odd / "out"
    assert "not valid UTF-8" in tokenize.error(corpus, out=out)
    assert "not valid UTF-8" in run("pack", dataset.path, "-o", out, "--seq-len", 8, code=1).stderr
    assert os.listdir(odd) == []
    run("export", dataset.path, "-o", out, "--format", "parquet")
