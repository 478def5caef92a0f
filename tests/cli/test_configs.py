"""Each shipped config from end to end, and the recipe that the manual gives for it."""

import re

import pytest
import zstandard

import lmshard
from tests import vocabularies
from tests.sources.servers import Server
from tests.support import ROOT, conversations, jsonl, library_texts, questions, run, write, write_jsonl

NAMES = ["fineweb-gpt2", "fineweb-edu-qwen3", "dolma-olmo", "slimpajama", "ultrachat-sft", "mmlu"]
UNREACHABLE = {"fineweb-edu-qwen3": vocabularies.qwen, "dolma-olmo": lambda _: "EleutherAI/pythia-70m"}


def test_every_config_is_tested():
    assert sorted(path.stem for path in (ROOT / "configs").iterdir()) == sorted(NAMES)


@pytest.mark.parametrize("name", NAMES)
def test_config(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    config, texts, arguments = ROOT / f"configs/{name}.yaml", library_texts(3000), []
    with Server() as server:
        if name == "dolma-olmo":
            server.files = {f"/{n}.json.gz": jsonl(texts[n::3]) for n in range(3)}
            write(tmp_path / "dolma-v1_7.txt", "\n".join(server.url + path for path in server.files))
            write(tmp_path / "dolma-held-out.txt", f"{server.url}/2.json.gz")
        elif name == "slimpajama":
            for n, folder in enumerate(["train/chunk1", "train/chunk2", "validation/chunk1"]):
                write(
                    tmp_path / f"SlimPajama-627B/{folder}/example_0.jsonl.zst", zstandard.compress(jsonl(texts[n::3]))
                )
        else:
            records = {"ultrachat-sft": conversations(100), "mmlu": questions(50)}.get(name, texts)
            arguments = [write_jsonl(tmp_path / "in.jsonl", records)]
        if name in UNREACHABLE:
            arguments += ["--tokenizer", UNREACHABLE[name](tmp_path / "tokenizer.json")]
        run("tokenize", "--config", config, *arguments)
    if "pack:" in config.read_text():
        run("pack", "--config", config)
    for out in (tmp_path / "out").iterdir():
        run("verify", out)
        assert "val" in lmshard.open(out).splits

    (section,) = (
        part
        for part in (ROOT / "docs/recipes.md").read_text().split("\n## ")
        if f"--config configs/{name}.yaml" in part
    )
    (code,) = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    exec(code, names := {"lmshard": lmshard, "data_parallel_rank": 0, "data_parallel_size": 1})
    assert names["batch"]["input_ids"].ndim == 2
