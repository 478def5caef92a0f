"""--append: which inputs a finished dataset lacks, and the plan that adds them."""
