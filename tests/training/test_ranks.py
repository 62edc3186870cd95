"""Which rows each rank gets: under launchers of several tasks, and when they are dealt by cost."""

import itertools

import numpy as np
import pytest
from helpers import prepared, some_texts
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from benchmarks.megatron import write_shard
from tokenloom.order.dealing import dealt


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    records = [{"prompt": f"Q{n}" + "?" * (n % 17), "completion": "a" * (1 + n % 5)} for n in range(60)]
    chats = tl.load(prepared(root / "chats", records, prompt_field="prompt", completion_field="completion"))
    text = tl.load(prepared(root / "text", some_texts(40)))
    stages = [{"from_tokens": 1000, "exclude": [chats.select(range(0, 60, 3))]}]
    return tl.load({"type": "blended", "datasets": [text, chats], "weights": [1, 1], "stages": stages})


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"},
        {"SLURM_NTASKS": "4"},
        {"OMPI_COMM_WORLD_SIZE": "4", "SLURM_STEP_NUM_TASKS": "1"},
        {"PMI_SIZE": "4"},
    ],
    ids=["srun", "container", "mpirun", "mpiexec"],
)
def test_several_tasks_with_no_rank_are_an_error(dataset, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    samples = dataset.samples(32)
    loader = tl.Loader(samples, 4)
    with pytest.raises(tl.TokenloomError, match=r"runs 4 tasks.*Pass `rank`.*world_size=1"):
        iter(loader)
    assert next(iter(tl.Loader(samples, 4, rank=3, world_size=4))).indices.tolist() == [3]
    assert len(next(iter(tl.Loader(samples, 4, world_size=1)))) == 4
    monkeypatch.setenv("RANK", "2")  # as a trainer may set them after the loader is made
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert next(iter(loader)).indices.tolist() == [2]


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_NUM_TASKS": "1"}], ids=["sbatch", "srun -n 1"])
def test_one_task_of_a_larger_job_is_alone(dataset, monkeypatch, step):
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", **step}.items():
        monkeypatch.setenv(name, value)
    assert len(next(iter(tl.Loader(dataset.samples(32), 4)))) == 4


def test_a_second_epoch_of_a_spent_loader_is_an_error(dataset):
    samples = dataset.samples(32)
    loader = tl.Loader(samples, 4)
    assert len(list(loader)) == len(loader)
    with pytest.raises(tl.TokenloomError, match=f"num_samples={3 * len(samples)}"):
        iter(loader)
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == []
    with pytest.raises(tl.TokenloomError, match="num_samples"):
        iter(loader)


@given(st.integers(1, 5), st.integers(1, 5), st.randoms())
def test_the_deal_is_the_naive_greedy_one(ranks, each, rng):
    costs = [[rng.randint(1, 9) for _ in range(ranks * each)] for _ in range(3)]
    for step, owners in zip(costs, dealt(np.array(costs), ranks), strict=True):
        hands = [[] for _ in range(ranks)]
        for row in sorted(range(len(step)), key=lambda row: -step[row]):
            min((hand for hand in hands if len(hand) < each), key=lambda hand: sum(step[n] for n in hand)).append(row)
        assert [np.flatnonzero(owners == rank).tolist() for rank in range(ranks)] == list(map(sorted, hands))


def steps_of(samples, size, world_size, count=None, state=None, **options):
    loaders = [tl.Loader(samples, size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    return list(itertools.islice(zip(*loaders, strict=True), count)), loaders[0].state_dict()


def rows_of(batches):
    fields = ("indices", "sources", "input_ids", "targets", "position_ids")
    return sorted(row for each in batches for row in zip(*(getattr(each, n).tolist() for n in fields), strict=True))


@pytest.mark.parametrize("settings", [{}, {"packing": "best_fit", "pad_documents_to": 4}], ids=str)
def test_balanced_steps_have_the_same_rows_after_resuming_on_other_ranks(dataset, settings):
    samples, sizes = dataset.samples(32, num_samples=150, **settings), {0: 12, 2000: 24}
    before, state = steps_of(samples, sizes, 4, 3, balance=True)
    after, _ = steps_of(samples, sizes, 3, state=state, balance=True)
    assert list(map(rows_of, before + after)) == list(map(rows_of, steps_of(samples, sizes, 1)[0]))
    assert {len(batch) for step in before for batch in step} == {3}
    assert any(step[0].indices.tolist() != list(range(12 * n, 12 * n + 3)) for n, step in enumerate(before))
    for batch in after[0]:
        for index in batch.indices:
            assert all(index in samples.indices_of(piece.index) for piece in samples.locate(index))


def test_balanced_evaluation_pads_as_ever(dataset):
    balanced, plain = (steps_of(dataset.samples(32), 21, 3, evaluate=True, balance=each)[0] for each in (True, False))
    assert list(map(rows_of, balanced)) == list(map(rows_of, plain))
    assert rows_of(balanced[-1])[0][0] == -1


def test_the_slowest_rank_is_near_the_mean_with_long_tailed_lengths(tmp_path):
    write_shard(tmp_path / "tail", np.random.default_rng(0).lognormal(4, 1.3, 20_000).astype(np.int64) + 1)
    samples = tl.load(tmp_path / "tail").samples(1024)

    def slowest(balance):
        steps, _ = steps_of(samples, 64, 8, 20, balance=balance)
        costs = np.array([[(np.diff(batch.cu_seqlens) ** 2).sum() for batch in step] for step in steps])
        return (costs.max(axis=1) / costs.mean(axis=1)).mean()

    assert slowest(True) < 1.05 and slowest(False) > 1.25
