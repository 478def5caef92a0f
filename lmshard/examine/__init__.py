"""Look inside a dataset or a run: inspect, show, verify and status. Each gives plain data for the CLI to print."""
