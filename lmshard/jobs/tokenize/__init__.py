"""From a corpus to shards of documents."""
