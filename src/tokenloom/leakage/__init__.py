"""`leaks`: the documents that hold a benchmark's items."""
