"""Detection of duplicates, near-duplicates and video sequences."""
