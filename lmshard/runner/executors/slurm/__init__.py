"""The Slurm executor. arrays.py runs tasks; element.py and checkup.py are the programs that its jobs run."""
