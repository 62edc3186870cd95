"""`convert`: write a dataset again in another format."""
