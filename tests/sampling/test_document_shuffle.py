import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numbered import blend, numbered, some_lengths

import tokenloom as tl
from tokenloom.arrays import offsets_of
from tokenloom.order import document_shuffle
from tokenloom.order.document_shuffle import DocumentShuffle
from tokenloom.order.runs import Runs


def order_of_epoch(shuffle, lengths, key):
    runs, documents = shuffle.pieces(Runs(*np.array([[0], [0], [0], [lengths.sum()]])), key)
    assert not runs.start.any() and runs.length.tolist() == lengths[documents].tolist()
    return documents[np.argsort(runs.column)]


def neighbours(documents):
    return {frozenset(pair) for pair in itertools.pairwise(documents)}


@given(st.integers(1, 700), st.integers(0, 2**64 - 1), st.integers(0, 2**64 - 1))
def test_each_document_comes_once_and_positions_are_the_inverse(count, key, epoch_key):
    lengths = np.random.default_rng(key).integers(0, 4, count)
    lengths[0] = 1
    shuffle = DocumentShuffle(lengths, key)
    documents = order_of_epoch(shuffle, lengths, epoch_key)
    assert sorted(documents) == np.flatnonzero(lengths).tolist()
    assert shuffle.positions(documents, epoch_key).tolist() == offsets_of(lengths[documents])[:-1].tolist()


def test_the_size_of_a_step_changes_nothing(monkeypatch):
    lengths = np.random.default_rng(0).integers(1, 9, 2000)
    expected = order_of_epoch(DocumentShuffle(lengths, 1), lengths, 2)
    monkeypatch.setattr(document_shuffle, "_AT_ONCE", 3)
    shuffle = DocumentShuffle(lengths, 1)
    assert order_of_epoch(shuffle, lengths, 2).tolist() == expected.tolist()
    assert shuffle.positions(expected, 2).tolist() == offsets_of(lengths[expected])[:-1].tolist()


@pytest.mark.parametrize("count", [300, 1024, 25_600])
def test_few_neighbours_recur(count):
    lengths = np.ones(count, np.int64)
    shuffle = DocumentShuffle(lengths, 7)
    epochs = [neighbours(order_of_epoch(shuffle, lengths, key).tolist()) for key in range(3)]
    copies = {frozenset((n, n + count // 2)) for n in range(count // 2)}
    for one, other in itertools.combinations([neighbours(range(count)), copies, *epochs], 2):
        assert len(one & other) < (0.03 if count < 1000 else 0.015) * count


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("shuffle") / "ids", some_lengths(600, longest=9), shard_size=9000)


def joined(rows):
    """The stream that shuffled windows were cut from: each one's last token is the next one's first."""
    following = {row[0]: row for row in rows}
    (token,) = set(following) - {row[-1] for row in rows}
    stream = [token]
    while stream[-1] in following:
        stream += following[stream[-1]][1:]
    return stream


@pytest.mark.parametrize("picks", [None, range(0, 600, 2)])
def test_each_epoch_joins_whole_documents_in_a_fresh_order(dataset, picks):
    dataset = dataset if picks is None else dataset.select(picks)
    by_first_token = {ids[0]: ids for n in range(dataset.num_documents) for ids in [dataset.document(n).tolist()]}
    per_epoch, orders = len(dataset.samples(16)), [list(by_first_token)]
    for seed in (0, 1):
        samples = dataset.samples(16, seed=seed, shuffle="documents", num_samples=2 * per_epoch)
        for rows in samples[:].reshape(2, per_epoch, 17).tolist():
            stream = joined(rows)
            firsts = [token for token in stream if token % 1000 == 0]
            assert len(stream) == 16 * per_epoch + 1 and len(set(firsts)) == len(firsts)
            assert stream == [token for first in firsts for token in by_first_token[first]][: len(stream)]
            assert sum(one[-1] == other[0] for one, other in itertools.pairwise(rows)) < 8  # the rows are shuffled too
            orders.append(firsts)
    for one, other in itertools.combinations(map(neighbours, orders), 2):
        assert len(one & other) < 0.05 * len(one)


def test_best_fit_gives_other_rows_with_the_same_documents(dataset):
    per_epoch = len(dataset.samples(16, packing="best_fit"))
    plain = dataset.samples(16, packing="best_fit")[:]
    samples = dataset.samples(16, packing="best_fit", shuffle="documents", num_samples=2 * per_epoch)
    epochs = [plain, *samples[:].reshape(2, per_epoch, 17)]
    assert all(sorted(rows.ravel()) == sorted(plain.ravel()) for rows in epochs)
    pairs = [set().union(*(neighbours(row[(row % 1000 == 0) & (row > 0)].tolist()) for row in rows)) for rows in epochs]
    assert all(len(one & other) < 0.05 * len(one) for one, other in itertools.combinations(pairs, 2))


def test_a_member_that_the_config_keeps_in_order_stays_so(dataset):
    in_order = tl.load({"type": "sampled", "dataset": dataset.select(range(50)), "sampling": {"shuffle": "disabled"}})
    samples = blend([in_order, dataset], [1, 1]).samples(16, shuffle="documents", num_samples=20)
    assert in_order.samples(16, shuffle=False)[:10].tolist() in (samples[::2].tolist(), samples[1::2].tolist())


def test_resuming_and_refusals(dataset):
    samples = dataset.samples(16, shuffle="documents", num_samples=400)
    loader, other = tl.Loader(samples, 6), tl.Loader(dataset.samples(16, shuffle="documents", num_samples=400), 4)
    next(iter(loader))
    other.load_state_dict(loader.state_dict())
    assert next(iter(other)).input_ids.tolist() == samples[6:10][:, :-1].tolist()
    with pytest.raises(tl.TokenloomError, match="shuffle"):
        tl.Loader(dataset.samples(16), 6).load_state_dict(loader.state_dict())
    with pytest.raises(tl.TokenloomError, match='True, False, "documents"'):
        dataset.samples(16, shuffle="document")


def test_golden_orders(dataset):
    rows = [
        dataset.samples(16, seed=1, shuffle="documents", packing=packing, num_samples=1000).take([0, 1, 999])
        for packing in ("concat", "best_fit")
    ]
    assert [each[:, [0, 15]].ravel().tolist() for each in rows] == [
        [498002, 43004, 309003, 158007, 229001, 199002],
        [471000, 387007, 112000, 244003, 40000, 120001],
    ]
