import pickle
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numbered import numbered, some_lengths

from tokenloom.sampling.sample_order import Order
from tokenloom.sampling.samples import ReadAhead, order_of

COUNT = 3000


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("ahead") / "ids", some_lengths(60), shard_size=900)


@pytest.fixture
def reads(monkeypatch):
    """The indices of each read."""
    seen, rows = [], Order.rows
    monkeypatch.setattr(
        Order, "rows", lambda order, indices, *rest: seen.append(indices) or rows(order, indices, *rest)
    )
    return seen


def jittered(indices):
    rng = random.Random(0)
    return sorted(indices, key=lambda index: index + rng.randrange(16))


@pytest.mark.parametrize("walk", [range(COUNT), range(5, COUNT, 8), range(COUNT - 1, -1, -3), jittered(range(COUNT))])
def test_a_walk_takes_few_reads(dataset, reads, walk):
    samples = dataset.samples(8, num_samples=COUNT)
    assert [samples[index].tolist() for index in walk] == samples.take(list(walk)).tolist()
    assert len(reads) < 40 and sum(map(len, reads[:-1])) < 1.3 * len(walk)
    assert all(indices.min() >= 0 and indices.max() < COUNT for indices in reads)


def test_scattered_indices_read_nothing_more(dataset, reads):
    samples = dataset.samples(8, num_samples=10**9)
    for index in random.Random(0).sample(range(10**9), 30):
        samples[index]
    assert list(map(len, reads)) == [1] * 30


def test_batches_of_indices_as_a_distributed_sampler_gives_them(dataset, reads):
    samples = dataset.samples(8, num_samples=COUNT)
    ahead, ours, expected = ReadAhead(order_of(samples), COUNT), range(1, COUNT, 4), samples[:]
    for start in range(0, len(ours), 16):
        indices = list(ours[start : start + 16])
        rows, first = ahead.rows(indices)
        assert np.array_equal(rows.tokens[first : first + len(indices)], expected[indices])
    assert len(reads) < 10 and max(indices.max() for indices in reads) < COUNT


def test_threads_pickles_and_edits(dataset):
    samples = dataset.samples(8, num_samples=COUNT, shuffle="documents")
    expected, size = samples[:].tolist(), len(pickle.dumps(samples))
    with ThreadPoolExecutor(8) as threads:
        assert [row.tolist() for row in threads.map(samples.__getitem__, range(COUNT))] == expected
    samples[COUNT - 1][:] = 0
    assert samples[COUNT - 1].tolist() == expected[-1] and len(pickle.dumps(samples)) == size


def test_memory_follows_the_result_at_a_seq_len_of_one(dataset):
    samples = dataset.samples(1, num_samples=10**9)
    tracemalloc.start()
    rows = samples[:400_000]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * rows.nbytes
