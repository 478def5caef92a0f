"""The jobs that write: each one's plan, stages and tasks, and how a dataset is committed."""
