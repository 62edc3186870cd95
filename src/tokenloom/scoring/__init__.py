"""`score`: compute columns for every document of a dataset."""
