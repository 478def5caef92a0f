"""What a user can ask for, declared and checked once."""
