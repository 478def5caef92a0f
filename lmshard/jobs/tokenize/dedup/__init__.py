"""--dedup: keep the first of each set of equal documents, in the whole corpus."""
