"""Benchmark prompts: runs of real text, each exactly as long as asked by the server's own count.

`lengths` or `traces` says how long each is, and `corpora` opens the text. The `cutter` has `places` find where each
starts and ends, by the count of a `server`. `formats` writes the file.
"""
