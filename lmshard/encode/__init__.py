"""Tokenizers, engines, and records to tokens."""
