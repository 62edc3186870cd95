"""A pass over the tokens, and any job that ends in a selection."""
