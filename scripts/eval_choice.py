"""Score a Hugging Face model on a dataset made with `lmshard tokenize --kind choice`, by subject.

python scripts/eval_choice.py out/mmlu --model openai-community/gpt2
"""

import argparse
import json
from collections import Counter

import torch
from transformers import AutoModelForCausalLM

import lmshard.torch


@torch.inference_mode()
def score(model: torch.nn.Module, loader: lmshard.torch.Loader) -> dict:
    """The prediction is the likeliest of the letters on offer."""
    right: Counter[str] = Counter()
    asked: Counter[str] = Counter()
    for batch in loader:
        real = (batch["answer_token_id"] >= 0).nonzero()[:, 0]
        positions, choices = batch["answer_position"][real], batch["choice_token_ids"][real]
        # Padding is on the right, where a causal model cannot see it.
        logits = model(input_ids=batch["input_ids"][real, : positions.max() + 1], use_cache=False).logits
        scores = (
            logits[range(len(real)), positions].gather(1, choices.clamp(min=0)).masked_fill(choices < 0, -torch.inf)
        )
        correct = choices[range(len(real)), scores.argmax(1)] == batch["answer_token_id"][real]
        for row, is_right in zip(real.tolist(), correct.tolist()):
            asked[batch["subject"][row]] += 1
            right[batch["subject"][row]] += is_right
    subjects = {name: {"questions": asked[name], "accuracy": right[name] / asked[name]} for name in sorted(asked)}
    totals = {"questions": asked.total(), "accuracy": right.total() / asked.total()}
    return totals | {"truncated": loader.truncated_questions, "subjects": subjects}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--model", required=True, help="a hub name or folder, with the dataset's tokenizer")
    parser.add_argument("--seq-len", type=int, default=1024)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()

    try:
        fields = ("input_ids", "answer_token_id", "choice_token_ids", "answer_position", "subject")
        loader = lmshard.torch.Loader(
            args.dataset,
            args.seq_len,
            args.batch_size,
            split="val",
            rank=0,
            world_size=1,
            fields=fields,
            device=args.device,
        )
    except lmshard.LmshardError as error:
        parser.exit(1, f"error: {error}\n")
    result = score(AutoModelForCausalLM.from_pretrained(args.model).to(args.device).eval(), loader)
    if args.json:
        print(json.dumps(result))
    else:
        for name, scored in [*result["subjects"].items(), ("all", result)]:
            print(f"{repr(name)[1:-1] or '(none)':<40} {scored['accuracy']:7.1%} of {scored['questions']}")


if __name__ == "__main__":
    main()
