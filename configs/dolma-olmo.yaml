# Dolma v1.7 for OLMo, in EOS-joined rows of 1,024. docs/recipes.md says how to make the two lists.
#   lmshard tokenize --config configs/dolma-olmo.yaml
#   lmshard pack --config configs/dolma-olmo.yaml
inputs: ["@dolma-v1_7.txt"]
val_input: ["@dolma-held-out.txt"] # these URLs are kept out of training
out: out/dolma-olmo
tokenizer: allenai/OLMo-1B-hf
shuffle: true # the list is sorted by source

pack:
  out: out/dolma-olmo-1024
  seq_len: 1024
  strategy: concat
