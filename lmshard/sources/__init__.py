"""Find inputs, split them into units, and yield their records."""
