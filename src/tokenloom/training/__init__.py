"""Batches, the loader and its state, and the steps of a run."""
