"""From a sample's index to its tokens, in three steps: which source and which of its rows (`sample_order`), which runs
of which shards that row is made of (`layouts`), and reading them (`rows`)."""
