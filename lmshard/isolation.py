"""What a transformers model needs to keep the documents of a row apart, and checks that it does.

Each kind of kernel reads the boundaries from another argument. Plain attention takes `position_ids`, FlashAttention and
gated DeltaNet take `cu_seq_lens_q` and its three companions, and convolutions and Mamba take `seq_idx`. A kernel that
lacks its own runs across documents, with no error.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from lmshard.errors import LmshardError, brief
from lmshard.format.layout import IGNORE, Array
from lmshard.read.batch import common_cap, segment_edges

_PAD_INSTEAD = "pack with --strategy pad, which gives each document a row of its own"
_PLAIN_ATTENTION = ("sdpa", "eager", "flex_attention")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_FIRST_LENGTH, _SECOND_LENGTH = 24, 8  # a short second document, since a convolution leaks into its start alone
_LEAST_LEAK = 1e-4


class PackedItem(dict[str, Any]):
    """An item whose documents must be kept apart. Its type tells a DataLoader to batch it with `collate`."""

    most_documents: int | None = None  # in a row of its dataset


def boundaries(position_ids: Array, most_documents: int | None = None) -> dict[str, Any]:
    """The other arguments, which count through the rows laid end to end."""
    starts = position_ids == 0
    edges = segment_edges(starts, most_documents)
    longest = int(np.diff(edges).max())
    documents = np.cumsum(starts, dtype=np.int32).reshape(position_ids.shape) - 1
    return {
        "cu_seq_lens_q": torch.from_numpy(edges),
        "cu_seq_lens_k": torch.from_numpy(edges.copy()),
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": torch.from_numpy(documents),
    }


def collate(items: Sequence[Mapping[str, Any]], max_docs_per_row: int | None = None) -> dict[str, Any]:
    """Make items of `lmshard.torch.Dataset` into the batch that `lmshard.torch.Loader` would give.

    Items know their pack's `max_docs_per_row`, unless they were rebuilt as plain dicts.
    """
    batch: dict[str, Any] = default_collate([dict(item) for item in items])
    # The Trainer rebuilds each item, so only its values can show that it is isolated: its first label is ignored.
    if "position_ids" in batch and "labels" in batch and (batch["labels"][:, 0] == IGNORE).any():
        cap = common_cap(getattr(item, "most_documents", None) or max_docs_per_row for item in items)
        batch |= boundaries(batch["position_ids"].numpy(), cap)
    return batch


def check_isolation(model: torch.nn.Module, batch_size: int = 2) -> None:
    """Raise LmshardError if the documents of a packed row see each other in this model, with its present kernels.

    It runs a tiny batch twice, with other tokens in each row's first document, and compares the second's logits.
    """
    embeddings = (module.num_embeddings for module in model.modules() if isinstance(module, torch.nn.Embedding))
    shape = (2, batch_size, _FIRST_LENGTH + _SECOND_LENGTH)
    ids = np.random.default_rng(0).integers(next(embeddings, _FIRST_LENGTH), size=shape)
    ids[1, :, _FIRST_LENGTH:] = ids[0, :, _FIRST_LENGTH:]
    positions = np.tile(np.r_[:_FIRST_LENGTH, :_SECOND_LENGTH], (batch_size, 1))
    name = type(model).__name__
    try:
        with _evaluating(model):
            before, after = (_logits(model, each, positions) for each in ids)
    except Exception as error:
        raise LmshardError(
            f"{name} cannot run {batch_size} packed rows ({brief(error)}). Install the kernels that it asks for. Some "
            f"take only batch_size=1. Otherwise {_PAD_INSTEAD}."
        ) from error
    change = (after.float() - before.float()).abs()
    leak = float(change[:, _FIRST_LENGTH:].mean() / change[:, :_FIRST_LENGTH].mean())
    # Scans and mixtures of experts round differently when a neighbour changes, though nothing is passed on.
    dtypes = {before.dtype, next(model.parameters()).dtype}
    rounding = max(4 * torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    if not leak < max(_LEAST_LEAK, rounding):
        raise LmshardError(
            f"The documents of a packed row see each other in {name}: changing one moved the next one's logits by "
            f"{leak:.2g} of its own. Try another attn_implementation or batch_size=1, or {_PAD_INSTEAD}."
        )


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _logits(model: torch.nn.Module, ids: Array, positions: Array) -> torch.Tensor:
    device = next(model.parameters()).device
    batch = {"position_ids": torch.from_numpy(positions), **boundaries(positions), "use_cache": False}
    arguments = {
        name: value.to(device) if isinstance(value, torch.Tensor) else value
        for name, value in batch.items()
        if _takes(model.forward, name)
    }
    output = model(torch.from_numpy(ids).to(device), **arguments)
    logits: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return logits


def _takes(function: Callable[..., Any], name: str) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def require_isolating_trainer(trainer: Any, item: Mapping[str, Any]) -> None:
    """Raises unless a Hugging Face Trainer will give its model the boundaries that it needs.

    The model is not run, since it may be sharded and not yet on its devices.
    """
    from transformers import PreTrainedModel

    model = next((module for module in trainer.model.modules() if isinstance(module, PreTrainedModel)), None)
    if model is None:
        return
    config = model.config.get_text_config()
    batch = trainer.data_collator([{name: value for name, value in item.items() if torch.is_tensor(value)}] * 2)
    reads_positions_alone = (
        config._attn_implementation in _PLAIN_ATTENTION
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and not any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    )
    if "position_ids" not in inspect.signature(model.forward).parameters:
        cause = f"{type(model).__name__} takes no position_ids. For this model, {_PAD_INSTEAD}"
    elif "attention_mask" in batch or not (reads_positions_alone or "cu_seq_lens_q" in batch):
        cause = "its collator hides their boundaries from this model. Pass data_collator=lmshard.torch.collate"
    elif getattr(model.config, "use_cache", False):
        cause = "a cache hides their boundaries. Set model.config.use_cache = False"
    else:
        return
    raise LmshardError(f"In this Trainer the documents of a row would see each other: {cause}.")
