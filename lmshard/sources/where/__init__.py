"""Apply --where to records, with the same result in every format."""
