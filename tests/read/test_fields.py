"""Every field, against rows worked out by hand and against a real model."""

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lmshard import Loader
from tests.support import ids, pack, write_jsonl

FIELDS = ("input_ids", "targets", "labels", "attention_mask", "position_ids", "segment_ids", "cu_seqlens", "text")
X = -100


@pytest.fixture
def small(tokenize, tmp_path):
    """Three documents, in which an EOS in mid-text is no boundary."""
    data = tokenize(
        write_jsonl(tmp_path / "a.jsonl", ["1<|endoftext|>2", "3", "4 5"]),
        "--val-tokens",
        0,
        "--special-tokens",
        "parse",
    )
    assert ids(data) == [[A, 0, B, 0], [C, 0], [D, S, E, 0]]
    return data


A, B, C, D, E, S = 28, 29, 30, 31, 32, 232


def served(data, *arguments, **options):
    return {
        name: values.tolist()
        for name, values in next(Loader(data, *arguments, shuffle=False, fields=FIELDS, **options)).items()
    }


def test_packed_rows(small, tmp_path):
    packed = pack(small, tmp_path / "p", "--seq-len", 7, "--strategy", "greedy")
    assert served(packed, batch_size=3, epochs=1) == {
        "input_ids": [[A, 0, B, 0, C, 0, 0], [D, S, E, 0, 0, 0, 0], [0] * 7],
        "targets": [[0, B, 0, X, 0, X, X], [S, E, 0, X, X, X, X], [X] * 7],
        "labels": [[X, 0, B, 0, X, 0, X], [X, S, E, 0, X, X, X], [X] * 7],
        "attention_mask": [[1, 1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 0, 0, 0], [0] * 7],
        "position_ids": [[0, 1, 2, 3, 0, 1, 0], [0, 1, 2, 3, 0, 1, 2], list(range(7))],
        "segment_ids": [[1, 1, 1, 1, 2, 2, 0], [1, 1, 1, 1, 0, 0, 0], [0] * 7],
        "cu_seqlens": [0, 4, 6, 7, 11, 14, 21],
        "text": ["1<|endoftext|>2<|endoftext|>3<|endoftext|>", "4 5<|endoftext|>", ""],
    }
    joined = served(packed, isolate_documents=False)
    assert (joined["targets"], joined["position_ids"]) == ([[0, B, 0, C, 0, X, X]], [list(range(7))])


def test_plain_windows(small):
    plain, isolated = (served(small, 3, 3, isolate_documents=isolate) for isolate in (None, True))
    assert plain["labels"] == plain["input_ids"] == [[A, 0, B], [0, C, 0], [D, S, E]]
    assert plain["targets"] == [[0, B, 0], [C, 0, D], [S, E, 0]]
    assert isolated["targets"] == [[0, B, 0], [X, 0, X], [S, E, 0]]
    assert isolated["labels"] == [[X, 0, B], [X, X, 0], [X, S, E]]
    assert (plain["position_ids"][1], isolated["position_ids"][1]) == ([0, 1, 2], [0, 0, 1])
    assert plain["segment_ids"] == isolated["segment_ids"] == [[1, 1, 1], [1, 2, 2], [1, 1, 1]]


def test_concatenated_rows_keep_their_last_target(small, tmp_path):
    packed = pack(
        small, tmp_path / "p", "--seq-len", 3, "--strategy", "concat", "--shard-tokens", 3, "--pad-token", "</s>"
    )
    plain, isolated = (served(packed, batch_size=4, isolate_documents=isolate) for isolate in (None, True))
    assert plain["input_ids"] == [[A, 0, B], [0, C, 0], [D, S, E], [0, 4, 4]]
    assert plain["targets"] == [[0, B, 0], [C, 0, D], [S, E, 0], [X, X, X]]
    assert isolated["targets"] == [[0, B, 0], [X, 0, X], [S, E, 0], [X, X, X]]


def test_a_mixture_of_windows_and_packed_chat_serves_each_as_it_would_alone(dataset, chat_dataset, tmp_path):
    sources = [dataset.path, pack(chat_dataset, tmp_path / "p", "--seq-len", 512).path]
    mixed = next(Loader(dict.fromkeys(sources, 1), batch_size=20, fields=(*FIELDS, "sample_ids", "source_ids")))
    for row, (source, sample) in enumerate(zip(mixed["source_ids"], mixed["sample_ids"])):
        alone = Loader(sources[source], 512, shuffle=False, fields=FIELDS)
        alone.seek(sample)
        assert all(
            np.array_equal(values[0], mixed[name][row]) for name, values in next(alone).items() if name != "cu_seqlens"
        )


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_a_packed_row_gives_the_logits_and_loss_of_its_documents_alone(dataset, tmp_path, attention):
    torch.manual_seed(0)
    torch.set_num_threads(1)  # with more, logits do not repeat to this tolerance on a busy machine
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = (
        LlamaForCausalLM(LlamaConfig(vocab_size=700, initializer_range=0.3, attn_implementation=attention, **sizes))
        .double()
        .eval()
    )
    loader = Loader(
        pack(dataset, tmp_path / "p", "--seq-len", 512, "--strategy", "greedy"), batch_size=3, fields=FIELDS[:-1]
    )
    batch = {name: torch.from_numpy(values) for name, values in next(loader).items()}
    inputs = {name: batch[name] for name in ("input_ids", "position_ids", "labels")}
    together = model(**inputs, use_cache=False)

    total = count = 0
    for start, end in zip(batch["cu_seqlens"], batch["cu_seqlens"][1:]):
        if batch["attention_mask"].flatten()[start] and end - start > 1:
            tokens = batch["input_ids"].flatten()[None, start:end]
            alone = model(input_ids=tokens, labels=tokens)
            torch.testing.assert_close(together.logits.flatten(0, 1)[start:end], alone.logits[0], atol=1e-3, rtol=0)
            total, count = total + alone.loss * (end - start - 1), count + end - start - 1
    assert batch["segment_ids"].max() > 1
    torch.testing.assert_close(together.loss, total / count)
    torch.testing.assert_close(
        together.loss,
        torch.nn.functional.cross_entropy(together.logits.flatten(0, 1), batch["targets"].flatten()).float(),
    )
    # The two calls that docs/packing.md warns of.
    for leaking in ({"use_cache": True}, {"use_cache": False, "attention_mask": batch["attention_mask"]}):
        assert (model(**inputs, **leaking).logits - together.logits)[batch["attention_mask"] == 1].abs().max() > 0.1
