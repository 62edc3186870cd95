"""`tl.Loader` beside megatron-core's `GPTDataset`: one process, `seq_len` 2048, batch 64, warm page cache."""

import itertools
import json
import time
from pathlib import Path

import numpy as np

from benchmarks import megatron
from benchmarks.harness import Bench, Row, measure_function
from benchmarks.preparing import prepare

_BATCH_TOKENS = 64 * 2048


def _rate(batches, steps: int, touch) -> dict:
    for batch in itertools.islice(batches, steps // 10):
        touch(batch)
    start = time.perf_counter()
    for batch in itertools.islice(batches, steps):
        touch(batch)
    return {"seconds": (time.perf_counter() - start) / steps}


def ours(path: str, field: str, shuffle: bool | str = True) -> dict:
    import tokenloom as tl

    loader = tl.Loader(tl.load(path).samples(2048, shuffle=shuffle, num_samples=10**7), 64)
    return _rate(iter(loader), 10_000, lambda batch: getattr(batch, field))


def one_of_eight(path: str, balance: bool) -> dict:
    """A rank's speed, and the slowest rank's cost of attention over the mean, with 8 ranks of 8 rows of 8,192."""
    import tokenloom as tl

    samples = tl.load(path).samples(8192, num_samples=10**7)
    loaders = [tl.Loader(samples, 64, rank=rank, world_size=8, balance=balance) for rank in range(8)]
    costs = np.array(
        [[(np.diff(batch.cu_seqlens) ** 2).sum() for batch in itertools.islice(each, 200)] for each in loaders]
    )
    slowest = float((costs.max(axis=0) / costs.mean(axis=0)).mean())
    return _rate(iter(loaders[0]), 10_000, lambda batch: batch.cu_seqlens) | {"slowest": slowest}


def write_long_tail(path: str) -> None:
    """Log-normal lengths, with a median of 400 tokens."""
    lengths = np.random.default_rng(0).lognormal(6, 1.3, 60_000).astype(np.int64) + 1
    megatron.write_shard(Path(path), lengths, np.ones(lengths.sum(), np.uint16))


def balancing(bench: Bench) -> Row:
    path = bench.scratch / "long-tail"
    measure_function(write_long_tail, path)
    runs = bench.medians(*(lambda each=each: measure_function(one_of_eight, path, each) for each in (True, False)))
    balanced, plain = (
        f"{8 * 8192 / run.seconds / 1e6:,.0f}M tokens/s, slowest rank {run.extra['slowest']:.2f}× the mean cost"
        for run in runs
    )
    speedup = runs[1].seconds / runs[0].seconds
    return Row("`Loader(balance=True)`, 8 ranks of 8 rows", balanced, f"without: {plain}", speedup, 0.5)


def peer(prefixes: list[str], cache: str) -> dict:
    from torch.utils.data import DataLoader

    dataset = megatron.builder(prefixes, None, None, cache)()
    return _rate(iter(DataLoader(dataset, batch_size=64)), 500, lambda batch: batch["labels"])


def resume(path: str, step: int) -> dict:
    from tokenloom import Loader, load

    start = time.perf_counter()
    loader = Loader(load(path).samples(2048, num_samples=10**12), 64)
    loader.load_state_dict(loader.state_dict() | {"position": 64 * step, "step": step})
    next(iter(loader))
    return {"seconds": time.perf_counter() - start}


def write_blend(path: str, out: str) -> None:
    """The same documents as 100 shards with uneven weights."""
    import tokenloom as tl

    dataset = tl.load(path)
    for number, indices in enumerate(np.array_split(np.arange(dataset.num_documents), 100)):
        documents = [dataset.document(index) for index in indices]
        megatron.write_shard(Path(out, str(number)), np.array(list(map(len, documents))), np.concatenate(documents))
    members = [{"type": "memmap", "path": str(number)} for number in range(100)]
    Path(out, "mix.json").write_text(json.dumps({"type": "blended", "datasets": members, "weights": [*range(50, 150)]}))


def write_selection(path: str, out: str) -> None:
    import tokenloom as tl

    tl.select(path, out=out, where="document % 2 = 0")


def run(bench: Bench) -> list[Row]:
    prepare(bench, bench.corpus / "mixed.jsonl")
    single, blend = bench.scratch / "out", bench.scratch / "blend/mix.json"
    measure_function(write_blend, single, blend.parent)
    half = bench.scratch / "half"
    measure_function(write_selection, single, half)
    prefixes = [str(index.with_suffix("")) for index in sorted(single.glob("*.idx"))]
    cases = {  # the arguments of `ours`, and the target
        "`Loader`": ((single, "targets"), 20),
        "`Loader`, with `position_ids`": ((single, "position_ids"), 10),
        "`Loader`, 100 sources": ((blend, "targets"), 10),
        "`Loader`, 100 sources, with `position_ids`": ((blend, "position_ids"), 5),
        "`Loader`, a selection of every other document": ((half, "targets"), 8),
        '`Loader`, `shuffle="documents"`': ((single, "targets", "documents"), 8),
    }
    slow, *runs = bench.medians(
        lambda: measure_function(peer, prefixes, bench.scratch / "indexes"),
        *(lambda case=case: measure_function(ours, *case) for case, _ in cases.values()),
    )

    def rate(run) -> str:
        return f"{_BATCH_TOKENS / run.seconds / 1e6:,.0f}M tokens/s"

    rows = [
        Row(work, rate(each), f"megatron-core: {rate(slow)}", slow.seconds / each.seconds, target)
        for (work, (_, target)), each in zip(cases.items(), runs, strict=True)
    ]
    for row, one, many in zip(rows[2:4], runs[:2], runs[2:4], strict=True):
        row.note = f"{many.seconds / one.seconds:.2f}× the time of one source"
    rows[0].chart = "training batches vs Megatron"
    rows[3].is_published = False
    first, far = bench.medians(*(lambda n=n: measure_function(resume, single, n) for n in (0, 10**9)), repeats=9)
    figures = f"{1000 * far.seconds:.0f} ms", f"at step 0: {1000 * first.seconds:.0f} ms", first.seconds / far.seconds
    return [*rows, balancing(bench), Row("Load, resume at step 10^9, first batch", *figures, is_published=False)]
