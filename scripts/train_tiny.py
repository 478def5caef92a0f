"""Train a small GPT by a plan, or on one dataset, and resume it on any number of ranks.

torchrun --standalone --nproc-per-node 2 scripts/train_tiny.py run.yaml --checkpoint out/run
python scripts/train_tiny.py run.yaml --checkpoint out/run
"""

import argparse
import gc
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import lmshard.torch


class TinyGPT(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        length = ids.shape[1]
        hidden = self.tokens(ids) + self.positions(torch.arange(length))
        return self.head(self.layers(hidden, nn.Transformer.generate_square_subsequent_mask(length), is_causal=True))


def plan_of(args: argparse.Namespace) -> lmshard.Plan:
    if args.data.endswith((".yaml", ".yml", ".json")):
        return lmshard.Plan(args.data)
    stage = {"steps": args.steps, "seq_len": args.seq_len, "global_batch_size": args.batch_size * dist.get_world_size()}
    return lmshard.Plan({"sources": {"data": args.data}, "stages": [stage]})


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    plan = plan_of(args)
    loader = lmshard.torch.Loader(plan)
    vocab_size = next(iter(plan.sources.values())).require_manifest("training")["tokenizer"]["vocab_size"]
    model = nn.parallel.DistributedDataParallel(TinyGPT(vocab_size, plan.max_seq_len))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state() -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments}

    # A checkpoint's .metadata is written last, so one that a kill has cut short lacks it.
    if args.checkpoint and (finished := sorted(args.checkpoint.glob("step-*/.metadata"))):
        dcp.load({"loader": loader}, checkpoint_id=finished[-1].parent)  # first, since it explains an edited plan
        dcp.load(saved := state(), checkpoint_id=finished[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

    for step, batch in enumerate(loader, loader.step):
        # Divide by the targets of all ranks, so that the gradient does not depend on how rows are shared out.
        dist.all_reduce(count := (batch["targets"] != -100).sum())
        logits = model(batch["input_ids"]).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, batch["targets"].flatten(), reduction="sum") / count.clamp(min=1)
        optimizer.zero_grad()
        (loss * dist.get_world_size()).backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            print(json.dumps({"step": step, "stage": loader.stage, "loss": total.item()}), flush=True)
        if args.checkpoint and (loader.step % args.save_every == 0 or loader.step == plan.steps):
            dcp.save(state() | {"loader": loader}, checkpoint_id=args.checkpoint / f"step-{loader.step:09}")
            if dist.get_rank() == 0:  # for --state in `show` and `seen`
                (args.checkpoint / "loader.json").write_text(json.dumps(loader.state_dict()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a plan's file, or a dataset")
    parser.add_argument("--checkpoint", type=Path, help="save in this folder, and resume from the latest there")
    parser.add_argument("--save-every", type=int, default=100, help="steps")
    without_plan = parser.add_argument_group("for a dataset")
    without_plan.add_argument("--steps", type=int, default=50, help="stop when so many are done in all")
    without_plan.add_argument("--batch-size", type=int, default=8, help="for each rank")
    without_plan.add_argument("--seq-len", type=int, default=64)
    args = parser.parse_args()

    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    else:  # started without torchrun
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    train(args)
    gc.collect()  # a model that outlives its process group can deadlock gloo on the way out
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
