import json
import socket
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from tokenizers import Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

from tests.encode.test_choice import prompt
from tests.support import ROOT, questions, start, write


def start_training(ranks, *arguments):
    """Each rank as torchrun would start it, but as a child of this process, which can then kill it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks)}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "scripts/train_tiny.py", *arguments]
    places = [{"RANK": str(rank)} for rank in range(ranks)] if ranks > 1 else [{}]  # one needs no torchrun
    return [start(command, env | place, stderr=None) for place in places]


def logged_steps(ranks, until=None):
    """All the ranks are killed once the step `until` is logged."""
    steps = []
    try:
        for line in ranks[0].stdout:
            steps += [json.loads(line)] if line.startswith("{") else []
            if steps and steps[-1]["step"] == until:
                return steps
        assert [rank.wait(120) for rank in ranks] == [0] * len(ranks)
        return steps
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def test_a_killed_run_resumes_on_fewer_ranks_and_follows_the_unbroken_one(dataset, chat_dataset, tmp_path):
    def plan(short_steps):
        stages = [
            {"name": "short", "steps": short_steps, "seq_len": 16, "global_batch_size": 12, "weights": {"text": 1}},
            {"name": "long", "steps": 12, "seq_len": 64, "global_batch_size": 8, "weights": {"text": 3, "chat": 1}},
        ]
        sources = {"text": str(dataset.path), "chat": str(chat_dataset.path)}
        return write(tmp_path / "run.yaml", json.dumps({"sources": sources, "stages": stages}))

    saving = ("--checkpoint", tmp_path / "run", "--save-every", 7)
    killed = logged_steps(start_training(2, plan(10**6), *saving), until=15)  # however late the kill comes
    saved = int(max((tmp_path / "run").glob("*/.metadata")).parent.name.removeprefix("step-"))
    resumed = logged_steps(start_training(1, plan(saved + 3), *saving))
    unbroken = logged_steps(start_training(2, plan(saved + 3)))
    assert [step["stage"] for step in resumed] == ["short"] * 3 + ["long"] * 12
    assert unbroken[-1]["loss"] < unbroken[0]["loss"] - 0.5
    for step in killed[:saved] + resumed:
        assert step == pytest.approx(unbroken[step["step"]], abs=1e-3)


@torch.no_grad()
def test_choice_scores_equal_those_of_one_question_at_a_time(choice_dataset, tiny, tmp_path):
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=700, n_embd=32, n_layer=2, n_head=2, initializer_range=0.5)).eval()
    model.save_pretrained(tmp_path)
    tokenizer, results = Tokenizer.from_file(str(tiny)), defaultdict(list)
    for record in questions(23):
        logits = model(torch.tensor([tokenizer.encode(prompt(record)).ids])).logits[0, -1]
        letters = [
            tokenizer.encode(f"{prompt(record)} {letter}").ids[-1] for letter in "ABCDE"[: len(record["choices"])]
        ]
        results[record["subject"]].append(logits[letters].argmax().item() == record["answer"])
    command = [sys.executable, ROOT / "scripts/eval_choice.py", choice_dataset.path, "--model", tmp_path, "--json"]
    scored = json.loads(subprocess.check_output(command))
    assert scored["subjects"] == {
        name: {"questions": len(right), "accuracy": sum(right) / len(right)} for name, right in results.items()
    }
    assert 0 < scored["accuracy"] < 1
