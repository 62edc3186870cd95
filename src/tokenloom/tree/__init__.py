"""A dataset as a tree of nodes, with its names, selections and table of columns."""
