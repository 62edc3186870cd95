"""A writer packs the loss mask as it comes, wherever its batches end."""

import numpy as np
import pytest

from tokenloom.documents import Documents
from tokenloom.shards.base import OpenOptions
from tokenloom.shards.lookup import open_shard
from tokenloom.shards.writer import ShardWriter, TokenFacts, layout_of


@pytest.mark.parametrize("format", ["megatron", "fast-llm"])
@pytest.mark.parametrize("seed", range(5))
def test_batches_with_and_without_a_mask_give_the_shard_of_all_at_once(tmp_path, format, seed):
    rng = np.random.default_rng(seed)
    batches = [Documents.from_lists([[7] * size]) for size in rng.integers(1, 20, 9)]
    for batch in batches[seed::2]:
        batch.loss_mask = rng.random(len(batch.tokens)) < 0.5
    whole, fingerprints = Documents.join(batches), set()
    for name, added in (("apart", batches), ("whole", [whole])):
        writer = ShardWriter(f"{tmp_path}/{name}", "train", format, TokenFacts("uint16", None, {}))
        for batch in added:
            writer.add(batch)
        description = writer.commit()[0]
        fingerprints.add(description.fingerprint)
        shard = open_shard(f"{tmp_path}/{name}{layout_of(format).named_by}", OpenOptions())
        assert shard.loss_mask(0, len(whole.tokens)).tolist() == whole.trained.tolist()
        assert description.num_trained_tokens == whole.trained.sum()
    assert len(fingerprints) == 1
