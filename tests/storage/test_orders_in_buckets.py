import numpy as np
from helpers import prepared, some_texts

import tokenloom as tl


def test_a_selection_in_a_bucket_gives_the_samples_that_it_does_on_disk(bucket, tmp_path):
    parent = prepared(tmp_path / "web", some_texts(150), shard_size=4000)
    local = tl.select(parent, out=tmp_path / "some", where="document % 3 = 0", repeat="1.5")
    bucket.upload(parent, "web")
    remote = tl.load(bucket.upload(tmp_path / "some", "some"))
    for settings in ({}, {"shuffle": "documents"}, {"packing": "best_fit"}):
        here, there = (each.samples(64, num_samples=500, **settings) for each in (local, remote))
        assert np.array_equal(there[:4], here[:4])
        assert [(piece.index, piece.row) for piece in there.locate(3)] == [(p.index, p.row) for p in here.locate(3)]
        assert there.indices_of(9) == here.indices_of(9) != []
