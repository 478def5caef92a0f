"""Run tasks on this machine, on Slurm or on Ray."""
