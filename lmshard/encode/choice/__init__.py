"""Multiple-choice records to documents."""
