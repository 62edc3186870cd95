"""`Dataset`, the public face of a node, and its rows for trainers."""
