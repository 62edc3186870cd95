"""Files and hub datasets become blocks of records, each knowing its origin.

found = find_inputs(["web/*.jsonl.zst"], options)
for source, block in read_blocks(found.sources, options):
    block.values, block.rows
"""
