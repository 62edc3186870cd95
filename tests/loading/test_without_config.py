"""A prepared folder is opened from its manifest. That must give what its config gives."""

import numpy as np
import pytest

import tokenloom as tl
from tokenloom.datasets.dataset import node_of
from tokenloom.loading.builder import Builder


@pytest.mark.parametrize(("format", "shard_size"), [("megatron", 10**6), ("megatron", 500), ("fast-llm", 500)])
def test_the_manifest_gives_the_dataset_that_the_config_gives(tmp_path, monkeypatch, format, shard_size):
    texts = [f"text {number} " * (number % 7 + 1) for number in range(80)]
    tl.prepare(texts, tmp_path, tokenizer="bytes", format=format, shard_size=shard_size)
    with monkeypatch.context() as patch:
        patch.setattr(Builder, "entries", None)
        direct = tl.load(tmp_path)
    monkeypatch.setattr(Builder, "_as_prepared", lambda *arguments: None)
    parsed = tl.load(tmp_path)
    assert (len(node_of(direct).shards) > 1) == (shard_size == 500)
    assert node_of(direct).identity.key == node_of(parsed).identity.key and tl.info(direct) == tl.info(parsed)
    assert all(np.array_equal(direct.samples(16)[k], parsed.samples(16)[k]) for k in range(20))
