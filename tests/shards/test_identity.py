"""Two shards are one source only if they are the same data."""

import os

import numpy as np
import pytest

import tokenloom as tl


@pytest.fixture
def masked(tmp_path):
    """The config of one file of tokens under a mask that is all 0 or all 1."""
    np.arange(100, dtype=np.uint16).tofile(tmp_path / "tokens.npy")
    for flag in (0, 1):
        np.full(100, flag, np.uint8).tofile(tmp_path / f"mask{flag}")
    shard = {"type": "memmap", "path": tmp_path / "tokens.npy", "dtype": "uint16"}
    return lambda flag: shard | {"loss_mask_path": tmp_path / f"mask{flag}"}


def blend(*members):
    return {"type": "blended", "datasets": list(members), "weights": [1, 3]}


def test_one_file_under_two_masks_is_two_sources(masked):
    samples = tl.load(blend(masked(0), masked(1))).samples(9, num_samples=8, packing="concat")
    (batch,) = tl.Loader(samples, 8)
    assert sorted((batch.targets != -100).sum(axis=1)) == [0, 0] + [9] * 6
    assert len(tl.plan(blend(masked(1), masked(1)), seq_len=9, packing="concat")["sources"]) == 1


def test_one_file_under_two_widths_is_two_sources_and_a_link_to_it_is_not(masked, tmp_path):
    narrow = {"type": "memmap", "path": tmp_path / "tokens.npy", "dtype": "uint16"}
    os.symlink(tmp_path / "tokens.npy", tmp_path / "link.npy")
    assert len(tl.plan(blend(narrow, narrow | {"dtype": "uint32"}), seq_len=9)["sources"]) == 2
    assert len(tl.plan(blend(narrow, narrow | {"path": tmp_path / "link.npy"}), seq_len=9)["sources"]) == 1


def test_random_datasets_of_different_vocabularies_stay_apart():
    small, large = ({"type": "random", "vocab_size": size} for size in (2, 50_000))
    highest = tl.load(blend(small, large)).samples(64, num_samples=8)[:].max(axis=1)
    assert (highest < 2).sum() == 2 and (highest > 1000).sum() == 6


def test_convert_notices_another_mask(masked, tmp_path):
    tl.convert(masked(0), tmp_path / "out")
    assert tl.convert(masked(0), tmp_path / "out").finished
    with pytest.raises(tl.TokenloomError, match="`overwrite=True`"):
        tl.convert(masked(1), tmp_path / "out")
    tl.convert(masked(1), tmp_path / "out", overwrite=True)
    assert tl.load(tmp_path / "out").loss_mask(0).all()
