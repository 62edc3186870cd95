"""Streams of documents, the runs of tokens that they are made of, and their identity."""
