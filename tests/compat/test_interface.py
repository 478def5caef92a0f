"""What release 0.1.0 offered to programs and scripts. Additions pass; removals and changes fail.

Flags are tested by running them, so it does not matter how they are declared. json_keys.json holds the keys that the
release printed: never edit or regenerate its entries.
"""

import json
import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import lmshard
from tests.compat.signatures import assert_is_a_loader, assert_takes
from tests.support import finish, run, run_json, spawn, wait_for, write, write_bare, write_jsonl

HERE = Path(__file__).parent
V1 = HERE / "v1"
GPT2 = "openai-community/gpt2"


def test_names():
    released = {"Dataset", "Document", "LmshardError", "Loader", "__version__", "open"}
    assert released <= set(lmshard.__all__) & set(dir(lmshard))
    assert issubclass(lmshard.LmshardError, ValueError)
    assert isinstance(lmshard.__version__, str)


def test_dataset():
    assert_takes(lmshard.open, lambda path: ...)
    assert_takes(lmshard.Dataset, lambda path: ...)
    data = lmshard.open(V1 / "packed")
    assert isinstance(data, lmshard.Dataset)
    assert_takes(data.documents, lambda split="train": ...)
    assert_takes(data.tokens, lambda split="train": ...)
    assert_takes(data.decode, lambda ids: ...)
    assert (data.splits, data.dtype, data.seq_len, data.path) == (["train", "val"], np.uint16, 64, V1 / "packed")
    assert data.manifest == json.loads((V1 / "packed/manifest.json").read_bytes())
    assert (data.fingerprint, data.sources) == (data.manifest["fingerprint"], ["-"])
    assert data.tokenizer.token_to_id("<|turn|>") == 1
    assert (len(data.tokens("val")), data.decode(data.tokens("val")[:1])) == (64, "<|turn|>")
    assert lmshard.open(V1 / "text").seq_len is None


def test_document():
    assert_takes(lmshard.Document, lambda tokens, loss_mask, source, row, offset=0: ...)
    documents = lmshard.open(V1 / "packed").documents("val")
    document = documents[0]
    assert isinstance(document, lmshard.Document)
    assert (len(documents), len(documents[:5]), documents[-1].row) == (1, 1, document.row)
    assert (document.tokens.dtype, document.tokens.shape) == (np.uint16, (42,))
    assert (document.loss_mask.dtype, document.loss_mask.shape) == (bool, (42,))
    assert (document.source, type(document.row), document.offset) == ("-", int, 0)


def test_loader():
    assert_is_a_loader(lmshard.Loader, V1 / "text")


def test_batch_fields():
    fields = ["input_ids", "targets", "labels", "attention_mask", "position_ids", "segment_ids", "cu_seqlens"]
    fields += ["sample_ids", "source_ids", "text"]
    assert set(next(lmshard.Loader(V1 / "packed", fields=fields))) == set(fields)
    fields = ["input_ids", "targets", "attention_mask", "answer_position", "answer_token_id", "choice_token_ids"]
    assert set(next(lmshard.Loader(V1 / "choice", 64, split="val"))) >= {*fields, "subject"}


