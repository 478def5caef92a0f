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


def error_of(call, *arguments):
    try:
        call(*arguments)
    except lmshard.LmshardError as error:
        return str(error)


def around_an_append(rank):
    """`before` is a copy of `after` that lacks its append. Rank 0 always gets there first."""

    def in_turn(call, *arguments):
        if rank:
            torch.distributed.barrier()
        found = error_of(call, *arguments)
        if not rank:
            torch.distributed.barrier()
        return found

    mine = ["before", "after"][rank]
    resumed = lmshard.Loader(mine, 8, seed=2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        resumed.load_state_dict(lmshard.Loader("before", 8, seed=2).state_dict())
    apart = lmshard.Loader(mine, 8)
    found = {"apart": in_turn(next, apart), "again": in_turn(next, apart), "resumed": in_turn(next, resumed)}
    found["dataset"] = in_turn(len, lmshard.torch.Dataset(mine, 8))
    found["reopened"] = in_turn(lambda: [next(lmshard.Loader(data, 8, seed=5)) for data in ("before", "after")])
    found["alone"] = in_turn(next, lmshard.Loader(mine, 8, seed=3, world_size=1))
    with warnings.catch_warnings(record=True) as caught:
        in_turn(next, lmshard.Loader("after", 16, seed=rank))
    assert ["another seed" in str(warning.message) for warning in caught] == [True] * rank
    for seed, (batch, length) in enumerate([(0, 0), (rank, 0), (0, rank)], 6):
        stage, stale = {"steps": 9, "seq_len": 8, "global_batch_size": 2 << batch}, batch or length
        plan = lmshard.Plan({"seed": seed, "max_seq_len": 8 << length, "sources": {"a": "after"}, "stages": [stage]})
        with warnings.catch_warnings(record=True) as caught:
            in_turn(next, lmshard.Loader(plan))
        assert ["another plan" in str(warning.message) for warning in caught] == [True] * stale
    if rank:
        found["on one rank"] = error_of(next, lmshard.Loader("after", 8, seed=4))
    return found


if __name__ == "__main__":
    rank, size = os.environ["RANK"], os.environ.pop("WORLD_SIZE")
    del os.environ["RANK"]
    too_early = lmshard.torch.Loader("out", 8)
    next(too_early)
    os.environ.update(RANK=rank, WORLD_SIZE=size)

    result = {"unbroken": accelerate(None)}
    torch.distributed.barrier()
    result["resumed"] = accelerate("checkpoint-32")
    result["too early"] = error_of(next, too_early)
    result["appends"] = around_an_append(int(rank))
    model = small_model()
    recipe("Your own loop", model=torch.nn.parallel.DistributedDataParallel(model))
    result["gradient"] = model.lm_head.weight.grad.tolist()
    Path(f"rank-{rank}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()
