"""`info`, `report`, `show` and `verify`: what is in a dataset."""