STAND_IN_SLURM = {
    "sbatch": 'printf "%s\\n" "$@" >> sbatch-arguments; cat > /dev/null; echo 1',
    "scontrol": "echo MaxArraySize = 1000",
    "squeue": "",
    "scancel": "",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A working folder with inputs, datasets, a small tokenizer under the default's name, and a stand-in for Slurm."""
    monkeypatch.chdir(tmp_path)
    for name in ("text", "chat", "choice", "packed"):
        (tmp_path / name).symlink_to(V1 / name)
    for name in (GPT2, "other.json"):
        write(tmp_path / name, (V1 / "text/tokenizer/tokenizer.json").read_bytes())
    write(tmp_path / "chat.jinja", json.loads((V1 / "chat/tokenizer/chat_templates.json").read_bytes())["default"])
    write_jsonl(tmp_path / "a.jsonl", [{"text": f"{n} plus {n}", "body": f"{n} times {n}"} for n in range(99)])
    write_jsonl(tmp_path / "b.jsonl", ["held out"])
    write(tmp_path / "bad.jsonl", '{"text": 5}\n')
    write(tmp_path / "a.txt", "one;two;three")
    write_jsonl(tmp_path / "chat.jsonl", [{"prompt": f"{n} plus 1", "completion": str(n + 1)} for n in range(9)])
    question = {"question": "1 plus 1", "choices": ["1", "2"], "answer": 1, "subject": "sums"}
    write_jsonl(tmp_path / "quiz.jsonl", [question | {key[0]: value for key, value in question.items()}])
    for name, script in STAND_IN_SLURM.items():
        write(tmp_path / "bin" / name, f"#!/bin/sh\n{script}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return tmp_path


def command(line, code=0):
    return run(*shlex.split(line), code=code)


def result(line, code=0):
    return run_json(*shlex.split(line), code=code)


def config(keys):
    return f"--config {write(Path('config.yaml'), json.dumps(keys))}"  # JSON is YAML


def built(line):
    """The options in the manifest that a command writes to out/, and what else there shows a flag's effect."""
    shutil.rmtree("out", ignore_errors=True)
    command(line)
    manifest = json.loads(Path("out/manifest.json").read_bytes())
    return manifest["options"] | {
        "tokenizer": manifest["tokenizer"]["name"],
        "engine": manifest["engine"]["name"],
        "skipped": sum(manifest["accounting"]["skipped"].values()),
    }


def assert_has(found, expected):
    assert {key: found[key] for key in expected} == expected


RUN_VALUES = """-o --out --shard-tokens --seed --workers --executor --config --ray-address --slurm-partition
    --slurm-account --slurm-time --slurm-mem --slurm-cpus --slurm-concurrency --slurm-option"""
RUN_SWITCHES = "--detach --overwrite --dry-run --json -q --quiet"
# For each command: the flags that take a value, and those that take none.
FLAGS = {
    "tokenize": (
        f"""{RUN_VALUES} --tokenizer --engine --kind --text-field --format --encoding --separator --eos-token
        --bos-token --special-tokens --chat-template --train-on --question-field --choices-field --answer-field
        --subject-field --val-tokens --val-from --val-input --skip-docs --max-docs --max-tokens --subset --split
        --revision --on-error --max-errors""",
        f"{RUN_SWITCHES} --trust-remote-code --eos --no-eos --bos --no-bos --shuffle --no-shuffle --download",
    ),
    "pack": (f"{RUN_VALUES} --seq-len --strategy --overlong --pad-token", RUN_SWITCHES),
    "export": ("-o --out --format", "--overwrite --json -q --quiet"),
    "inspect": ("", "--json"),
    "show": (
        """--doc --split --step --steps --rank --world-size --batch-size --seq-len --seed --shuffle --epochs
        --max-samples --state""",
        "--isolate-documents --no-isolate-documents --color --no-color --json",
    ),
    "verify": ("--against-source --seed --workers", "--json"),
    "status": ("", "--json"),
}


@pytest.mark.parametrize("name", FLAGS)
def test_spellings(name):
    values, switches = (flags.split() for flags in FLAGS[name])
    assert name in run("--help").stdout
    for flag in values:
        assert "requires an argument" in run(name, flag, code=2).stderr, flag
    for flag in [*switches, "-h"]:
        assert run(name, flag, "--help").stdout.startswith("Usage:"), flag


def test_help_and_version():
    assert run("-h").stdout == run("--help").stdout
    assert run("--version").stdout == f"lmshard, version {lmshard.__version__}\n"


# A command, a flag, and each of its values. A value may be followed by what else it needs.
CHOICES = [
    ("tokenize a.jsonl -o out", "--engine", ["auto", "reference"]),
    ("tokenize -o out", "--kind", ["text a.jsonl", "chat chat.jsonl --chat-template chat.jinja", "choice quiz.jsonl"]),
    ("tokenize -o out", "--format", ["jsonl a.jsonl", "json a.jsonl", "text a.txt"]),
    ("tokenize table -o out", "--format", ["csv", "tsv", "tsv-unquoted"]),
    ("tokenize a.jsonl -o out", "--special-tokens", ["text", "parse"]),
    ("tokenize chat.jsonl -o out --chat-template chat.jinja", "--train-on", ["assistant", "last", "all"]),
    ("tokenize a.jsonl -o out", "--val-from", ["sample", "head"]),
    ("tokenize a.jsonl -o out", "--on-error", ["fail", "skip"]),
    ("tokenize a.jsonl --dry-run", "--executor", ["local", "slurm", "ray"]),
    ("pack text --seq-len 16 --dry-run", "--executor", ["local", "slurm", "ray"]),
    ("pack text --seq-len 16 -o out", "--strategy", ["best-fit", "greedy", "pad", "concat"]),
    ("pack text --seq-len 16 -o out", "--overlong", ["split", "truncate", "drop"]),
    ("export text -o out", "--format", ["megatron", "llmc", "datatrove", "olmo", "parquet"]),
    ("show text --doc 0", "--split", ["train", "val"]),
    ("show text --step 0 --seq-len 8", "--shuffle", ["true", "false", "blocks", "True", "False"]),
]


@pytest.mark.parametrize(("line", "flag", "values"), CHOICES, ids=[f"{c[0].split()[0]} {c[1]}" for c in CHOICES])
def test_choices(folder, line, flag, values):
    write(folder / "table", "text\none\ntwo\n")
    for value in values:
        command(f"{line} {flag} {value}")
        shutil.rmtree("out", ignore_errors=True)
    assert flag in command(f"{line} {flag} wrong {values[0].partition(' ')[2]}", code=2).stderr


TOKENIZE, PACK = "tokenize a.jsonl -o out", "pack text -o out --seq-len 16"
CHAT, QUIZ = "tokenize chat.jsonl -o out", "tokenize quiz.jsonl -o out"
TEMPLATED = f"{CHAT} --chat-template chat.jinja"
DEFAULTS = {
    TOKENIZE: {
        **{"tokenizer": GPT2, "engine": "fastokens", "kind": "text", "special_tokens": "text"},
        **{"bos_id": None, "eos_id": 0, "shard_tokens": 100_000_000, "shuffle": False, "seed": 42},
        **{"val_tokens": None, "val_from": "sample", "val_inputs": 0, "skip_docs": 0},
        **dict.fromkeys(["text_field", "format", "encoding", "separator", "max_docs", "max_tokens"]),
    },
    TEMPLATED: {"kind": "chat", "train_on": "assistant", "bos_id": None, "eos_id": None},
    QUIZ: {"kind": "choice", **{f"{name}_field": name for name in ("question", "choices", "answer", "subject")}},
    PACK: {"strategy": "best-fit", "overlong": "split", "pad_token": 0, "shard_tokens": 100_000_000, "seed": 42},
    "pack chat -o out --seq-len 64": {"overlong": "truncate"},
    "pack choice -o out --seq-len 64": {"overlong": "truncate"},
}


@pytest.mark.parametrize("line", DEFAULTS)
def test_defaults(line):
    assert_has(built(line), DEFAULTS[line])


def test_defaults_for_bad_records():
    one_in_a_hundred, one_in_fifty = f"{TOKENIZE} bad.jsonl --overwrite", f"{TOKENIZE} bad.jsonl bad.jsonl --overwrite"
    command(one_in_a_hundred, code=1)
    command(f"{one_in_a_hundred} --on-error skip")
    command(f"{one_in_fifty} --on-error skip", code=1)
    for limit in ("2%", "0.02", "2"):
        command(f"{one_in_fifty} --on-error skip --max-errors {limit}")


# A command, options by their config keys, and what the manifest then holds where that is not the same.
OPTIONS = [
    (TOKENIZE, {"tokenizer": "other.json", "engine": "reference", "kind": "text", "special_tokens": "parse"}, {}),
    (TOKENIZE, {"text_field": "body", "format": "jsonl", "encoding": "latin-1"}, {"encoding": "iso8859-1"}),
    (TOKENIZE, {"val_tokens": 30, "val_from": "head", "shuffle": True, "seed": -7}, {}),
    (TOKENIZE, {"skip_docs": 3, "max_docs": 50, "max_tokens": "2k"}, {"max_tokens": 2000}),
    (TOKENIZE, {"shard_tokens": "1.5B", "max_tokens": "2T"}, {"shard_tokens": 15 * 10**8, "max_tokens": 2 * 10**12}),
    (TOKENIZE, {"shard_tokens": "3M", "max_docs": "1e3"}, {"shard_tokens": 3_000_000, "max_docs": 1000}),
    (TOKENIZE, {"val_input": ["b.jsonl", "a.txt"]}, {"val_inputs": 2}),
    (TOKENIZE, {"eos": False, "bos": False, "shuffle": False}, {"eos_id": None, "bos_id": None}),
    (TOKENIZE, {"eos": True, "bos": True, "eos_token": "<|end|>", "bos_token": "<|turn|>"}, {"eos_id": 2, "bos_id": 1}),
    (TOKENIZE, {"trust_remote_code": True, "subset": "a", "split": "b", "revision": "c", "download": True}, {}),
    (TOKENIZE, {"workers": 1, "executor": "local", "ray_address": "unused"}, {}),
    (f"{TOKENIZE} bad.jsonl bad.jsonl", {"on_error": "skip", "max_errors": "5%"}, {"skipped": 2}),
    ("tokenize a.txt -o out", {"separator": ";"}, {}),
    ("tokenize a.txt -o out", {"separator": "\\n"}, {"separator": "\n"}),
    (
        CHAT,
        {"chat_template": "chat.jinja", "train_on": "last"},
        {"chat_template": "749691a6066bc8ffe55bd1a66c66db57"},
    ),
    (QUIZ, {"question_field": "q", "choices_field": "c", "answer_field": "a", "subject_field": "s"}, {}),
    ("pack text -o out", {"seq_len": "1000", "strategy": "greedy", "overlong": "drop", "seed": 7}, {"seq_len": 1000}),
    (PACK, {"pad_token": "<|end|>", "shard_tokens": "1k"}, {"pad_token": 2, "shard_tokens": 1000}),
    (PACK, {"workers": 1, "executor": "local", "ray_address": "unused"}, {}),
]


def as_flags(options):
    words = []
    for key, values in options.items():
        for value in values if isinstance(values, list) else [values]:
            name = key.replace("_", "-")
            words.append(f"--{name}" if value is True else f"--no-{name}" if value is False else f"--{name}={value}")
    return shlex.join(words)


def as_dashed_config(options):
    return config({key.replace("_", "-"): value for key, value in options.items()})


EACH_FORM = pytest.mark.parametrize("form", [as_flags, config, as_dashed_config])


@EACH_FORM
@pytest.mark.parametrize(("line", "options", "recorded"), OPTIONS, ids=[",".join(case[1]) for case in OPTIONS])
def test_options(form, line, options, recorded):
    found = built(f"{line} {form(options)}")
    assert_has(found, {key: value for key, value in options.items() if key in found} | recorded)


@EACH_FORM
@pytest.mark.parametrize("line", [TOKENIZE, PACK])
def test_switches(form, line):
    assert command(f"{line} {form({'dry_run': True})}").stdout
    assert not Path("out").exists()
    assert command(f"{line} {form({'quiet': True})}").output == ""
    command(f"{line} --seed 1", code=1)
    assert json.loads(command(f"{line} --seed 1 {form({'overwrite': True, 'json': True})}").stdout)["path"] == "out"


@pytest.mark.parametrize("line", ["tokenize a.jsonl", "pack text --seq-len 16", "export text --format llmc"])
def test_short_and_long_flags_agree(line):
    assert command(f"{line} -o out -q").output == command(f"{line} --out out --quiet --overwrite").output == ""
    assert Path("out").is_dir()


def test_workers():
    for flags in ("--workers 3", config({"workers": 3})):
        assert result(f"tokenize a.jsonl --dry-run {flags}")["workers"] == 3


SLURM = {"partition": "p", "account": "a", "time": "2:00:00", "mem": "1G", "cpus": 2, "concurrency": 3}
SLURM |= {"option": ["--qos=low", "--nice=5"]}
DETACHED = {"executor": "slurm", "detach": True}


def assert_submitted(line):
    assert result(line)["state"] == "submitted"
    given = set(Path("sbatch-arguments").read_text().split())
    assert given >= {"--partition=p", "--account=a", "--time=2:00:00", "--mem=1G", "--cpus-per-task=2"}
    assert given >= {"--qos=low", "--nice=5"}
    assert any(word.startswith("--array=") and word.endswith("%3") for word in given)


@EACH_FORM
@pytest.mark.parametrize("line", [TOKENIZE, PACK])
@pytest.mark.slow
def test_slurm_options(form, line):
    assert_submitted(f"{line} {form(DETACHED | {f'slurm_{key}': value for key, value in SLURM.items()})}")


@pytest.mark.slow
def test_pack_shares_the_executor_settings_of_a_config():
    keys = DETACHED | {"slurm": SLURM, "out": "text", "pack": {"out": "out", "seq_len": 16}}
    assert_submitted(f"pack {config(keys)}")


@pytest.mark.parametrize(("key", "meant"), [("input", "inputs"), ("output", "out"), ("as_json", "json")])
def test_a_former_config_alias_is_refused_with_its_key(key, meant):
    assert f"Did you mean {meant!r}?" in command(f"{TOKENIZE} {config({key: 'a'})}", code=1).stderr


def test_where_pack_finds_its_options_in_a_config():
    own = {"out": "out", "seq_len": 16, "overlong": "truncate"}
    for keys in (
        {"dataset": "chat", **own},
        {"inputs": ["chat.jsonl"], "out": "chat", "seed": 7, "pack": own},
        {"inputs": ["a.jsonl"], "out": "text", "pack": {"dataset": "chat", **own}},
    ):
        found = built(f"pack {config(keys)}")
        assert (found["tokenize"]["kind"], found["seq_len"], found["seed"]) == ("chat", 16, 42)


@pytest.mark.parametrize(
    ("keys", "flags", "expected"),
    [
        ({"seed": 1, "shuffle": True, "max_docs": 9}, "--seed 42 --no-shuffle", {"seed": 42, "shuffle": False}),
        ({"seed": None, "max_docs": 9}, "", {"seed": 42, "max_docs": 9}),
        ({"val_input": ["b.jsonl"]}, "--val-tokens 30", {"val_inputs": 0, "val_tokens": 30}),
        ({"val_input": ["b.jsonl"]}, "--val-from head", {"val_inputs": 0, "val_from": "head"}),
        ({"val_tokens": 30, "val_from": "head"}, "--val-input b.jsonl", {"val_inputs": 1, "val_tokens": None}),
        ({"eos_token": "<|end|>", "bos_token": "<|turn|>"}, "--no-eos --no-bos", {"eos_id": None, "bos_id": None}),
        ({"eos_token": "<|end|>", "bos_token": "<|turn|>"}, "--eos --bos", {"eos_id": 2, "bos_id": 1}),
        ({"eos": False, "bos": False}, "--eos-token <|end|> --bos-token <|turn|>", {"eos_id": 2, "bos_id": 1}),
    ],
)
def test_flags_override_a_config(keys, flags, expected):
    assert_has(built(f"{TOKENIZE} {config(keys)} {flags}"), expected)


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("", {}),
        ("--rank 1 --world-size 2 --batch-size 3 --seed 7", {"rank": 1, "world_size": 2, "batch_size": 3, "seed": 7}),
        ("--shuffle false", {"shuffle": False}),
        ("--shuffle blocks", {"shuffle": "blocks"}),
        ("--split val", {"split": "val"}),
        ("--epochs 1 --batch-size 200", {"epochs": 1, "batch_size": 200}),
        ("--max-samples 2 --batch-size 3", {"max_samples": 2, "batch_size": 3}),
        ("--batch-size 200", {"batch_size": 200}),
        ("--batch-size 20 --isolate-documents", {"batch_size": 20, "isolate_documents": True}),
        ("--batch-size 20 --no-isolate-documents", {"batch_size": 20, "isolate_documents": False}),
    ],
)
def test_show_has_the_arguments_and_defaults_of_the_loader(flags, arguments):
    (step,) = result(f"show text --step 0 --seq-len 8 {flags}")["steps"]
    assert [row["targets"] for row in step["rows"]] == next(lmshard.Loader("text", 8, **arguments))["targets"].tolist()


