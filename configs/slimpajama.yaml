# A local copy of SlimPajama, which has been reported gone from the hub, or any corpus with train/ and validation/
# folders. The recipe is in docs/recipes.md.
#   lmshard tokenize --config configs/slimpajama.yaml
inputs: [./SlimPajama-627B/train] # every */*.jsonl.zst below it; parquet and Arrow work alike
val_input: [./SlimPajama-627B/validation]
out: out/slimpajama
tokenizer: EleutherAI/pythia-70m # the GPT-NeoX vocabulary
