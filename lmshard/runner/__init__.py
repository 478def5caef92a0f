"""Run any resumable job: its workspace, stages, tasks and receipts, on any executor."""
