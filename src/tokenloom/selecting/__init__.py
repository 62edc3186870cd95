"""`select`: choose, repeat and subsample documents by their columns."""
