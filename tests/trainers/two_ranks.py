"""One of two ranks, which run the recipes that need a process group."""

import json
import os
import warnings
from pathlib import Path

import torch

import lmshard.torch
from tests.trainers.recipes import recipe, small_model


def accelerate(resume_from):
    model = small_model()
    recipe("Accelerate", model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), resume_from=resume_from)
    return model.seen


if __name__ == "__main__":
    rank, size = os.environ["RANK"], os.environ.pop("WORLD_SIZE")
    del os.environ["RANK"]
    too_early = lmshard.torch.Loader("out", 8)
    os.environ.update(RANK=rank, WORLD_SIZE=size)

    result = {"unbroken": accelerate(None)}
    torch.distributed.barrier()
    result["resumed"] = accelerate("checkpoint-32")
    with warnings.catch_warnings(record=True) as caught:
        next(too_early)
    result["warnings"] = [str(warning.message) for warning in caught]
    model = small_model()
    recipe("Your own loop", model=torch.nn.parallel.DistributedDataParallel(model))
    result["gradient"] = model.lm_head.weight.grad.tolist()
    Path(f"rank-{rank}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()
