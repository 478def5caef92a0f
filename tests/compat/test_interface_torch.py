"""What release 0.1.0 offered in lmshard.torch. Additions pass; removals and changes fail."""

from pathlib import Path

import torch

import lmshard.torch
from tests.compat.signatures import assert_is_a_loader, assert_takes

TEXT = Path(__file__).parent / "v1/text"


def test_names():
    assert set(lmshard.torch.__all__) >= {"Dataset", "Loader"}


def test_loader():
    def released(data, seq_len=None, batch_size=1, *, device="cpu", prefetch=4): ...

    assert_is_a_loader(lmshard.torch.Loader, TEXT)
    assert_takes(lmshard.torch.Loader, released)
    loader = lmshard.torch.Loader(TEXT, 8)
    assert_takes(loader.close, lambda: ...)
    assert loader.device == torch.device("cpu")
    assert next(loader)["input_ids"].dtype == torch.int64


def test_dataset():
    def released(
        data,
        seq_len=None,
        *,
        seed=42,
        split="train",
        epochs=None,
        shuffle=False,
        max_samples=None,
        fields=None,
        isolate_documents=None,
    ): ...

    assert_takes(lmshard.torch.Dataset, released)
    dataset = lmshard.torch.Dataset(TEXT, 8)
    assert isinstance(dataset, torch.utils.data.Dataset)
    assert len(dataset) == 143
    assert {name: (value.dtype, value.shape) for name, value in dataset[0].items()} == {
        "input_ids": (torch.int64, (8,)),
        "targets": (torch.int64, (8,)),
    }
