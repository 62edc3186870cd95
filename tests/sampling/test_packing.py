import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from helpers import EOS, documents_of, prepared, some_texts
from hypothesis import given
from hypothesis import strategies as st
from numbered import blend, numbered

import tokenloom as tl
from benchmarks.megatron import write_shard
from tokenloom.order import packing
from tokenloom.order.packing import best_fit


def naive_best_fit(lengths, capacity):
    """The room left in each row."""
    rooms = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row, room in enumerate(rooms) if room >= length]
        if fitting:
            rooms[min(fitting, key=rooms.__getitem__)] -= length
        else:
            rooms.append(capacity - length)
    return rooms


def check_against_naive(lengths, capacity):
    bounds, items = best_fit(np.array(lengths, np.int64), capacity)
    assert sorted(items.tolist()) == list(range(len(lengths)))
    rooms = [capacity - sum(lengths[item] for item in items[a:b]) for a, b in itertools.pairwise(bounds)]
    assert sorted(rooms) == sorted(naive_best_fit(lengths, capacity))


@given(st.data(), st.sampled_from([1, 2, 7, 16, 255, 256, 257, 70_000]))
def test_rows_are_as_full_as_with_the_naive_algorithm(data, capacity):
    check_against_naive(data.draw(st.lists(st.integers(1, capacity), max_size=80)), capacity)


@pytest.mark.parametrize("capacity", [10, 33, 300])
def test_many_equal_lengths(capacity):
    lengths = np.random.default_rng(capacity).geometric(4 / capacity, 1500)
    check_against_naive(np.minimum(lengths, capacity).tolist(), capacity)


def test_golden_order(tmp_path):
    bounds, items = best_fit(np.array([5, 3, 3, 7, 2, 5, 1, 3, 8, 2, 6, 1]), 8)
    assert (bounds.tolist(), items.tolist()) == ([0, 1, 3, 5, 7, 9, 12], [8, 3, 6, 10, 4, 0, 1, 5, 2, 7, 9, 11])
    dataset = numbered(tmp_path / "ids", [5, 3, 3, 7, 2, 5, 1, 3, 8, 2, 6, 1, 19])
    samples = dataset.samples(8, seed=3, packing="best_fit", num_samples=18)
    rows = [[piece.document for piece in samples.locate(i)] for i in range(18)]
    assert rows[:9] == [[10, 9], [5, 2], [12], [3, 6], [11], [7, 12, 4], [8], [0, 1], [12]]
    assert rows[9:] == [[8], [0, 1], [11], [12], [12], [7, 12, 4], [10, 9], [3, 6], [5, 2]]


LENGTHS = [1, 7, 8, 9, 15, 16, 17, 24, 3, 3, 2, 5, 4, 1, 6, 30, 2]


@pytest.mark.parametrize("overlong", ["split", "truncate", "drop"])
def test_each_epoch_has_every_token_and_target_once(tmp_path, overlong):
    dataset = numbered(tmp_path / "ids", LENGTHS, shard_size=200)
    assert tl.info(dataset)["shards"] > 1
    documents = documents_of(dataset)
    kept = [ids if overlong == "split" else ids[:8] for ids in documents if overlong != "drop" or len(ids) <= 8]
    rows = len(dataset.samples(8, packing="best_fit", overlong=overlong))
    samples = dataset.samples(8, packing="best_fit", overlong=overlong, num_samples=3 * rows)
    epochs = list(tl.Loader(samples, rows))
    for batch in epochs:
        assert sorted(batch.input_ids[batch.input_ids > 0]) == [token for ids in kept for token in ids]
        trained = batch.targets != -100
        assert (batch.targets[trained] == batch.input_ids[trained] + 1).all()
        assert sorted(batch.targets[trained]) == [token for ids in kept for token in ids[1:]]
        real = batch.input_ids > 0  # with no EOS known, padding is 0
        assert (batch.position_ids[real] == batch.input_ids[real] % 1000 % 8).all()
        assert batch.cu_seqlens.tolist() == [*np.flatnonzero(batch.position_ids == 0), rows * 8]
        for row, index in zip(batch.input_ids.tolist(), batch.indices, strict=True):
            located = [
                token for p in samples.locate(index) for token in range(p.row * 1000 + p.begin, p.row * 1000 + p.end)
            ]
            assert row == [*located, *[0] * 8][:8]
    assert epochs[0].input_ids.tolist() != epochs[1].input_ids.tolist()

    long, tokens = sum(length > 8 for length in LENGTHS), sum(map(len, kept))
    assert tl.plan(dataset, seq_len=8, packing="best_fit", overlong=overlong)["sources"][0]["packing"]["best_fit"] == {
        "rows": rows,
        "padding_tokens": rows * 8 - tokens,
        "cut_documents": long * (overlong != "drop"),
        "dropped_documents": long * (overlong == "drop"),
        "dropped_tokens": sum(LENGTHS) - tokens,
    }


