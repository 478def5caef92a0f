# MMLU's test questions, all in shard 0. The recipe is in docs/recipes.md.
#   lmshard tokenize --config configs/mmlu.yaml
inputs: [cais/mmlu]
subset: all
split: test
out: out/mmlu
tokenizer: openai-community/gpt2
kind: choice
