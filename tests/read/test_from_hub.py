"""Training on an hf:// URL, through the real client and a stand-in hub."""

import json
import pickle
import shutil
import sys
import types

import numpy as np
import pytest
from huggingface_hub import constants, file_download, scan_cache_dir

import lmshard
import lmshard.torch
from lmshard import LmshardError, LmshardWarning
from lmshard.storage import backoff
from tests.inputs.servers import Hub, HubHandler, commit
from tests.read.test_llmc import write_bin
from tests.read.test_megatron import build
from tests.support import counting, everything, files, finish, ids, pack, run, run_json, spawn, start, wait_for, write

ROOT = "hf://datasets/org/data"
URL = f"{ROOT}/web"
OTHERS = {"README.md": b"", "corpus.jsonl": b"{}", "web/notes.txt": b"notes", "web2/shards/a_i_1_t_1.npy": b"other"}
FIRST_BATCH = """
import json, sys, lmshard
print(json.dumps(next(lmshard.Loader(sys.argv[1], 16, 2))["input_ids"].tolist()))
"""


def uploaded(folder, below="web/"):
    return {f"{below}{path}": data for path, data in everything(folder).items()}


def batches(loader, count=3):
    return [next(loader)["input_ids"].tolist() for _ in range(count)]


@pytest.fixture
def hub(tmp_path, monkeypatch, dataset):
    """This process and its children see no other hub."""
    with Hub() as server:
        server.cache = tmp_path / "cache"
        server.branches = server.repos["org/data"] = {"main": uploaded(dataset.path) | OTHERS}
        server.first = commit(server.branches["main"])
        server.push = lambda files: server.branches.update(old=server.branches["main"], main=files)
        server.fetched = lambda: {
            str(path).split("/", 1)[1] for path in everything(server.cache / "datasets--org--data/snapshots")
        }
        for name, value in {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": server.cache, "HF_TOKEN": ""}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "0")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        for module in (constants, file_download):  # older clients keep a copy
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        yield server


@pytest.fixture
def bare(tmp_path):
    counting(tmp_path / "bare", 4000)
    return tmp_path / "bare"


def test_it_is_the_dataset_that_was_uploaded(hub, dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "xxhash", None)  # so no checksum can excuse a file that seems to have changed
    data = lmshard.open(URL)
    assert hub.fetched() == set(uploaded(dataset.path))
    assert (ids(data), data.decode([5, 6])) == (ids(dataset), dataset.decode([5, 6]))
    assert data.path == URL
    assert repr(URL) in repr(data)
    assert batches(lmshard.torch.Loader(URL, 16, 2)) == batches(lmshard.Loader(dataset, 16, 2))
    (repository,) = scan_cache_dir(hub.cache).repos
    assert repository.refs["main"].commit_hash == hub.first


@pytest.mark.parametrize("url", [ROOT, f"{ROOT}@v1/", f"{ROOT}@main/a [1]//"])
def test_a_bare_folder(hub, bare, url):
    below = "a [1]/" if "[" in url else ""
    deeper = {f"{below}other_i_more/other_i_1_t_1.npy": b"other"}
    hub.branches["main"] = hub.branches["v1"] = uploaded(bare, below) | deeper | OTHERS
    assert lmshard.open(url).tokens()[:].tolist() == list(range(4000))
    assert hub.fetched() == set(uploaded(bare, below))


def test_llmc_and_megatron_files(hub, tmp_path):
    for number in range(3):
        write_bin(tmp_path / f"up/llmc/train_{number}.bin", np.arange(100) + 100 * number)
    for name in ("text", "text_more"):
        build(tmp_path / f"up/{name}", [[1, 2, 3], [4, 5]])
    hub.push(uploaded(tmp_path / "up", ""))
    assert lmshard.open(f"{ROOT}/llmc").tokens()[:].tolist() == list(range(300))
    for name in ("text", "text.idx"):
        data = lmshard.open(f"{ROOT}/{name}")
        assert (ids(data), data.sources) == ([[1, 2, 3], [4, 5]], [f"{ROOT}/text.bin"])
    assert hub.fetched() == {name for name in hub.branches["main"] if "more" not in name}


@pytest.mark.parametrize(
    ("url", "message", "fetched"),
    [
        (ROOT, f"{ROOT} holds neither a manifest.json", []),
        (f"{ROOT}/none", f"{ROOT}/none is not a folder", []),
        (f"{ROOT}@v9/web", "no branch, tag or commit", []),
        ("hf://datasets/org/none", "HF_TOKEN", []),
        ("hf://org/data", "hf://datasets/owner/name", []),
        (f"{ROOT}@../web", "hf://datasets/owner/name", []),
        (f"{ROOT}/weights", "does not begin as llm.c's", ["weights/0.bin"]),
        (f"{ROOT}/gap", "Shard 2", []),
        (f"{ROOT}/images", f"{ROOT}/images/manifest.json", ["images/manifest.json"]),
        (URL, f"{URL}/index/index_i_000001.npy is missing", ["web/manifest.json"]),
    ],
)
def test_what_is_no_dataset_is_not_fetched(hub, url, message, fetched):
    del hub.branches["main"]["web/index/index_i_000001.npy"]
    junk = "weights/0.bin weights/1.bin gap/a_i_1_t_1.npy gap/a_i_3_t_1.npy images/manifest.json images/a.png"
    hub.branches["main"] |= dict.fromkeys(junk.split(), b"{}")
    with pytest.raises(LmshardError, match=message):
        lmshard.open(url)
    assert hub.fetched() == set(fetched)


def test_a_gated_repository(hub, dataset, monkeypatch):
    hub.tokens["org/data"] = "hf_SECRET"
    with pytest.raises(LmshardError, match="Accept its terms"):
        lmshard.open(URL)
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET")
    assert lmshard.open(URL).fingerprint == dataset.fingerprint


def test_without_the_client(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", None)
    with pytest.raises(LmshardError, match="pip install huggingface_hub"):
        lmshard.open(URL)


@pytest.mark.slow
def test_the_ranks_of_a_machine_fetch_it_once(hub, dataset, bare, monkeypatch):
    answer, routes = HubHandler.hub, []

    def answer_and_note(handler, name, files, route, *rest):
        routes.append(route)
        return answer(handler, name, files, route, *rest)

    def push_once_all_have_asked():
        wait_for(lambda: routes.count("revision") >= 3)
        hub.push(uploaded(bare))

    monkeypatch.setattr(HubHandler, "hub", answer_and_note)
    hub.cdn.faults = [push_once_all_have_asked]
    ranks = [
        start([sys.executable, "-c", FIRST_BATCH, URL], env={"RANK": str(rank), "WORLD_SIZE": "3"}) for rank in range(3)
    ]
    outputs, errors = zip(*map(finish, ranks))
    assert [row for output in outputs for row in json.loads(output)] == batches(lmshard.Loader(dataset, 16, 6))[0]
    assert {hub.resolves(name) for name in uploaded(dataset.path)} == {1}
    assert "".join(errors).count(f"MB of {ROOT}, at commit {hub.first}") == 1
    assert lmshard.open(URL).manifest is None  # the branch did move
    hub.seen.clear()
    assert lmshard.open(f"{ROOT}@{hub.first}/web").fingerprint == dataset.fingerprint
    assert hub.seen == []


def test_a_rate_limit_is_waited_out(hub, dataset, monkeypatch):
    def sleep(seconds):
        hub.now += seconds

    monkeypatch.setattr(backoff, "time", types.SimpleNamespace(sleep=sleep, time=lambda: hub.now))
    lmshard.open(URL)
    hub.limits["api"] = 1
    assert lmshard.open(URL).fingerprint == dataset.fingerprint
    assert (hub.refused, hub.now) == ({"api": 1}, 301)


def test_retry_after_is_honoured_for_an_hour(hub, monkeypatch):
    waits = []
    monkeypatch.setattr(backoff, "time", types.SimpleNamespace(sleep=waits.append, time=lambda: sum(waits)))
    monkeypatch.setattr(HubHandler, "is_refused", lambda it, _: it.reply(429, headers={"Retry-After": 900}) or True)
    with pytest.raises(LmshardError, match="429"):
        lmshard.open(URL)
    assert waits == [900] * 4


@pytest.mark.slow
def test_without_the_hub_only_a_whole_copy_is_served(hub, bare, monkeypatch):
    hub.push(uploaded(bare))
    with monkeypatch.context() as down:
        down.setattr(HubHandler, "is_refused", lambda handler, _: handler.reply(503) or True)
        with pytest.raises(LmshardError, match="does not answer"):
            lmshard.open(URL)
    lmshard.open(URL)
    with monkeypatch.context() as down:
        down.setattr(HubHandler, "is_refused", lambda handler, _: handler.reply(503) or True)
        with pytest.warns(LmshardWarning, match="read from the cache"):
            assert len(lmshard.open(URL).tokens()) == 4000
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.seen.clear()
    output, errors = finish(spawn("inspect", URL, "--json"))
    assert (json.loads(output)["splits"]["train"]["tokens"], errors) == (4000, "")
    max(hub.cache.glob("*/snapshots/*/web/*.npy")).unlink()
    assert "HF_HUB_OFFLINE is set" in finish(spawn("inspect", URL), code=1)[1]
    assert hub.seen == []


def test_workers_keep_the_commit_when_the_branch_moves(hub, dataset, bare):
    data, loader, items = lmshard.open(URL), lmshard.Loader({URL: 1}, 16, 2), lmshard.torch.Dataset(URL, 16)
    hub.push(uploaded(bare))
    shutil.rmtree(hub.cache)  # as on another machine
    assert ids(pickle.loads(pickle.dumps(data))) == ids(dataset)
    assert pickle.loads(pickle.dumps(items))[3]["input_ids"].tolist() == dataset.tokens()[48:64].tolist()
    copy = pickle.loads(pickle.dumps(loader))
    copy.set_weights({URL: 2})
    assert batches(copy) == batches(lmshard.Loader({dataset.path: 1}, 16, 2))


@pytest.mark.filterwarnings("ignore:No tokenizer")
def test_a_mixtures_state(hub, bare, tmp_path):
    loader = lmshard.Loader({URL: 1, str(bare): 1}, 16, 2)
    batches(loader)
    state = loader.state_dict()
    assert set(state["paths"]) == set(loader.usage()) == {URL, str(bare)}
    following = batches(loader, 1)
    hub.push(hub.branches["main"] | {"README.md": b"edited"})
    resumed = lmshard.Loader({URL: 1, str(bare): 1}, 16, 2)
    resumed.load_state_dict(state)
    assert batches(resumed, 1) == following
    shown = run_json("show", "--state", write(tmp_path / "state.json", json.dumps(state)), "--batch-size", 2)
    assert [row["input_ids"] for row in shown["steps"][0]["rows"]] == following[0]
    counting(tmp_path / "rebuilt", 500)
    hub.push(uploaded(tmp_path / "rebuilt"))
    with pytest.raises(LmshardError, match=f"{URL} was built again"):
        lmshard.Loader({URL: 1, str(bare): 1}, 16, 2).load_state_dict(state)


def test_a_cached_file_that_is_written_over_is_not_served(hub):
    data = lmshard.open(URL)
    (link,) = hub.cache.glob("*/snapshots/*/web/shards/shard_i_000001_*")
    link.write_bytes(link.read_bytes()[:-2] + b"\7\0")
    with pytest.raises(LmshardError, match=f"{URL} has changed"):
        data.tokens()[:10]
    (problem,) = run_json("verify", URL, code=1)["problems"]
    assert problem.startswith(f"{URL}/shards/shard_i_000001_")


def test_the_commands(hub, dataset, tmp_path):
    assert run_json("status", URL)["state"] == "done"
    assert hub.fetched() == {"web/manifest.json"}
    for command, *flags in (["verify"], ["inspect"], ["show", "--doc", 3], ["find", "--text", "import"]):
        ours, local = (run_json(command, path, *flags) | {"seconds": 0} for path in (URL, dataset.path))
        assert json.dumps(ours) == json.dumps(local).replace(str(dataset.path), URL)
    for name, path in (("ours", URL), ("local", dataset.path)):
        run("export", path, "-o", tmp_path / name, "--format", "megatron")
    assert everything(tmp_path / "ours") == everything(tmp_path / "local")
    assert hub.fetched() == set(uploaded(dataset.path))


def test_a_jobs_tasks_keep_its_commit(hub, dataset, tmp_path):
    hub.cdn.faults = [lambda: hub.push(OTHERS)]
    run("pack", URL, "-o", tmp_path / "ours", "--seq-len", 64, "--overlong", "split", "--workers", 2)
    assert files(tmp_path / "ours") == files(pack(dataset, tmp_path / "local", "--seq-len", 64, "--overlong", "split"))
    assert hub.branches["main"] == OTHERS


@pytest.mark.slow
def test_a_quiet_function_on_an_open_dataset(hub, capfd):
    data = lmshard.open(URL)
    hub.push(OTHERS)
    shutil.rmtree(hub.cache / f"datasets--org--data/snapshots/{hub.first}/web/shards")
    capfd.readouterr()
    assert lmshard.verify(data, quiet=True)["path"] == URL
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    "command", [["tokenize"], ["pack", "--seq-len", 8], ["export", "--format", "llmc"], ["find", "--text", "a"]]
)
def test_the_hub_is_no_output(hub, command):
    assert "hf upload" in run(*command, URL, "-o", f"{ROOT}/out", code=1).stderr
    assert hub.seen == []
