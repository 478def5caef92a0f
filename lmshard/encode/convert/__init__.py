"""Rank files, tekken.json and SentencePiece models, as a tokenizer.json that gives the maker's ids."""
