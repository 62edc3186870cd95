"""Changing a run that has begun, and the state that remembers it."""

import copy
import itertools
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from helpers import EOS, prepared, some_texts
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.settings.datasets import TrainingSettings
from tokenloom.training.run import run_of

FORMATS = Path(__file__).parents[1] / "data/formats"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("steering")
    prepared(root / "a", some_texts(150, tag="a"), shard_size="2kB")
    prepared(root / "b", some_texts(60, 1, tag="b"))
    return root


def blend(root, *stages, weights=(2, 1)):
    members = [{"type": "file", "path": root / name} for name in "ab"]
    return tl.load({"type": "blended", "datasets": members, "weights": weights, "stages": list(stages)})


def staged(root):
    return blend(root, {"from_tokens": 640, "weights": [1, 4]})


def take(loader, count):
    return list(itertools.islice(loader, count))


def resumed(state, samples, size, **options):
    loader = tl.Loader(samples, size, **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def steps_one_by_one(schedule, seq_len, length):
    position = 0
    while position + (size := schedule[max(key for key in schedule if key <= position * seq_len)]) <= length:
        yield list(range(position, position + size))
        position += size


SCHEDULES = st.fixed_dictionaries({0: st.integers(1, 4)}).flatmap(
    lambda first: st.dictionaries(st.integers(1, 900), st.integers(1, 6), max_size=4).map(lambda rest: rest | first)
)


@given(SCHEDULES, st.integers(0, 20), st.integers(0, 9))
def test_a_schedule_gives_the_size_for_the_tokens_consumed_through_resumes_and_skips(root, schedule, stop, skipped):
    schedule = {tokens: 2 * size for tokens, size in schedule.items()}
    samples, expected = staged(root).samples(8, num_samples=400), list(steps_one_by_one(schedule, 8, 400))
    first = tl.Loader(samples, schedule, prefetch=0)
    assert [batch.indices.tolist() for batch in take(first, stop)] == expected[:stop] and len(first) == len(expected)
    ranks = [resumed(first.state_dict(), samples, schedule, rank=rank, world_size=2, prefetch=0) for rank in (0, 1)]
    for loader in ranks:
        loader.skip(skipped)
    rest = [(one.step, [*one.indices, *other.indices]) for one, other in zip(*ranks, strict=True)]
    assert rest == list(enumerate(expected))[stop + skipped :]
    list(first)
    state = ranks[0].state_dict()
    assert state == ranks[1].state_dict()
    assert [step for leg in state["legs"] for step in leg[4:]] == ([stop, stop + skipped] if skipped else [])
    assert state | {"legs": [leg[:4] for leg in state["legs"]]} == first.state_dict()


def test_senseless_schedules_and_skips_are_named(root):
    samples = staged(root).samples(8, num_samples=40)
    assert [len(batch) for batch in tl.Loader(samples, {"0.1k": 12, 0: 8})] == [8, 8, 12, 12]
    for schedule, message in [
        ({}, "from 0"),
        ({8: 2}, "from 0"),
        ({0: 2, "1k": 2, 1000: 4}, "one size for each"),
        ({0: 2, "soon": 4}, "cannot read 'soon'"),
        ({0: 2, 5: 0}, "at least 1"),
        ({0: 2, "1B": 3}, "3 must be a multiple of world_size 2"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            tl.Loader(samples, schedule, rank=0, world_size=2)
    for steps, message in [(-1, "at least 0"), (11, "has 10 left")]:
        with pytest.raises(tl.TokenloomError, match=message):
            tl.Loader(samples, 4).skip(steps)


def test_a_running_loop_goes_on_after_skipped_steps_in_the_next_stage(root):
    samples = staged(root).samples(8, num_samples=160)
    loader, seen = tl.Loader(samples, 4), {}
    for batch in loader:
        seen[batch.step] = batch.input_ids.tolist()
        if batch.step in (2, 36):
            loader.skip(30 if batch.step == 2 else 3)
    assert seen == {step: samples[4 * step : 4 * step + 4][:, :-1].tolist() for step in (0, 1, 2, 33, 34, 35, 36)}
    assert resumed(loader.state_dict(), samples, 4).state_dict()["step"] == 40


def test_the_length_changes_with_no_token_repeated_or_skipped(root):
    dataset, state, seen = staged(root), None, []
    for seq_len, size, steps in [(4, 16, 5), (32, 3, 4), (8, 4, 6), (16, 2, 3)]:
        samples = dataset.samples(seq_len, max_seq_len=32, num_samples=1000)
        loader = resumed(state, samples, size) if state else tl.Loader(samples, size)
        seen += [batch.targets.ravel() for batch in take(loader, steps)]
        state = loader.state_dict()
    whole = dataset.samples(32, num_samples=31)[:][:, 1:]
    assert np.array_equal(np.concatenate(seen), whole.ravel()) and (state["step"], state["position"]) == (18, 62)


def test_a_change_of_length_inside_a_window_skips_its_rest(root):
    short = tl.Loader(staged(root).samples(8, max_seq_len=32), 3)
    take(short, 2)
    assert take(resumed(short.state_dict(), staged(root).samples(32), 1), 1)[0].indices.tolist() == [2]


def test_the_refusal_of_another_length_names_a_remedy_that_works(root):
    loader = tl.Loader(staged(root).samples(32), 2)
    take(loader, 13)
    state = loader.state_dict()
    with pytest.raises(tl.TokenloomError, match=r"seq_len was 32 and is now 8.*max_seq_len=32") as refusal:
        resumed(state, staged(root).samples(8), 8)
    assert "stage" not in str(refusal.value)
    shorter = resumed(state, staged(root).samples(8, max_seq_len=32), 8)
    assert np.array_equal(take(shorter, 1)[0].targets.ravel(), take(loader, 1)[0].targets.ravel())


@pytest.mark.parametrize("is_joined", [False, True])
def test_an_exclusion_loads_the_old_state_and_moves_no_other_token(root, is_joined):
    weights = [tl.load(root / name).num_tokens for name in "ab"] if is_joined else [2, 1]
    before = blend(root, weights=weights).samples(16, num_samples=400)
    loader = tl.Loader(before, 4)
    take(loader, 10)
    state, stage = loader.state_dict(), {"from_tokens": 640, "exclude": [tl.load(root / "a").select(range(0, 150, 3))]}
    after = resumed(state, blend(root, stage, weights=weights).samples(16, num_samples=400), 4)
    padding = 0
    for old, new in zip(loader, after, strict=True):
        is_out = np.zeros((4, 17), bool)
        for row, index in enumerate(old.indices):
            for piece in before.locate(index):
                shut_out = piece.index < 150 and piece.index % 3 == 0
                is_out[row, piece.position : piece.position + piece.end - piece.begin] = shut_out
        assert np.array_equal(new.input_ids, np.where(is_out[:, :-1], EOS, old.input_ids))
        assert (new.targets[is_out[:, 1:]] == -100).all()
        kept = ~is_out[:, 1:] & ~is_out[:, :-1]
        assert np.array_equal(new.targets[kept], old.targets[kept])
        padding += is_out[:, :-1].sum()
    planned = tl.plan(blend(root, stage, weights=weights), tokens=6400, seq_len=16)
    assert padding > 1000 and planned["excluded_tokens"] == padding

    with pytest.raises(tl.TokenloomError, match=r"50 document\(s\) were excluded from token 640"):
        resumed(after.state_dict(), before, 4)
    backdated = blend(root, stage | {"from_tokens": 16}, weights=weights).samples(16, num_samples=400)
    with pytest.warns(tl.TokenloomWarning, match="from_tokens: 640"):
        assert take(resumed(state, backdated, 4), 1)[0].step == 10


def test_states_have_fixed_keys_and_share_nothing(root):
    loader = tl.Loader(staged(root).samples(8, num_samples=400), {0: 2, 100: 4})
    fresh = loader.state_dict()
    take(loader, 50)
    late, untouched = loader.state_dict(), copy.deepcopy(loader.state_dict())
    assert list(late) == list(fresh) and len(late["stages"]) == 2 and "{" not in json.dumps(late)[1:]
    for state in (fresh, late):
        for row in state["stages"] + state["legs"]:
            row.clear()
    assert loader.state_dict() == untouched


@pytest.mark.parametrize(
    "damage",
    [
        {"legs": [[0, 0, 8, 0]]},
        {"legs": [[0, 0]]},
        {"stages": [{}]},
        {"seq_len": "8"},
        {"exclusions": 3},
        {"step": 1.0},
    ],
)
def test_damage_is_named(root, damage):
    loader = tl.Loader(staged(root).samples(8), 2)
    with pytest.raises(tl.TokenloomError, match="damaged"):
        loader.load_state_dict(loader.state_dict() | damage)


def test_the_stored_states_of_each_version_load():
    samples = tl.load(FORMATS / "v1/staged.yaml").samples(8, seed=1, num_samples=100, packing="concat")
    for name in ("v1/loader-state.json", "loader-state-v2.json", "loader-state-v3.json"):
        loader = resumed(json.loads((FORMATS / name).read_text()), samples, 4)
        assert loader.state_dict() == json.loads((FORMATS / "loader-state-v3.json").read_text())
        assert take(loader, 1)[0].indices.tolist() == [12, 13, 14, 15]


def test_a_run_is_read_back_from_its_state_after_changes_of_size_and_length(root, tmp_path, cli):
    dataset, state, batches, documents = staged(root), None, [], []
    for seq_len, size, steps in [(32, 2, 4), (32, {0: 3, 600: 1}, 7), (8, 4, 60)]:
        samples = dataset.samples(seq_len, seed=5, max_seq_len=32, num_samples=2560 // seq_len)
        loader = resumed(state, samples, size) if state else tl.Loader(samples, size)
        batches += (taken := take(loader, steps))
        documents += [{piece.index for index in each.indices for piece in samples.locate(index)} for each in taken]
        state = loader.state_dict()
    (tmp_path / "loader.json").write_text(json.dumps(state, indent=1).replace("\n", "\r\n"), "utf-8-sig")
    for batch in batches[:14]:
        rows = tl.show(dataset, state=tmp_path / "loader.json", step=batch.step)
        assert [row["sample"] for row in rows] == batch.indices.tolist()
        texts = ["".join(part["text"] for piece in row["pieces"] for part in piece["text"]) for row in rows]
        assert texts == [dataset.decode(ids) for ids in np.hstack([batch.input_ids[:, :1], batch.targets])]
    run = run_of(dataset, TrainingSettings(state=state))
    found = list(zip(*(each.tolist() for each in run.steps_of(np.arange(210))), strict=True))
    assert found == sorted((document, step) for step, held in enumerate(documents) for document in held)
    assert run.steps_taken == run.num_steps == len(batches)
    assert "another run" in cli("show", root / "a", "--state", tmp_path / "loader.json").err


def test_a_state_that_records_no_sizes_is_not_guessed_at():
    config, state = FORMATS / "v1/staged.yaml", FORMATS / "v1/loader-state.json"
    with pytest.raises(tl.TokenloomError, match="`global_batch_size`"):
        tl.show(config, state=state, step=1)
    assert [row["sample"] for row in tl.show(config, state=state, step=1, global_batch_size=4)] == [4, 5, 6, 7]
    assert [row["sample"] for row in tl.show(config, state=state, step=4, global_batch_size=2)] == [14, 15]
    later = resumed(json.loads(state.read_text()), tl.load(config).samples(8, seed=1, packing="concat"), 2).state_dict()
    with pytest.raises(tl.TokenloomError, match="sizes of steps from 3 on"):
        tl.show(config, state=later, step=1)


def test_an_evaluation_left_early_starts_over_unless_a_state_was_just_loaded(root):
    samples = tl.load(root / "b").samples(64)
    loader = tl.Loader(samples, 4, evaluate=True)
    take(loader, 2)
    loaded = resumed(loader.state_dict(), samples, 4, evaluate=True)
    assert [batch.step for batch in loader] == list(range(len(loader)))
    iter(loaded)  # trainers do this to check that it is iterable
    assert [take(loaded, 2)[0].step for _ in range(2)] == [2, 0]


def test_micro_batches_keep_edits(root):
    batch = take(tl.Loader(staged(root).samples(64), 6), 3)[-1]
    untouched = batch.micro_batches(2)
    batch.input_ids[3, 5] = 7
    batch.targets = np.where(batch.targets == EOS, -100, batch.targets)
    batch.position_ids[:] = np.arange(64)
    batch.sources[4] = 9
    batch.cu_seqlens = np.array([0, 70, 384], np.int32)
    parts = batch.micro_batches(2)
    for name in ("input_ids", "targets", "position_ids", "sources"):
        assert np.array_equal(np.concatenate([getattr(part, name) for part in parts]), getattr(batch, name))
        assert not np.array_equal(np.concatenate([getattr(part, name) for part in untouched]), getattr(batch, name))
    assert [part.cu_seqlens.tolist() for part in parts] == [[0, 70, 128], [0, 128], [0, 128]]
    assert parts[0].cu_seqlens.dtype == np.int32


def test_each_row_names_its_source(root):
    samples = staged(root).samples(64)
    batches = list(tl.Loader(samples, 7, evaluate=True))
    for batch in take(tl.Loader(samples, 7), 5):
        names = [samples.source_names[source] for source in batch.sources]
        assert names == [samples.locate(index)[0].dataset for index in batch.indices]
    assert [batches[0].sources[0], batches[-2].sources[-1]] == [0, 1]
    assert np.array_equal(batches[-1].sources == -1, batches[-1].indices == -1) and batches[-1].indices[-1] == -1


def test_preference_pairs_reach_the_batches_whole_on_each_rank(tmp_path):
    records = [{"p": f"q{n}?", "c": "y" * (n % 5 + 1), "r": "n" * (n % 7 + 1)} for n in range(40)]
    fields = {"prompt_field": "p", "chosen_field": "c", "rejected_field": "r"}
    dataset = tl.load(prepared(tmp_path / "pairs", records, **fields))
    samples, found = dataset.samples(48, packing="best_fit"), []
    for rank in range(2):
        for whole in tl.Loader(samples, 8, rank=rank, world_size=2, evaluate=True):
            lazy_parts = whole.micro_batches(2)
            assert whole.pair_ids.shape == whole.is_chosen.shape == (4, 48)
            for batch, other in zip(whole.micro_batches(2), lazy_parts, strict=True):
                assert np.array_equal(batch.pair_ids, other.pair_ids)
                assert (batch.targets[batch.pair_ids < 0] == -100).all()
                for pair in range(batch.pair_ids.max() + 1):
                    sides = [(batch.pair_ids == pair) & side for side in (batch.is_chosen, ~batch.is_chosen)]
                    found.append(
                        [dataset.decode(ids[side]) for side in sides for ids in (batch.input_ids, batch.targets)]
                    )
                    assert all(batch.position_ids[side].tolist() == list(range(side.sum())) for side in sides)
    expected = [[text + "<eos>" for key in "cr" for text in (each["p"] + each[key], each[key])] for each in records]
    assert sorted(found) == sorted(expected)


def test_memory_stays_flat_with_rows_of_one_token(root):
    loader = tl.Loader(tl.load(root / "a").samples(1, num_samples=10**9), 8192)
    tracemalloc.start()
    try:
        assert sum(batch.position_ids.size for batch in itertools.islice(loader, 100)) == 819_200
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("from_tokens", [0, 640, "1T"])
def test_evaluation_scores_nothing_that_any_stage_excludes(root, from_tokens):
    data = tl.load(root / "a")
    gone = data.select(range(1, 150, 3))
    stages = [{"from_tokens": from_tokens, "exclude": [gone]}]
    steered = tl.load({"type": "blended", "datasets": [data], "weights": [1], "stages": stages})
    scored = sum(int((batch.targets != -100).sum()) for batch in tl.Loader(steered.samples(16), 4, evaluate=True))
    assert scored == data.num_tokens - gone.num_tokens - 1


def test_beside_a_state_a_batch_size_is_that_of_the_steps_to_come(root):
    data = tl.load(root / "a")
    loader = tl.Loader(data.samples(16, seed=3), 4)
    take(loader, 3)
    with pytest.raises(tl.TokenloomError, match="`seed` is 3 in the state, not 7"):
        run_of(data, TrainingSettings(state=loader.state_dict(), seed=7))
    run = run_of(data, TrainingSettings(state=loader.state_dict(), global_batch_size=8))
    assert [run.step(step)[1] for step in (2, 3, 4)] == [range(8, 12), range(12, 20), range(20, 28)]
