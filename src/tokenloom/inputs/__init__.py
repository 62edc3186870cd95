"""Files, hub datasets and lists become blocks of records, each of which knows its line or row.

found = resolve_inputs(["web/*.jsonl.zst"], options)
for input, block in read_blocks(found.inputs, options):
    block.texts(), block.rows
"""
