"""Benchmark prompts: runs of real text, each exactly as long as asked by the server's own count.

`lengths` says how long each is, `corpus_inputs` turns the input into a `corpus`, `places` picks where each starts,
`exact_length` finds where it ends by the count of a `server`, and `formats` writes the file.
"""
