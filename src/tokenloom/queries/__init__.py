"""The user's SQL over a dataset's columns, and the files that are joined to them."""
