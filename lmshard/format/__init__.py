"""What is on disk: names, manifest, array files and atomic writes."""
