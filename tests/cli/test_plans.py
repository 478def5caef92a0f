"""`inspect`, `show` and `seen` on a plan, against what its loader serves."""

import json
import sys
from collections import defaultdict
from xml.etree import ElementTree

import pytest

import lmshard
from tests.support import pack, run, run_json, write, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::lmshard.LmshardWarning")

STAGES = [
    {"name": "ramp", "steps": 30, "seq_len": 32, "global_batch_size": 8, "weights": {"text": 1}},
    {"name": "main", "steps": 25, "seq_len": 64, "weights": {"text": 2, "chat": 1}},
    {"name": "decay", "steps": 45, "seq_len": 256, "weights": {"text": 1, "packed": 1, "chat": 4}},
]


def write_plan(folder, sources, stages=STAGES):
    sources = {name: {"path": str(data.path), "max_epochs": 2} for name, data in sources.items()}
    return write(folder / "run.yaml", json.dumps({"sources": sources, "stages": stages}))


@pytest.fixture(scope="module")
def plan(tmp_path_factory, dataset, chat_dataset):
    folder = tmp_path_factory.mktemp("run")
    packed = pack(dataset, folder / "packed", "--seq-len", 256)
    return write_plan(folder, {"text": dataset, "chat": chat_dataset, "packed": packed})


@pytest.fixture(scope="module")
def shown(plan):
    return run_json("show", plan, "--step", 0, "--steps", 999)["steps"]


def served_at(steps):
    found = defaultdict(set)
    for step in steps:
        for piece in (piece for row in step["rows"] for piece in row["pieces"]):
            found[piece["source"], piece["row"]].add(step["step"])
    return found


def test_show_without_flags_prints_the_first_step(plan, shown):
    assert run_json("show", plan)["steps"] == shown[:1]


def test_inspect_gives_each_stage_what_the_loader_serves(plan):
    loader, tokens = lmshard.Loader(lmshard.Plan(plan), fields=("input_ids", "source_ids")), defaultdict(int)
    for batch in loader:
        for source in batch["source_ids"]:
            tokens[loader.stage, ("text", "chat", "packed")[source]] += loader.seq_len
    result = run_json("inspect", plan)
    assert {(s["name"], name): used["tokens"] for s in result["stages"] for name, used in s["usage"].items()} == tokens
    assert result["usage"] == loader.usage()
    lines = run("inspect", plan).stdout.splitlines()
    assert lines[1] == "ramp: steps 0 to 29, 8 rows of 32, 7.68k tokens"
    assert lines[2].split()[:5] == ["text", "7.68k", "100.0%", "7.68k", "100.0%"]
    assert lines[-2].split()[5::2] == [f"{result['usage']['chat']['epochs']:.3f}", "max_epochs"]


def test_show_numbers_steps_as_the_run_does(plan, shown, tmp_path):
    loader = lmshard.Loader(lmshard.Plan(plan))
    expected = [(loader.step - 1, loader.stage, batch["targets"].tolist()) for batch in loader]
    assert [(step["step"], step["stage"], [row["targets"] for row in step["rows"]]) for step in shown] == expected
    loader.seek(step=54)
    state = write(tmp_path / "state.json", json.dumps(loader.state_dict()))
    for flags in (("--step", 54), ("--state", state), ("--state", state, "--step", 54)):
        steps = run_json("show", plan, *flags, "--steps", 2, "--rank", 3, "--world-size", 4)["steps"]
        assert steps == [step | {"rows": step["rows"][6:]} for step in shown[54:56]]
    assert "== step 55 (decay), rank 0 of 1, batch row 0" in run("show", plan, "--step", 55).stdout
    (step,) = run_json("show", plan, "--step", 1, "--split", "val", "--seq-len", 64, "--batch-size", 3)["steps"]
    assert [row["sample_id"] for row in step["rows"]] == [3, 4, 5]


@pytest.mark.parametrize("before", [100, 41, 0])
def test_seen_names_the_steps_that_show_the_document(plan, shown, dataset, chat_dataset, tmp_path, before):
    listed = [
        {"source": dataset.sources[0], "row": row} for row in range(1, 602)
    ]  # validation too, and one past the end
    listing = write_jsonl(tmp_path / "list.jsonl", [*listed, {"source": chat_dataset.sources[0]}])
    result, expected = run_json("seen", plan, listing, "--step", before), served_at(shown[:before])
    assert len(result["documents"]) == 601 + len(chat_dataset.documents())
    found = {(each["source"], each["row"]): each["steps"] for each in result["documents"] if each["steps"]}
    assert found == {document: sorted(steps) for document, steps in expected.items()}
    summary = f"{len(expected)} of {result['listed']} listed documents were served before step {before}.\n"
    assert run("seen", plan, listing, "--step", before).stdout.startswith(summary)


