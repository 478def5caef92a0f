"""Train a small GPT on an lmshard dataset, and resume it on any number of ranks.

torchrun --standalone --nproc-per-node 2 scripts/train_tiny.py out/demo --steps 50 --checkpoint out/run
torchrun --standalone --nproc-per-node 1 scripts/train_tiny.py out/demo --steps 99 --checkpoint out/run --batch-size 16
"""

import argparse
import gc
import json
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


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    data = lmshard.open(args.dataset)
    loader = lmshard.torch.Loader(data, args.seq_len, args.batch_size)
    vocab_size = data.require_manifest("training")["tokenizer"]["vocab_size"]
    model = nn.parallel.DistributedDataParallel(TinyGPT(vocab_size, args.seq_len))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "loader": loader, "step": step}

    first = 0
    if args.checkpoint and args.checkpoint.exists():
        dcp.load(saved := state(0), checkpoint_id=args.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
        first = saved["step"]

    for step in range(first, args.steps):
        batch = next(loader)
        # Divide by the targets of all ranks, so that the gradient does not depend on how rows are shared out.
        dist.all_reduce(count := (batch["targets"] != -100).sum())
        logits = model(batch["input_ids"]).flatten(0, 1)
        loss = nn.functional.cross_entropy(logits, batch["targets"].flatten(), reduction="sum") / count.clamp(min=1)
        optimizer.zero_grad()
        (loss * dist.get_world_size()).backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            print(json.dumps({"step": step, "loss": total.item()}), flush=True)

    if args.checkpoint:
        dcp.save(state(max(first, args.steps)), checkpoint_id=args.checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--steps", type=int, default=50, help="stop when so many are done in all")
    parser.add_argument("--batch-size", type=int, default=8, help="for each rank")
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--checkpoint", type=Path, help="resume from this folder if it exists, and save to it")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    train(args)
    gc.collect()  # a model that outlives its process group can deadlock gloo on the way out
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
