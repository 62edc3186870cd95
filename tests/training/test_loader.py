import gc
import itertools
import json
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from helpers import EOS, prepared, some_texts, stream_of
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.storage.random_access import StoredArray

TEXTS = {"a": some_texts(150, tag="a"), "b": some_texts(20, 1, 900, tag="b"), "c": some_texts(30, 2, tag="c")}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("loader")
    for name, texts in TEXTS.items():
        prepared(root / name, texts, shard_size="2kB")
    return root


def mix(root, names="ab", weights=(2, 1), **more):
    members = [{"type": "file", "path": root / name} for name in names]
    return tl.load({"type": "blended", "datasets": members, "weights": weights, **more})


def run(samples, batch_size, world_size, steps=None, state=None, **options):
    """All ranks' rows in global order, and the state that every rank ends with."""
    loaders = [tl.Loader(samples, batch_size, rank=r, world_size=world_size, **options) for r in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    by_rank = [list(itertools.islice(loader, steps)) for loader in loaders]
    batches = [batch for step in zip(*by_rank, strict=True) for batch in step]
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    rows = [(a, b) for batch in batches for a, b in zip(batch.input_ids.tolist(), batch.targets.tolist(), strict=True)]
    return rows, loaders[0].state_dict()


def pairs(samples, end=None):
    return [(row[:-1], row[1:]) for row in samples[:end].tolist()]


@pytest.mark.parametrize(("world_size", "prefetch"), [(1, 0), (3, 1), (12, 4)])
def test_a_step_is_the_next_samples_on_any_number_of_ranks(root, world_size, prefetch):
    samples = mix(root).samples(16, seed=1, num_samples=1205)
    assert run(samples, 12, world_size, prefetch=prefetch)[0] == pairs(samples, 1200)
    batch = next(iter(tl.Loader(samples, 12)))
    assert all(
        a.dtype == np.int64 and a.flags.c_contiguous for a in (batch.input_ids, batch.targets, batch.position_ids)
    )


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(0, 4)), min_size=1, max_size=4))
def test_resuming_neither_repeats_nor_skips(root, legs):
    samples = tl.load(root / "c").samples(88, num_samples=300)  # 12 samples to an epoch
    seen, state = [], None
    for world_size, rows_per_rank, steps in legs:
        rows, state = run(samples, world_size * rows_per_rank, world_size, steps, state)
        seen += rows
    assert seen == pairs(samples, len(seen)) and state["position"] == len(seen)
    assert state["step"] == sum(steps for *_, steps in legs) and len(json.dumps(state)) < 500


def test_a_new_iteration_goes_on_and_a_far_step_is_reached_directly(root):
    samples = mix(root).samples(16, num_samples=10**13)
    loader = tl.Loader(samples, 4)
    first = iter(loader)
    assert [next(first).step, next(iter(loader)).step, next(first, None)] == [0, 1, None]
    loader.load_state_dict(loader.state_dict() | {"position": 4 * 10**9, "step": 10**9})
    batch = next(iter(loader))
    assert batch.step == 10**9 and np.array_equal(batch.targets, samples[4 * 10**9 : 4 * 10**9 + 4][:, 1:])


def test_another_runs_state_is_refused_with_what_differs(root, tmp_path):
    _, state = run(mix(root).samples(16), 4, 1, 5)
    others = {
        "seed was 0 and is now 1": mix(root).samples(16, seed=1),
        "seq_len was 16 and is now 8": mix(root).samples(8),
        "packing was None": mix(root).samples(16, packing="best_fit"),
        "the weights changed": mix(root, weights=[1, 1]).samples(16),
        "the data or its order differs": mix(root, "ac").samples(16),
        r"now begin at \[0, 19\]": mix(root, stages=[{"from_tokens": 19 * 16, "weights": [1, 1]}]).samples(16),
        "Raise `num_samples`": mix(root).samples(16, num_samples=8),
    }
    for message, samples in others.items():
        with pytest.raises(tl.TokenloomError, match=message):
            tl.Loader(samples, 4).load_state_dict(state)
    for damaged in (
        {},
        state | {"version": 99},
        state | {"packing": "concat"},
        state | {"position": -1},
        state | {"stages": None},
        state | {"stages": []},
    ):
        with pytest.raises(tl.TokenloomError, match="state"):
            tl.Loader(mix(root).samples(16), 4).load_state_dict(damaged)
    moved = mix(shutil.copytree(root, tmp_path / "moved"), weights=[0.5, 0.25]).samples(16)
    assert run(moved, 4, 1, 1, state)[0] == pairs(moved, 24)[20:]


@pytest.mark.parametrize(("names", "weights"), [("ab", [2, 1]), ("a", [1])])
def test_a_stopped_run_takes_a_new_stage_with_a_new_source(root, names, weights):
    before, state = run(mix(root, names, weights).samples(16), 4, 2, 10)
    stage = {"from_tokens": 40 * 16, "weights": [1, 0, 3] if names == "ab" else [1, 3]}
    staged = mix(root, names + "c", weights, stages=[stage]).samples(16, num_samples=120)
    after, _ = run(staged, 8, 1, state=state)
    assert before + after == pairs(staged)
    for name, count in [("a", 47 if names == "ab" else 60), ("c", 60)]:
        own = [row for n, row in enumerate(before + after) if staged.locate(n)[0].dataset == name]
        assert own == pairs(tl.load(root / name).samples(16, num_samples=count))


