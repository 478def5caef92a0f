"""The language of --where: from text to a tree, and back to text in one canonical form."""
