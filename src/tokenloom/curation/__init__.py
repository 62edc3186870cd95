"""Finding documents in place. Each function here returns a selection, which is a dataset and copies no tokens."""
