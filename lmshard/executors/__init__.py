"""Run tasks here, on Slurm or on Ray. Nothing in this package knows about tokens."""
