"""Benchmark prompts: runs of real text, each exactly as long as asked by the server's own count.

`lengths` or `traces` says how long each is, and `corpus_inputs` turns the input into a `corpus`. The `cutter` has
`places` pick where each starts, and `exact_length` find where it ends by the count of a `server`. `formats` writes
the file.
"""
