"""From a dataset to another trainer's format."""
