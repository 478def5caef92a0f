"""Progress, numbers and other people's text, as the command line and the Python functions show them."""
