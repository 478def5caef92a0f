"""Reading datasets, with numpy and the standard library only."""
