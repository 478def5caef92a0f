"""Conversations to documents with loss masks."""