def test_the_other_flags_of_show(folder):
    loader = lmshard.Loader("packed")
    loader.seek(2)
    write(folder / "state.json", json.dumps(loader.state_dict()))
    resumed, direct = (result(f"show packed --steps 2 {flag}")["steps"] for flag in ("--state state.json", "--step 2"))
    assert [step["step"] for step in direct] == [2, 3]
    assert [step["rows"] for step in resumed] == [step["rows"] for step in direct]
    assert [result(f"show {name} --doc 0")["split"] for name in ("text", "choice")] == ["train", "val"]
    coloured = ["\x1b[" in command(f"show chat --doc 0 {flag}").stdout for flag in ("", "--color", "--no-color")]
    assert coloured == [False, True, False]


def test_the_flags_of_verify(folder):
    command(TOKENIZE)
    write_jsonl(folder / "a.jsonl", ["changed"] * 99)
    assert result("verify out --workers 1")["compared_with_source"] == 0
    default, zero, one = (result(f"verify out --against-source 5 {s}", code=1) for s in ("", "--seed 0", "--seed 1"))
    assert default["compared_with_source"] == 5
    assert default["problems"] == zero["problems"] != one["problems"]


# Commands to run in turn, with their exit codes. The last one's output is compared.
JSON_RUNS = {
    "tokenize": [(TOKENIZE, 0)],
    "tokenize, complete already": [(TOKENIZE, 0), (TOKENIZE, 0)],
    "tokenize --detach": [(f"{TOKENIZE} --executor slurm --detach", 0)],
    "tokenize --dry-run": [(f"{TOKENIZE} --dry-run", 0)],
    "pack": [(PACK, 0)],
    "pack --dry-run": [(f"{PACK} --dry-run", 0)],
    "export": [("export text -o out --format llmc", 0)],
    "inspect": [("inspect text", 0)],
    "inspect, packed": [("inspect packed", 0)],
    "inspect, bare": [("inspect bare", 0)],
    "show --doc": [("show chat --doc 0", 0)],
    "show --step": [("show packed --step 0", 0)],
    "verify": [("verify text", 0)],
    "status, done": [("status text", 0)],
    "status, failed": [(f"{TOKENIZE} bad.jsonl", 1), ("status out", 0)],
}


