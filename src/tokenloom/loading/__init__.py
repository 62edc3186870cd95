"""`load`: build the tree that a path or a config stands for."""
