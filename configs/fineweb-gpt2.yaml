# GPT-2 shards of FineWeb, with shard 0 for validation. The recipe is in docs/recipes.md.
#   lmshard tokenize --config configs/fineweb-gpt2.yaml
inputs: [HuggingFaceFW/fineweb]
subset: sample-10BT
out: out/fineweb-gpt2
tokenizer: openai-community/gpt2
shard_tokens: 100M
min_shard_tokens: 10M # hand-written shard loaders fail on a shard that is shorter than a step