def key_paths(value, prefix=""):
    """Such as `splits.train.tokens` and `steps[].rows`."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, f"{prefix}[]")}
    if not isinstance(value, dict):
        return set()
    children = {f"{prefix}.{key}".removeprefix("."): item for key, item in value.items()}
    return set(children).union(*(key_paths(item, path) for path, item in children.items()))


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) if "--detach" in n else n for n in JSON_RUNS])
def test_json_keys(folder, name):
    write_bare(folder / "bare", [np.arange(9, dtype=np.uint16)] * 2)
    *before, last = JSON_RUNS[name]
    for line, code in before:
        command(line, code)
    released = json.loads((HERE / "json_keys.json").read_bytes())[name]
    assert set(released) - key_paths(result(*last)) == set()


def test_states():
    assert [result(TOKENIZE)["state"] for _ in range(2)] == ["finished", "already finished"]
    assert result("status out")["state"] == "done"
    command(f"{TOKENIZE} bad.jsonl --overwrite", code=1)
    assert result("status out")["state"] == "failed"


@pytest.mark.parametrize(
    "line",
    [
        "tokenize none.jsonl -o out",
        "pack none -o out --seq-len 16",
        "export none -o out --format llmc",
        "export chat -o out --format llmc",
        "inspect none",
        "show none --doc 0",
        "verify none",
        "status none",
        f"{TOKENIZE} --detach",
        f"{TOKENIZE} --config none.yaml",
        f"{TOKENIZE} --config mistyped.yaml",
    ],
)
def test_an_expected_failure_exits_with_1(folder, line):
    write(folder / "mistyped.yaml", "shufle: true")
    failed = command(line, code=1)
    assert (failed.stdout, failed.stderr.startswith("error: ")) == ("", True)


@pytest.mark.parametrize(
    "line",
    [
        "wrong",
        *FLAGS,
        "tokenize a.jsonl",
        "tokenize -o out",
        "pack text -o out",
        "pack text --seq-len 16",
        "export text -o out",
        "export text --format llmc",
        "show text --doc 0 --step 0",
        "show text --doc 0 --step 0",
        "show text chat --doc 0",
        "show text --step 0 --seq-len 8 --rank -1",
        "verify text --workers 0",
        *(f"{TOKENIZE} {flag}" for flag in ("--wrong", "--workers 0", "--slurm-cpus 0", "--slurm-concurrency 0")),
        *(f"{TOKENIZE} {flag}" for flag in ("--shard-tokens 0", "--max-docs 0", "--max-tokens x", "--val-tokens -1")),
        *(f"{TOKENIZE} {flag}" for flag in ("--max-errors 200%", "--encoding wrong", "--separator ''", "--seed x")),
        f"{TOKENIZE} --seed {2**63}",
        f"{TOKENIZE} --config wrong-value.yaml",
        f"{PACK} --seq-len 0",
    ],
)
def test_a_usage_error_exits_with_2(folder, line):
    write(folder / "wrong-value.yaml", "val_from: wrong")
    command(line, code=2)
    assert not Path("out").exists()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
@pytest.mark.slow
def test_an_interrupt_exits_with_130(how):
    process = spawn("tokenize", "-", "-o", "out", "--kind", "text", stdin=subprocess.PIPE)
    try:
        wait_for(lambda: "tokenizing" in process.stderr.readline() or process.poll() is not None)
        process.send_signal(how)
        process.wait(60)  # with the input still open
    finally:
        finish(process, code=130)
