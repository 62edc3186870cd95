"""Batches, the loader and its state, and plans of a run."""
