# scripts/docs builds this. The hook adds index.md, flags.md, changelog.md and contributing.md.
site_name: lmshard
site_dir: build/manual
use_directory_urls: false # so that it can be read from the disk
strict: true
hooks: [scripts/mkdocs_hook.py]
theme: {name: readthedocs, highlightjs: false} # highlight.js would be fetched from the Internet
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start: [index.md, walkthrough.md, recipes.md]
  - Tokenize: [tokenize.md, inputs.md, tokenizers.md, chat.md]
  - Select: [select.md, find.md]
  - Pack: [pack.md]
  - Plan: [plans.md]
  - Train: [reader.md, trainers.md]
  - Reference: [commands.md, flags.md, cluster.md, stores.md, format.md]
  - The project: [benchmarks.md, tested.md, architecture.md, changelog.md, contributing.md]