@pytest.mark.parametrize(("name", "seq_len"), [("a", 50), ("b", 400)])
def test_positions_and_bounds_follow_the_documents(root, name, seq_len):
    samples = tl.load(root / name).samples(seq_len, num_samples=240)
    for batch, plain in zip(tl.Loader(samples, 6, loss_across_documents=False), tl.Loader(samples, 6), strict=True):
        starts = np.insert(batch.input_ids[:, :-1] == EOS, 0, True, axis=1).ravel()
        assert (
            batch.cu_seqlens.tolist() == [*np.flatnonzero(starts), starts.size] and batch.cu_seqlens.dtype == np.int32
        )
        lengths = np.diff(batch.cu_seqlens)
        assert batch.position_ids.ravel().tolist() == [n for length in lengths for n in range(length)]
        assert batch.max_seqlen == lengths.max()
        assert np.array_equal(batch.targets, np.where(batch.input_ids == EOS, -100, plain.targets))
        for field in ("input_ids", "targets", "position_ids", "indices"):
            parts = [getattr(micro, field) for micro in batch.micro_batches(2)]
            assert np.array_equal(np.concatenate(parts), getattr(batch, field))


def test_bounds_come_from_lengths_and_not_from_eos(tmp_path):
    records = [{"ids": [1, EOS, 2]}, {"ids": [3, 4, 5, 6]}]
    samples = tl.load(prepared(tmp_path / "ids", records, ids_field="ids")).samples(6)
    assert next(iter(tl.Loader(samples, 1))).position_ids.tolist() == [[0, 1, 2, 0, 1, 2]]


@pytest.mark.parametrize("world_size", [1, 4, 8])
def test_evaluation_covers_each_token_once(root, world_size):
    samples = mix(root, "ac", [1, 50]).samples(64)
    rows, _ = run(samples, 8, world_size, evaluate=True)
    targets = [token for _, row in rows for token in row if token != -100]
    assert targets == stream_of(TEXTS["a"])[1:] + stream_of(TEXTS["c"])[1:] and len(rows) % 8 == 0
    loader = tl.Loader(samples, 8, rank=world_size - 1, world_size=world_size, evaluate=True)
    assert len(list(loader)) == len(batches := list(loader)) == len(loader) == len(rows) // 8
    assert batches[-1].cu_seqlens[-1] == batches[-1].position_ids.size


def test_torchruns_variables_and_senseless_arguments(root, monkeypatch):
    samples = tl.load(root / "a").samples(16)
    with pytest.raises(tl.TokenloomError, match="no rank is known"):
        tl.Loader(samples, 6, world_size=3)
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert next(iter(tl.Loader(samples, 6))).indices.tolist() == [4, 5]
    for size, options, message in [(4, {}, "multiple"), (6, {"rank": 3}, "not below"), (6000, {}, "too few")]:
        with pytest.raises(tl.TokenloomError, match=message):
            tl.Loader(samples, size, **options)


def prefetching():
    return [thread for thread in threading.enumerate() if thread.name == "tokenloom-prefetch"]


def test_prefetch_reads_ahead_passes_errors_on_and_stops(root, monkeypatch):
    gc.collect()
    samples, real = tl.load(root / "a", mmap=False).samples(4, num_samples=10**6), StoredArray.slice
    reads, failed = itertools.count(), threading.Event()

    def failing(self, begin, end):
        if next(reads) >= 10:
            failed.set()
            raise tl.TokenloomError("the disk is gone")
        return real(self, begin, end)

    loader = tl.Loader(samples, 1)
    with monkeypatch.context() as patch:
        patch.setattr(StoredArray, "slice", failing)
        batches = iter(loader)
        next(batches)
        assert failed.wait(30)  # with no further batch asked for
        with pytest.raises(tl.TokenloomError, match="the disk is gone"):
            list(batches)
    after_the_error = next(iter(loader))
    assert after_the_error.step == 5 and not prefetching()
    with loader:
        batches = iter(loader)
        assert next(batches).step == 6 and prefetching()
    assert not prefetching()


def test_show_gives_a_steps_text_and_origins(tmp_path, cli):
    out = prepared(tmp_path / "web", ["\x1b[31mred\r\x9b [b]x[/b]", *TEXTS["a"]])
    flags = ["--seq-len", 32, "--global-batch-size", 4, "--seed", 3, "--step", 81402]
    rows = json.loads(cli("show", out, *flags, "--json").out)
    samples = tl.load(out).samples(32, seed=3, num_samples=10**6)
    for row, index in zip(rows, range(81402 * 4, 81403 * 4), strict=True):
        assert "".join(part["text"] for piece in row["pieces"] for part in piece["text"]) == tl.load(out).decode(
            samples[index]
        )
        assert [piece["row"] for piece in row["pieces"]] == [piece.row for piece in samples.locate(index)]
    shown = cli("show", out, "--seq-len", 32, "--no-shuffle").out
    assert "\\x1b[31mred\\r\\x9b [b]x[/b]" in shown and "web.jsonl:1" in shown


def test_the_core_imports_no_framework_and_exits_quietly_in_mid_run(root):
    script = f"""
import sys, tokenloom as tl
tl.kept = iter(tl.Loader(tl.load({str(root / "a")!r}).samples(8, num_samples=10**9), 2))
next(tl.kept).position_ids
assert not {{"torch", "pyarrow", "tokenizers", "transformers"}} & set(sys.modules)
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (finished.returncode, finished.stderr) == (0, b"")
