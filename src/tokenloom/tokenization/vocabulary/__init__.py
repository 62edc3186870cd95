"""Vocabularies of characters or words: their files, and their use as tokenizers."""