def test_seen_says_which_test_records_a_checkpoint_has_met(plan, shown, dataset, texts, tmp_path):
    long = [row for row, text in enumerate(texts, 1) if len(text) > 900]
    served = served_at(shown[:30])
    met, unmet = ([row for row in long if ((dataset.sources[0], row) in served) == is_met] for is_met in (True, False))
    tests = write_jsonl(tmp_path / "test.jsonl", [texts[unmet[0] - 1], texts[met[0] - 1]])
    run("find", dataset.path, "--overlap", tests, "--ngram", 200, "-o", tmp_path / "leaked.jsonl")
    assert run("seen", plan, tmp_path / "leaked.jsonl", "--step", 30).stdout.splitlines()[:2] == [
        "1 of 2 listed documents was served before step 30.",
        "The served documents overlap at least test record 2.",
    ]


def test_a_state_gives_the_commands_an_appended_source_as_it_was(tokenize, texts, tmp_path):
    old, new = write_jsonl(tmp_path / "old.jsonl", texts[:60]), write_jsonl(tmp_path / "new.jsonl", texts[60:99])
    data = tokenize(old)
    plan = write_plan(tmp_path, {"text": data}, STAGES[:1])
    loader = lmshard.Loader(lmshard.Plan(plan))
    loader.seek(step=20)
    state = write(tmp_path / "state.json", json.dumps(loader.state_dict()))
    listing = write_jsonl(tmp_path / "list.jsonl", [{"source": str(old)}])
    commands = [("inspect", plan), ("show", plan, "--step", 3), ("seen", plan, listing, "--step", 20)]
    expected = [run_json(*command) for command in commands]
    tokenize(new, "--append", out=data.path)
    assert [run_json(*command, "--state", state) for command in commands] == expected
    assert all("pass its latest state with --state" in run(*command).stderr for command in commands)
    write_jsonl(listing, [{"source": str(new), "row": 1}])
    assert run("seen", plan, listing, "--state", state).stdout == "0 of 1 listed document was served before step 20.\n"


def test_a_mistyped_plan(plan):
    assert f"Did you mean {plan}?" in run("show", plan.with_name("rnu.yaml"), code=1).stderr


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("show --step 100", 1, "last step is 99"),
        ("show --step 0 --world-size 3", 1, "Stage ramp has global_batch_size 8, which 3 ranks do not divide"),
        ("show --step 0 --batch-size 4", 1, "takes no --batch-size"),
        ("show --step 0 --seed 4", 1, "takes no --seed 4"),
        ("show --doc 0", 2, "--doc is for a dataset"),
        ("inspect --tokens 1B", 2, "--tokens is for datasets"),
        ("inspect other", 2, "Give it alone"),
        ("seen none.jsonl", 1, "Cannot read"),
        ("seen none.jsonl --step 101", 1, "has 100 steps"),
    ],
)
def test_flags_that_do_not_fit_a_plan(plan, flags, code, message):
    name, *rest = flags.split()
    assert message in run(name, plan, *rest, code=code).stderr


@pytest.mark.slow
def test_pictures_name_what_they_show(plan, dataset, chat_dataset, tokenize, tmp_path):
    import matplotlib

    def words(*arguments):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            run("inspect", *arguments, "--plot", tmp_path / "plot.svg")
        return {text.strip() for text in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()}

    assert words(plan) >= {"text", "chat", "packed", "ramp", "decay", "epochs", "share of trained tokens", "max_epochs"}
    assert words(dataset.path, chat_dataset.path) >= {"length in tokens", "documents", "256"}
    assert words(chat_dataset.path, "--by", "_source") >= {"Shares by _source", "trained tokens"}
    assert "What _tokens >= x keeps, at its quantiles" in words(dataset.path, "--by", "_tokens")
    wide = tokenize(write_jsonl(tmp_path / "wide.jsonl", ["a " * int(1.2**power) for power in range(45)]))
    assert words(wide.path, "--by", "_tokens") >= {"10", "100", "1,000"}
    assert "End it with .png" in run("inspect", plan, "--plot", tmp_path / "plot", code=1).stderr


def test_the_extra_is_named_if_matplotlib_is_missing(plan, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "lmshard.cli.plot", raising=False)
    monkeypatch.delattr(sys.modules["lmshard.cli"], "plot", raising=False)
    assert "lmshard[plot]" in run("inspect", plan, "--plot", tmp_path / "plot.png", code=1).stderr


def test_a_state_from_before_a_source_joined_does_not_vouch_for_it(tokenize, dataset, texts, tmp_path):
    plan = write_plan(tmp_path, {"text": dataset}, STAGES[:1])
    state = write(tmp_path / "state.json", json.dumps(lmshard.Loader(lmshard.Plan(plan)).state_dict()))
    data = tokenize(write_jsonl(tmp_path / "old.jsonl", texts[:60]))
    tokenize(write_jsonl(tmp_path / "new.jsonl", texts[60:99]), "--append", out=data.path)
    plan = write_plan(tmp_path, {"text": dataset, "late": data}, STAGES[:1])
    assert "takes late with all that was appended" in run("inspect", plan, "--state", state).stderr
