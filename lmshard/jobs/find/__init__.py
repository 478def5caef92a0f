"""Find the documents that hold a string, or that share tokens with a test set."""
