"""The dataset tree: building it from configs, finding its shards, and looking into it."""
