"""Best fit in groups. These tests shrink the groups, so that a few hundred documents make a large source."""

import collections
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numbered import blend, numbered, rebuilt, small_groups, some_lengths, whole_run

import tokenloom as tl
from tokenloom.integrations.grain import SampleSource
from tokenloom.order import grouping
from tokenloom.order.packing import best_fit, best_fit_rows
from tokenloom.sampling.packed_in_groups import PackedInGroups
from tokenloom.settings.datasets import TrainingSettings
from tokenloom.training.run import run_of

LENGTHS = some_lengths(203)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("large") / "large", LENGTHS, shard_size="4kB")


@pytest.fixture(autouse=True, scope="module")
def _small_groups():
    with small_groups():
        yield


def inputs_of(batch):
    return collections.Counter(batch.input_ids[~batch.is_padding].tolist())


@given(st.lists(st.integers(0, 12), max_size=60))
def test_rows_are_counted_as_best_fit_makes_them(lengths):
    lengths = np.array(lengths, np.uint8)
    assert best_fit_rows(lengths, 12) == len(best_fit(lengths, 12)[0]) - 1


@given(st.integers(1, 400))
def test_groups_share_out_the_documents(count):
    groups = grouping.DocumentGroups(count, count * 4)
    members = [np.concatenate(list(map(np.arange, *groups.stretches_of(n)))) for n in range(groups.count)]
    assert sorted(np.concatenate(members).tolist()) == list(range(count)) and max(map(len, members)) <= 32
    for number, documents in enumerate(members):
        assert np.stack(groups.locate(documents), 1).tolist() == [[number, n] for n in range(len(documents))]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": False, "overlong": "drop"},
        {"shuffle": "documents", "overlong": "truncate", "pad_documents_to": 4},
        {"max_seq_len": 32},
    ],
)
def test_each_epoch_has_what_packing_at_once_has_and_can_be_traced(large, options):
    options = {"seq_len": 16, "packing": "best_fit", **options}
    at_once = large.samples(pack_in_groups=False, **options)
    epoch, wanted = len(large.samples(**options)), inputs_of(whole_run(at_once))
    samples = large.samples(num_samples=2 * epoch, **options)
    first, second = tl.Loader(samples, epoch)
    assert inputs_of(first) == inputs_of(second) == wanted and max(wanted.values()) == 1
    assert (first.input_ids.tolist() == second.input_ids.tolist()) == (options.get("shuffle") is False)
    assert first.input_ids.tolist() != at_once[:][:, :-1].tolist()
    (evaluated,) = tl.Loader(large.samples(**options), epoch, evaluate=True)
    assert inputs_of(evaluated) == wanted
    assert tl.plan(large, **options)["sources"][0]["packing"]["best_fit"]["rows"] * options.get("max_seq_len", 16) == (
        epoch * 16
    )
    rows = samples[:]
    for document in (0, 57, 130, 202):
        assert samples.indices_of(document) == np.flatnonzero((rows // 1000 == document + 1).any(axis=1)).tolist()
    for index in (0, epoch - 1, epoch + 9):
        assert rebuilt(large, samples, index) == rows[index].tolist()
        assert pickle.loads(pickle.dumps(large.samples(num_samples=2 * epoch, **options)))[index].tolist() == (
            rows[index].tolist()
        )


def test_the_first_sample_reads_one_group(large, monkeypatch):
    read, group = set(), PackedInGroups._group
    monkeypatch.setattr(PackedInGroups, "_group", lambda self, number: read.add(number) or group(self, number))
    samples = large.samples(16, packing="best_fit")
    assert samples[0].any() and len(read) == 1
    assert len(samples) > 200 and len(read) == 7


@pytest.mark.parametrize("seq_len", [200, 500, 5000])
def test_long_rows_get_larger_groups_and_so_little_more_padding(large, seq_len):
    rows, at_once = (len(large.samples(seq_len, packing="best_fit", pack_in_groups=each)) for each in (True, False))
    assert rows <= at_once + at_once // grouping.FEWEST_GROUP_ROWS


def test_a_small_source_keeps_its_order_beside_a_large_one(large):
    small = large.select(range(64))
    alone = small.samples(16, packing="best_fit", pack_in_groups=False)[:40]
    batch = whole_run(blend([small, large], [1, 1]).samples(16, packing="best_fit", num_samples=80))
    assert batch.input_ids[batch.sources == 0].tolist() == alone[:, :-1].tolist()


def test_a_run_of_version_2_goes_on_with_its_own_samples(large):
    before = tl.Loader(large.samples(16, packing="best_fit", pack_in_groups=False), 4)
    before.skip(3)
    state = before.state_dict()
    state |= {"version": 2, "packing": "best_fit", "stages": [state["stages"][0][:6]], "legs": [[0, 0, 16, 4]]}
    wanted = [batch.input_ids.tolist() for batch in before]
    for _ in range(2):  # and then from a state that this version wrote of it
        samples = large.samples(16, packing="best_fit")
        in_groups = [samples[index].tolist() for index in range(16)]  # these are read ahead
        loader = tl.Loader(samples, 4)
        loader.load_state_dict(state)
        state = json.loads(json.dumps(loader.state_dict()))
        assert [batch.input_ids.tolist() for batch in loader] == wanted
        assert rebuilt(large, samples, 12)[:-1] == samples[12][:-1].tolist() == wanted[0][0] != in_groups[12][:-1]
    order, indices = run_of(large, TrainingSettings(state=state)).step(5)
    assert order.rows(np.array(indices)).tokens[:, :-1].tolist() == wanted[2]


def test_a_run_in_groups_cannot_go_on_without_them(large):
    in_groups, at_once = (large.samples(16, packing="best_fit", pack_in_groups=each) for each in (True, False))
    with pytest.raises(tl.TokenloomError, match="pass `pack_in_groups=True`"):
        tl.Loader(at_once, 4).load_state_dict(tl.Loader(in_groups, 4).state_dict())
    assert "pack_in_groups" in repr(SampleSource(in_groups)) and "pack_in_groups" not in repr(SampleSource(at_once))
