"""`indices_of`, `exclude`, `max_seq_len` and sources, each against a walk over the whole run."""

import itertools

import numpy as np
import pytest
from numbered import blend, numbered, rebuilt, some_lengths, whole_run

import tokenloom as tl
from tokenloom.sampling import sample_order
from tokenloom.sampling.samples import order_of

PACKINGS = [{}, *({"packing": "best_fit", "overlong": overlong} for overlong in ("split", "truncate", "drop"))]
SETTINGS = [packing | {"shuffle": shuffle} for packing in PACKINGS for shuffle in (True, False, "documents")]
STAGES = {"from_tokens": 700, "weights": [0, 1, 5]}, {"from_tokens": 1500, "weights": [2, 1, 0]}


@pytest.fixture(scope="module")
def members(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    web = numbered(folder / "web", [*some_lengths(20), 12, 24, 13, 1], shard_size=700)
    code = numbered(folder / "code", some_lengths(30, seed=1, longest=8), first=24)
    return [web, code.select(range(29, 0, -2)), numbered(folder / "tiny", [5, 9], first=54)]


@pytest.mark.parametrize("lengths", [{"seq_len": 12}, {"seq_len": 4, "max_seq_len": 12}], ids=str)
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_indices_of_finds_exactly_the_samples_that_hold_the_tokens(members, settings, lengths):
    dataset = blend(members, [3, 2, 0], *STAGES)
    samples = dataset.samples(**lengths, **settings, seed=5, num_samples=2404 // lengths["seq_len"])
    rows, everything = samples[:], np.arange(dataset.num_documents)
    documents = [dataset.document(n) for n in everything]
    for begin, end in [(0, 99), (3, 4), (11, 14), (2, 2)]:
        holds = [np.isin(rows, ids[begin:end]).any(axis=1) for ids in documents]
        ranges = np.full_like(everything, begin), np.full_like(everything, end)
        assert np.array_equal(order_of(samples).indices_of(everything, len(samples), *ranges), np.nonzero(holds))
        assert samples.indices_of(21, begin, end) == np.flatnonzero(holds[21]).tolist()
    assert samples.indices_of(-1) == np.flatnonzero(np.isin(rows, documents[-1]).any(axis=1)).tolist() != []


def test_indices_of_does_not_walk_the_run(members):
    dataset = blend(members, [10**12, 1, 10**12])
    samples = dataset.samples(12, shuffle="documents", num_samples=10**14)
    indices = samples.indices_of(30)
    assert len(indices) >= 8 and indices[-1] > 10**13
    assert all(30 in [piece.index for piece in samples.locate(index)] for index in indices)
    with pytest.raises(tl.TokenloomError, match="shorter run"):
        samples.indices_of(0)


def test_indices_of_a_member_that_is_listed_twice_or_never_drawn(members, monkeypatch):
    monkeypatch.setattr(sample_order, "_AT_ONCE", 2)
    web, code, tiny = members
    samples = blend([tiny, web, code, tiny], [1, 0, 1, 1]).samples(4, num_samples=40)
    expected = np.flatnonzero((samples[:] // 1000 == 56).any(axis=1)).tolist()
    assert samples.indices_of(1) == samples.indices_of(-1) == expected
    assert samples.indices_of(2) == []
    for wrong in (
        {"document": 43},
        {"document": 1.5},
        {"document": 1, "begin": -1},
        {"document": 1, "begin": 3, "end": 2},
    ):
        with pytest.raises(tl.TokenloomError):
            samples.indices_of(**wrong)


@pytest.mark.parametrize("lengths", [{"seq_len": 12}, {"seq_len": 4, "max_seq_len": 12}], ids=str)
@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[2], SETTINGS[3], SETTINGS[8]], ids=str)
def test_excluded_tokens_become_masked_padding_and_nothing_else_moves(members, settings, lengths):
    web, code, _ = members
    later = [{"from_tokens": 401, "exclude": [web.select([21, 3, 4])]}, STAGES[0]]
    later += [{"from_tokens": 1000, "exclude": [code.select([0, 7]), web.select([3, 9])]}, STAGES[1]]
    dataset, seq_len = blend(members, [3, 2, 0], *later), lengths["seq_len"]
    options = lengths | settings | {"num_samples": 2400 // seq_len}
    samples, before = dataset.samples(**options), blend(members, [3, 2, 0], *STAGES).samples(**options)
    rows, first_tokens = before[:], np.arange(len(samples))[:, None] * seq_len
    is_out = np.isin(rows // 1000, [22, 4, 5]) & (first_tokens >= 401)
    is_out |= np.isin(rows // 1000, [54, 40, 10]) & (first_tokens >= 1000)
    assert is_out.any() and np.array_equal(samples[:], np.where(is_out, 0, rows))
    batch, plain = whole_run(samples), whole_run(before)
    assert np.array_equal(batch.input_ids, np.where(is_out[:, :-1], 0, plain.input_ids))
    assert np.array_equal(batch.targets, np.where(is_out[:, 1:], -100, plain.targets))
    assert np.array_equal(batch.position_ids, plain.position_ids)
    costs = [is_out[batch.sources == source, :-1].sum() for source in range(3)]
    assert order_of(samples).excluded_tokens(len(samples)).tolist() == costs
    assert samples.indices_of(21) == np.flatnonzero((samples[:] // 1000 == 22).any(axis=1)).tolist()
    for index in np.flatnonzero(is_out.any(axis=1))[::10]:
        assert rebuilt(dataset, samples, index) == samples[index].tolist()


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[2], SETTINGS[3]], ids=str)
def test_every_divisor_of_max_seq_len_gives_the_same_tokens_in_the_same_order(members, settings):
    dataset = blend(members, [3, 2, 0], *STAGES)
    longest = whole_run(dataset.samples(12, num_samples=200, **settings))
    for seq_len in (1, 3, 4, 12):
        batch = whole_run(dataset.samples(seq_len, max_seq_len=12, num_samples=2400 // seq_len, **settings))
        assert np.array_equal(batch.input_ids.ravel(), longest.input_ids.ravel())
        assert np.array_equal(batch.targets.ravel(), longest.targets.ravel())
        assert np.array_equal(batch.sources, np.repeat(longest.sources, 12 // seq_len))
        assert (
            len(dataset.samples(seq_len, max_seq_len=12, **settings)) * seq_len
            == len(dataset.samples(12, **settings)) * 12
        )


def test_max_seq_len_in_evaluation_and_its_refusals(members):
    web, _, tiny = members
    targets = np.concatenate([batch.targets for batch in tl.Loader(web.samples(4, max_seq_len=12), 7, evaluate=True)])
    assert targets[targets != -100].tolist() == [*itertools.chain(*map(web.document, range(web.num_documents)))][1:]
    with pytest.raises(tl.TokenloomError, match="`seq_len` 5 does not divide `max_seq_len` 12"):
        web.samples(5, max_seq_len=12)
    with pytest.raises(tl.TokenloomError, match=r"one sample of `max_seq_len` 16 needs 17\. Change `max_seq_len`"):
        tiny.samples(4, max_seq_len=16)


def test_each_row_names_its_source(members):
    samples = blend(members, [1, 0, 1]).samples(4)
    assert (samples.source_names[0], samples.source_names[2], len(samples.source_names)) == ("web", "tiny", 3)
    rows = order_of(samples).rows(np.array([*range(20), -1]))
    assert rows.sources.tolist() == [*np.where(rows.tokens[:20, 0] > 54_999, 2, 0), -1]
    assert set(rows.sources) == {0, 2, -1}
