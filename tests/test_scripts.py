import json
import os
import socket
import subprocess
import sys
from collections import defaultdict

import pytest
import torch
from tokenizers import Tokenizer
from transformers import GPT2Config, GPT2LMHeadModel

from tests.encode.test_choice import prompt
from tests.support import ROOT, questions


def train(dataset, ranks, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        *torchrun,
        f"--nproc-per-node={ranks}",
        ROOT / "scripts/train_tiny.py",
        dataset.path,
        *map(str, arguments),
    ]
    output = subprocess.check_output(
        command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}, text=True, timeout=300
    )
    return [json.loads(line)["loss"] for line in output.splitlines() if line.startswith("{")]


def test_a_run_resumed_on_fewer_ranks_follows_the_unbroken_one(dataset, tmp_path):
    unbroken = train(dataset, 2, "--steps", 30)
    broken = train(dataset, 2, "--steps", 12, "--checkpoint", tmp_path / "run")
    broken += train(dataset, 1, "--steps", 30, "--checkpoint", tmp_path / "run", "--batch-size", 16)
    assert unbroken[-1] < unbroken[0] - 1
    assert broken == pytest.approx(unbroken, abs=1e-3)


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
