# FineWeb-Edu for Qwen3, shuffled, in rows of 32,768. The recipe is in docs/recipes.md.
#   lmshard tokenize --config configs/fineweb-edu-qwen3.yaml
#   lmshard pack --config configs/fineweb-edu-qwen3.yaml
inputs: [HuggingFaceFW/fineweb-edu]
subset: sample-10BT
out: out/fineweb-edu-qwen3
tokenizer: Qwen/Qwen3-0.6B
eos_token: <|endoftext|> # this tokenizer's own EOS, <|im_end|>, ends a chat turn
shuffle: true

pack:
  out: out/fineweb-edu-qwen3-32k
  seq_len: 32768
  strategy: best-fit # or concat, or pad for one document a row
