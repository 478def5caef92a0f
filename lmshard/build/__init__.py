"""The tokenize, pack and export jobs."""
