"""The numbers that decide where shards end. They are constants of the format: never tune them.

Where shards end decides their fingerprints, and so the order of samples. A half-finished folder also records its
place as a count of blocks. `tests/preparation/test_shard_bounds.py` holds the results that they must keep giving.
"""

# A file that cannot be cut ends its shards at the end of a block. A small `shard_size` makes blocks smaller still.
BLOCK_BYTES = 3 << 20
# Small blocks are gathered into one task, up to so many or until it is this full, and a shard ends with a task.
BLOCKS_PER_TASK = 64
FULL_TASK = 3 / 4
# Parquet records a row group's size before dictionaries are expanded, so a batch is also limited in rows.
PARQUET_BATCH_ROWS = 8192
IN_MEMORY_BATCH_ROWS = 1000
# The text in a compressed file is taken to be so many times its size, when inputs are planned into units.
USUAL_COMPRESSION = 3
FILES_PER_UNIT = 10_000
