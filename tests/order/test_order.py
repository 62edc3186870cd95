import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.order.interleaving import Interleaving, Schedule
from tokenloom.order.permutation import key_of, permute, subkeys, unpermute
from tokenloom.quantities import exact, parse_count, parse_size, short_count

KEYS = st.integers(0, 2**64 - 1)
WEIGHTS = st.lists(st.integers(0, 50) | st.floats(1e-9, 1e3), min_size=1, max_size=12).filter(any)


@given(st.integers(1, 3000), KEYS)
def test_a_permutation_is_one(size, key):
    assert sorted(permute(np.arange(size), size, key)) == list(range(size))


@given(st.integers(2**33, 2**52), KEYS)
def test_huge_permutations_stay_in_range_and_agree_with_single_look_ups(size, key):
    indices = np.arange(size - 200, size)
    places = permute(indices, size, key)
    assert len(set(places)) == 200 and 0 <= places.min() < size / 4 < places.max() < size
    assert places[7] == permute(indices[7], size, key)[0]


def shuffles(size, count):
    keys = np.repeat(subkeys(key_of("test"), np.arange(count)), size)
    return permute(np.tile(np.arange(size), count), size, keys).reshape(count, size)


def is_uniform(counts):
    """Chi-squared within five deviations of what chance gives."""
    counts = np.ravel(counts)
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum() < len(counts) + 5 * math.sqrt(2 * len(counts))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_every_order_of_a_handful_is_equally_likely(size):
    seen = Counter(map(tuple, shuffles(size, 20_000).tolist()))
    assert is_uniform([seen[order] for order in itertools.permutations(range(size))])


@pytest.mark.parametrize("size", [16, 17, 36])
def test_neighbours_land_independently(size):
    first, second = shuffles(size, 20_000)[:, :2].T
    assert is_uniform(np.bincount(first * size + second, minlength=size**2)[~np.eye(size, dtype=bool).ravel()])


@pytest.mark.parametrize("size", [100, 1000, 100_000])
def test_sorted_topics_follow_each_other_as_by_chance(size):
    topics = shuffles(size, 400_000 // size) * 10 // size
    pairs = np.bincount((topics[:, :-1] * 10 + topics[:, 1:]).ravel()).reshape(10, 10)
    assert is_uniform(pairs[~np.eye(10, dtype=bool)])
    same = (size / 10 - 1) / (size - 1)
    assert abs(np.trace(pairs) / pairs.sum() - same) < 5 * math.sqrt(same / pairs.sum())


def naive_locate(weights, index):
    """The rule as the design states it, in exact fractions."""
    trees = [(weight, number, number) for number, weight in enumerate(weights) if weight]
    for number in itertools.count(len(weights)):
        if len(trees) == 1:
            break
        left, right, *trees = sorted(trees, key=lambda tree: tree[:2])
        trees.append((left[0] + right[0], number, (left, right)))
    total, _, content = trees[0]
    while isinstance(content, tuple):
        before, after = (math.floor(n * content[0][0] / total + Fraction(1, 2)) for n in (index, index + 1))
        (total, _, content), index = (content[0], before) if after > before else (content[1], index - before)
    return content, index


@given(WEIGHTS, st.lists(st.integers(0, 100) | st.integers(10**12, 10**13), min_size=1, max_size=20))
def test_interleaving_is_exact_at_any_index(weights, indices):
    weights = list(map(exact, weights))
    sources, draws = Interleaving(weights).locate(np.array(indices))
    assert list(zip(sources, draws, strict=True)) == [naive_locate(weights, index) for index in indices]


@given(WEIGHTS, st.sampled_from([0, 10**13]))
def test_no_gap_no_repeat_and_within_two_of_the_share(weights, start):
    weights = list(map(exact, weights))
    mix = Interleaving(weights)
    sources, draws = mix.locate(start + np.arange(2000))
    for number, (weight, before) in enumerate(zip(weights, mix.counts(start).tolist(), strict=True)):
        own, share = sources == number, weight / sum(weights)
        assert draws[own].tolist() == list(range(before, before + own.sum()))
        assert np.abs(float(before - share * start) + np.cumsum(own) - float(share) * np.arange(1, 2001)).max() < 1.7
        assert weight or not own.any()


def test_a_millionth_is_drawn_ten_times_in_ten_million():
    mix = Interleaving([exact(1e-6), exact(0.3), exact(0.699999)])
    assert sum(int((mix.locate(np.arange(n, n + 10**5))[0] == 0).sum()) for n in range(0, 10**7, 10**5)) == 10


def test_each_source_goes_on_from_where_a_stage_left_it():
    stages = [(start, list(map(Fraction, w))) for start, w in [(0, [4, 3, 0]), (101, [0, 1, 5]), (150, [1, 1, 1])]]
    schedule = Schedule(stages)
    sources, draws = schedule.locate(np.arange(400))
    assert all(draws[sources == n].tolist() == list(range((sources == n).sum())) for n in range(3))
    assert all(schedule.counts(n).tolist() == np.bincount(sources[:n], minlength=3).tolist() for n in range(400))


def test_quantities():
    counts = [parse_count("n", each) for each in ("1.4T", "900B", 1e9, "1_000", "2.5k")]
    assert counts == [14 * 10**11, 9 * 10**11, 10**9, 1000, 2500]
    assert [parse_size("n", each) for each in ("256MB", "2 GiB", 17)] == [256 * 10**6, 2**31, 17]
    assert [short_count(each) for each in (999, 999_999, 14e11, 2e15)] == ["999", "1M", "1.4T", "2,000T"]


@given(st.integers(0, 10**15), st.sampled_from(["", "K", "m", "B", "T"]))
def test_counts_are_read_exactly(thousandths, unit):
    scale = 1000 ** "_kmbt".index(unit.lower() or "_")
    text = f"{thousandths // 1000}.{thousandths % 1000:03d}{unit}" if unit else str(thousandths)
    assert parse_count("n", text) == (thousandths * scale // 1000 if unit else thousandths)


@given(st.integers(1, 3000) | st.integers(2**33, 2**52), KEYS)
def test_unpermute_undoes_permute(size, key):
    indices = np.arange(max(size - 3000, 0), size)
    assert unpermute(permute(indices, size, key), size, key).tolist() == indices.tolist()


@given(WEIGHTS, st.sampled_from([0, 10**13, 2**52 - 1000]))
def test_a_draw_leads_back_to_its_sample(weights, start):
    weights = list(map(exact, weights))
    schedule = Schedule([(0, weights), (start + 300, weights[::-1]), (start + 301, weights)])
    indices = start + np.arange(900)
    sources, draws = schedule.locate(indices)
    for source in set(sources.tolist()):
        assert schedule.indices_of(source, draws[sources == source]).tolist() == indices[sources == source].tolist()
