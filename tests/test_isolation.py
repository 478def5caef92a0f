"""A packed row gives a real model the logits and loss of its documents alone, or something raises."""

from itertools import pairwise

import pytest
import torch
from torch.utils.data import DataLoader

import lmshard.torch
from lmshard import LmshardError
from lmshard.torch import check_isolation, collate
from tests.models import (
    ATTENTION_ONLY,
    HYBRID,
    WITHOUT_POSITIONS,
    tiny_model,
    use_flash_stand_ins,
    use_recurrent_stand_ins,
)
from tests.support import Tokenize, pack, write_jsonl

RELEASED_FIELDS = ("input_ids", "position_ids", "labels")
BROUGHT = {"position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, tiny, texts):
    folder = tmp_path_factory.mktemp("short")
    return Tokenize(folder, tiny)(write_jsonl(folder / "a.jsonl", [text[:70] for text in texts[:90]]))


@pytest.fixture(scope="module")
def packed(dataset):
    return pack(dataset, dataset.path.with_name("packed"), "--seq-len", 96, "--strategy", "greedy")


@pytest.fixture(scope="module")
def capped(dataset):
    return pack(dataset, dataset.path.with_name("capped"), "--seq-len", 96, "--max-docs-per-row", 3, "--align", 4)


@pytest.fixture(scope="module")
def padded(dataset):
    return pack(dataset, dataset.path.with_name("padded"), "--seq-len", 96, "--strategy", "pad")


@torch.no_grad()
def assert_isolated(model, data, batch_size=3, fields=RELEASED_FIELDS, least_documents=2):
    batch = next(lmshard.torch.Loader(data, batch_size=batch_size, seed=1, fields=fields))
    together = model(**batch, use_cache=False)
    plain = next(lmshard.Loader(data, batch_size=batch_size, seed=1, fields=("segment_ids", "attention_mask")))
    segments = plain["segment_ids"] * plain["attention_mask"]  # without the padding that aligns documents
    assert segments.max() >= least_documents
    total = count = 0
    for row, of_row in enumerate(segments):
        for number in range(1, of_row.max() + 1):
            tokens = batch["input_ids"][row, of_row == number][None]
            alone = model(input_ids=tokens, labels=tokens, use_cache=False)
            torch.testing.assert_close(together.logits[row, of_row == number], alone.logits[0], atol=2e-3, rtol=0)
            if targets := tokens.shape[1] - 1:
                total, count = total + alone.loss * targets, count + targets
    torch.testing.assert_close(together.loss, total / count, atol=1e-4, rtol=0)


@pytest.mark.parametrize("attention", [None, "eager", "flash_attention_2"])
@pytest.mark.parametrize("family", ATTENTION_ONLY)
def test_attention_stays_within_documents(packed, monkeypatch, family, attention):
    use_flash_stand_ins(monkeypatch)
    model = tiny_model(family, attention)
    if (family, attention) == ("falcon", "flash_attention_2"):  # it passes no boundaries on to its layers
        assert_isolated(model, packed, batch_size=1)
        with pytest.raises(LmshardError, match="see each other"):
            check_isolation(model)
    else:
        assert_isolated(model, packed)
        check_isolation(model)


@pytest.mark.parametrize("fields", [("input_ids", "labels"), ("input_ids", "labels", "cu_seqlens")])
@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
def test_labels_bring_the_rest(packed, capped, monkeypatch, attention, fields):
    use_flash_stand_ins(monkeypatch)
    for data in packed, capped:
        assert_isolated(tiny_model("llama", attention), data, fields=fields)


def test_the_stand_in_leaks_on_positions_alone(packed, monkeypatch):
    class PositionsAlone(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_model("llama", "flash_attention_2")

        def forward(self, input_ids, position_ids):
            return self.model(input_ids, position_ids=position_ids, use_cache=False).logits

    use_flash_stand_ins(monkeypatch)
    check_isolation(PositionsAlone(), batch_size=1)
    with pytest.raises(LmshardError, match="see each other in PositionsAlone"):
        check_isolation(PositionsAlone())


@pytest.mark.parametrize("family", HYBRID)
def test_a_hybrid_without_its_kernels_raises_and_takes_padded_rows(packed, padded, family):
    model = tiny_model(family)
    with pytest.raises(ValueError, match="can't keep packed sequences apart"):
        model(**next(lmshard.torch.Loader(packed, batch_size=2, fields=RELEASED_FIELDS)), use_cache=False)
    with pytest.raises(LmshardError, match="--strategy pad"):
        check_isolation(model)
    assert_isolated(model, padded, least_documents=1)


@pytest.mark.parametrize(("family", "rows"), [("lfm2", 3), ("qwen3_5_text", 1), ("qwen3_next", 1), ("olmo_hybrid", 1)])
def test_a_hybrid_with_its_kernels_stays_within_documents(packed, monkeypatch, family, rows):
    model = tiny_model(family)
    use_recurrent_stand_ins(monkeypatch, model)
    assert_isolated(model, packed, rows)
    check_isolation(model, rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", WITHOUT_POSITIONS)
def test_the_check_finds_the_models_that_cannot_be_isolated(padded, family, dtype):
    assert_isolated(tiny_model(family), padded, least_documents=1)
    with pytest.raises(LmshardError, match="see each other"):
        check_isolation(tiny_model(family).to(dtype))


def test_the_check_leaves_the_model_and_the_seed_as_they_were():
    model = tiny_model("gpt2").to(torch.bfloat16).train()
    model.transformer.drop.eval()
    modes, seed = [module.training for module in model.modules()], torch.get_rng_state()
    check_isolation(model)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize("reader", [lmshard.torch.Loader, lmshard.torch.Dataset])
def test_an_attention_mask_is_refused_where_it_would_hide_the_boundaries(packed, padded, reader):
    fields = ("input_ids", "labels", "attention_mask")
    for more in ((), ("position_ids",)):
        with pytest.raises(LmshardError, match="Leave 'attention_mask' out"):
            reader(packed, fields=(*fields, *more))
    for allowed in (reader(padded, fields=fields), reader(packed, fields=fields, isolate_documents=False)):
        assert tuple(next(iter(allowed))) == fields


@pytest.mark.parametrize("workers", [0, 2])
def test_items_are_batched_as_the_loader_does(packed, capped, dataset, workers):
    def plain(batch):
        return {
            name: (value.dtype, value.tolist()) if torch.is_tensor(value) else value for name, value in batch.items()
        }

    fields = ("input_ids", "labels", "text", "sample_ids")
    cases = [(packed, None, BROUGHT), (capped, None, BROUGHT), (dataset, True, BROUGHT), (dataset, None, set())]
    for data, isolate, brought in cases:
        options = {"fields": fields, "isolate_documents": isolate, "shuffle": True}
        expected = plain(next(lmshard.torch.Loader(data, 96, 4, **options)))
        assert expected.keys() == {*fields, *brought}
        items = lmshard.torch.Dataset(data, 96, **options)
        rebuilt = [dict(items[number]) for number in range(4)]  # as the Trainer gives them
        assert plain(collate(rebuilt, max_docs_per_row=3 if data is capped else None)) == expected
        assert plain(next(iter(DataLoader(items, 4, num_workers=workers)))) == expected


def test_a_cap_that_the_rows_pass_is_refused(packed):
    items = lmshard.torch.Dataset(packed, fields=("input_ids", "labels"))
    with pytest.raises(LmshardError, match="the pack's own cap"):
        collate([items[number] for number in range(4)], max_docs_per_row=1)


@pytest.mark.parametrize("rows", ["packed", "capped"])
def test_the_boundaries_are_those_of_the_loaders_own_field(rows, request):
    data = request.getfixturevalue(rows)
    for batch in lmshard.torch.Loader(data, batch_size=5, max_samples=23, fields=("labels", "cu_seqlens")):
        edges = batch["cu_seqlens"].tolist()
        assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == edges
        numbers = [number for number, (start, end) in enumerate(pairwise(edges)) for _ in range(start, end)]
        assert batch["seq_idx"].flatten().tolist() == numbers
