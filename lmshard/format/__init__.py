"""What a dataset's files are called and what they hold, in every version that was ever released."""
