"""From a dataset's documents to rows of one length."""