def test_plan_counts_the_documents_that_concat_cuts(tmp_path, cli):
    dataset = numbered(tmp_path / "ids", LENGTHS)
    stream = [token for ids in documents_of(dataset) for token in ids]
    cut = {stream[at] // 1000 for at in range(8, len(stream), 8) if stream[at] % 1000}
    waste = tl.plan(dataset, seq_len=8, packing="concat")["sources"][0]["packing"]["concat"]
    assert (waste["cut_documents"], waste["padding_tokens"]) == (len(cut), 0)
    printed = cli("plan", tmp_path / "ids", "--seq-len", 8, "--packing", "best_fit").out
    assert all(word in printed for word in ("concat", "best_fit", "padding", "documents cut"))


def test_padding_is_eos_and_a_real_eos_is_still_trained_on(tmp_path):
    samples = tl.load(prepared(tmp_path / "two", ["abc", "de"])).samples(10, packing="best_fit")
    (batch,) = tl.Loader(samples, 1)
    assert batch.input_ids.tolist() == [[*b"abc", EOS, *b"de", EOS, EOS, EOS, EOS]]
    assert batch.targets.tolist() == [[*b"bc", EOS, -100, *b"e", EOS, -100, -100, -100, -100]]
    assert batch.position_ids.tolist() == [[0, 1, 2, 3, 0, 1, 2, 0, 1, 2]]
    assert batch.cu_seqlens.tolist() == [0, 4, 7, 10]


def test_evaluation_covers_each_target_once_across_ranks(tmp_path):
    dataset = numbered(tmp_path / "ids", LENGTHS)
    samples = dataset.samples(8, packing="best_fit")
    ranks = [tl.Loader(samples, 9, rank=rank, world_size=3, evaluate=True) for rank in range(3)]
    targets = np.concatenate([batch.targets for loader in ranks for batch in loader])
    assert sorted(targets[targets != -100]) == [token for ids in documents_of(dataset) for token in ids[1:]]


def test_a_blend_resumes_on_another_world_size_with_a_new_stage(tmp_path):
    paths = [str(prepared(tmp_path / tag, some_texts(60, longest=20, tag=tag))) for tag in "XY"]
    config = {"type": "blended", "datasets": [{"type": "file", "path": path} for path in paths], "weights": [3, 1]}
    staged = config | {"stages": [{"from_tokens": 48 * 32, "weights": [1, 3]}]}

    def run(config, world_size, steps, state=None):
        samples = tl.load(config).samples(32, packing="best_fit", num_samples=96)
        loaders = [tl.Loader(samples, 12, rank=rank, world_size=world_size) for rank in range(world_size)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        rows = [
            row for _, *step in zip(range(steps), *loaders, strict=False) for b in step for row in b.input_ids.tolist()
        ]
        return rows, loaders[0].state_dict()

    before, state = run(config, 4, 3)
    after, _ = run(staged, 3, 5, state)
    assert before + after == run(staged, 1, 8)[0]
    tags = [chr(row[0]) for row in before + after]
    assert (Counter(tags[:48]), Counter(tags[48:])) == ({"X": 36, "Y": 12}, {"X": 12, "Y": 36})


def test_refusals(tmp_path):
    dataset = numbered(tmp_path / "ids", [9, 10])
    with pytest.raises(tl.TokenloomError, match="no document that fits"):
        dataset.samples(8, packing="best_fit", overlong="drop")
    with pytest.raises(tl.TokenloomError, match='Pass `packing="best_fit"`'):
        dataset.samples(8, overlong="truncate")
    loader = tl.Loader(dataset.samples(4, packing="concat"), 1)
    with pytest.raises(tl.TokenloomError, match="packing was 'concat'"):
        tl.Loader(dataset.samples(4, packing="best_fit"), 1).load_state_dict(loader.state_dict())


def test_blocks_change_no_row(monkeypatch):
    lengths = np.random.default_rng(0).integers(0, 20, 500)
    bounds, items = best_fit(lengths, 19)
    assert sorted(items) == np.flatnonzero(lengths).tolist()
    monkeypatch.setattr(packing, "_AT_ONCE", 7)
    assert [each.tolist() for each in best_fit(lengths, 19)] == [bounds.tolist(), items.tolist()]


@pytest.mark.parametrize("lengths", [(1, 300), (1, 100_000), (1500, 1501)], ids=["short", "long", "equal"])
def test_memory_per_document(tmp_path, lengths):
    count = 1_500_000
    write_shard(tmp_path / "sparse", np.random.default_rng(0).integers(*lengths, count))
    dataset = tl.load(tmp_path / "sparse")
    tracemalloc.start()
    samples = dataset.samples(2048, packing="best_fit")
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(samples) and held < 12.1 * count and peak < 24 * count


@pytest.mark.parametrize("own, others", [("drop", "split"), ("split", "drop"), ("truncate", "drop")])
def test_overlong_for_one_member(tmp_path, own, others):
    chats, text = numbered(tmp_path / "chats", [3, 11]), numbered(tmp_path / "text", [4, 20], first=2)
    dataset = blend([{"type": "file", "path": str(tmp_path / "chats"), "overlong": own}, text], [1, 1])
    seen = set(dataset.samples(8, packing="best_fit", overlong=others, num_samples=8)[:].ravel())
    alone = [each.samples(8, packing="best_fit", overlong=choice) for each, choice in [(chats, own), (text, others)]]
    assert seen == {token for samples in alone for token in samples[:].ravel()}
    if own != "split":
        with pytest.raises(tl.TokenloomError, match=f'`overlong="{own}"` of "chats".*Pass `packing="best_fit"`'):
            dataset.samples(8)
