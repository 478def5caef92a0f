"""Other trainers' token files, read where they lie. They name no tokenizer, and have no checksums."""
