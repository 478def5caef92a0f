"""Aligned, capped and balanced rows give a real model the loss of their documents, run one by one."""

import itertools
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

import lmshard.torch
from tests.encode.in_process import call, result, say
from tests.support import pack, write_jsonl
from tests.trainers.recipes import loss_of_documents, recipe, small_model
from tests.vocabularies import template


def summed_loss(model, batch):
    labels = batch.pop("labels")
    logits = model(**batch, use_cache=False).logits
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


@pytest.mark.parametrize("flags", [(), ("--align", 16), ("--max-docs-per-row", 2, "--align", 3)])
@pytest.mark.parametrize("kind", ["text", "chat"])
@torch.no_grad()
def test_the_loss_is_that_of_the_documents(dataset, chat_dataset, kind, flags):
    source = dataset if kind == "text" else chat_dataset
    rows, model = pack(source, Path("rows"), "--seq-len", 768, "--overlong", "drop", *flags), small_model()
    batch = next(lmshard.torch.Loader(rows, batch_size=5, shuffle=False, fields=("input_ids", "labels")))
    held = (rows.split("train").entries(0, len(rows.documents()))["start"] < 5 * 768).sum()
    total, count = loss_of_documents(model, itertools.islice(rows.documents(), held))
    assert held > 5 and (batch["labels"][:, 1:] != -100).sum() == count
    torch.testing.assert_close(summed_loss(model, batch), total, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
@torch.no_grad()
def test_joined_turns_have_the_loss_of_the_turns(tokenize, tmp_path, name):
    messages = [say("user", "Weather?"), say("assistant", "", reasoning_content="Ask.", tool_calls=[call(0, "Oslo")])]
    messages += [result(0, "9"), say("assistant", "Cold.", reasoning_content="Tell.")]
    messages += [say("user", "Sure?"), say("assistant", "Yes.", reasoning_content="Confirm.")]
    flags, model = ("--chat-template", template(name), "--val-tokens", 0), small_model()
    joined = tokenize(write_jsonl(tmp_path / "whole.jsonl", [{"messages": messages}]), *flags, "--per-turn")
    turns = write_jsonl(tmp_path / "turns.jsonl", [{"messages": messages[:stop]} for stop in (2, 4, 6)])
    apart = tokenize(turns, *flags, "--train-on", "last")
    total, count = loss_of_documents(model, apart.documents())
    rows = pack(joined, Path("rows"), "--seq-len", 768)
    batch = next(lmshard.torch.Loader(rows, batch_size=rows.packing["rows"], fields=("input_ids", "labels")))
    assert len(joined.documents()) < 3 and (batch["labels"] != -100).sum() == count
    torch.testing.assert_close(summed_loss(model, batch), total, rtol=1e-4, atol=0)


def test_balanced_micro_batches_give_the_same_gradient():
    plain, balanced = small_model(), small_model()
    for rank in range(2):
        loader = partial(lmshard.torch.Loader, rank=rank, world_size=2)
        summed_loss(plain, next(loader("packed", batch_size=4, fields=("input_ids", "labels")))).backward()
        with patch("lmshard.torch.Loader", loader):
            for batch in recipe("Balanced ranks", lmshard=lmshard)["micro_batches"]:
                summed_loss(balanced, batch).backward()
    assert list(itertools.chain(*plain.seen)) != list(itertools.chain(*balanced.seen))
    for ours, theirs in zip(balanced.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-2)


def test_capped_rows_compile_once(chat_dataset):
    rows = pack(chat_dataset, Path("rows"), "--seq-len", 1024, "--overlong", "drop", "--max-docs-per-row", 6)
    graphs, counts = [], set()
    lengths = torch.compile(lambda edges: edges.diff(), backend=lambda graph, _: graphs.append(graph) or graph)
    for batch in lmshard.torch.Loader(rows, batch_size=2, epochs=1, fields=("cu_seqlens", "max_seqlen")):
        assert type(batch["max_seqlen"]) is int and batch["max_seqlen"] == lengths(batch["cu_seqlens"]).max()
        counts.add(len(batch["cu_seqlens"].unique()))
    assert len(graphs) == 1 < len(counts)
