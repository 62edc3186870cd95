"""Benchmark prompts: runs of real text, each exactly as long as asked by the server's own count.

`lengths` says how long each is, `opening` turns the input into `texts`, `drawing` picks places in them, `cutting`
finds where each prompt ends by the `counting` of a server, and `formats` writes the file.
"""
