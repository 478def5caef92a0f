"""The fields, as a real model takes them."""

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from lmshard import Loader
from tests.read.test_fields import FIELDS
from tests.support import pack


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
