"""Whole files as ids of characters or words, with flair's semantics.

vocabulary = vocab("corpus/train", min_count=5)
ids = TextDataset("corpus/train", vocabulary)[0]
"""
