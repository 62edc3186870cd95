"""Each way to read samples, beside other loaders and a bare gather; and a cold disk. `seq_len` 2048, batch 64."""

import itertools
import os
import resource
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Row, Run, measure_function
from benchmarks.preparing import prepare

SEQ_LEN, BATCH = 2048, 64
_BATCH_TOKENS = BATCH * SEQ_LEN
_WARM_UP_SECONDS, _TIMED_SECONDS = 1, 1.5
_COLD_STEPS = 100
_BLOCK_BYTES = 512  # the unit of `ru_inblock`
_LITDATA_OFFLINE = {"LITDATA_DISABLE_VERSION_CHECK": "1"}


def _per_item(items) -> dict:
    """The seconds and the CPU seconds, of all threads, that each item of an endless iterator takes."""

    def count_for(seconds: float) -> int:
        end = time.perf_counter() + seconds
        return next(count for count, _ in enumerate(items, start=1) if time.perf_counter() > end)

    count_for(_WARM_UP_SECONDS)
    start, cpu_start = time.perf_counter(), time.process_time()
    count = count_for(_TIMED_SECONDS)
    return {"seconds": (time.perf_counter() - start) / count, "cpu": (time.process_time() - cpu_start) / count}


def _samples(path: str):
    import tokenloom as tl

    return tl.load(path).samples(SEQ_LEN, num_samples=10**9)


def loader(path: str) -> dict:
    import tokenloom as tl

    return _per_item((batch.input_ids, batch.targets) for batch in tl.Loader(_samples(path), BATCH))


def one_at_a_time(path: str, stride: int) -> dict:
    return _per_item(map(_samples(path).__getitem__, itertools.count(0, stride)))


def sample_dataset(path: str) -> dict:
    from torch.utils.data import DataLoader

    from tokenloom.integrations.torch import SampleDataset

    return _per_item(iter(DataLoader(SampleDataset(_samples(path)), batch_size=BATCH)))


def bare_gather(tokens: str) -> dict:
    """One fancy index of random windows per batch, as int64. It has no epochs, and makes no array of targets."""
    windows = np.lib.stride_tricks.sliding_window_view(np.asarray(np.memmap(tokens, np.uint16, "r")), SEQ_LEN + 1)
    rng = np.random.default_rng(0)
    return _per_item(windows[rng.integers(len(windows), size=BATCH)].astype(np.int64) for _ in itertools.count())


def nanogpt_loop(tokens: str) -> dict:
    """The method of nanoGPT's trainer: map the file for each batch, and stack slices at random places."""
    import torch

    def batch():
        data = np.memmap(tokens, np.uint16, "r")
        starts = torch.randint(len(data) - SEQ_LEN, (BATCH,)).tolist()
        slices = ([data[start + shift : start + shift + SEQ_LEN] for start in starts] for shift in (0, 1))
        return [torch.stack([torch.from_numpy(row.astype(np.int64)) for row in rows]) for rows in slices]

    return _per_item(batch() for _ in itertools.count())


class _Windows:
    def __init__(self, tokens: str) -> None:
        self._data = np.asarray(np.memmap(tokens, np.uint16, "r"))

    def __len__(self) -> int:
        return (len(self._data) - 1) // SEQ_LEN

    def __getitem__(self, index: int):
        return self._data[index * SEQ_LEN : (index + 1) * SEQ_LEN + 1].astype(np.int64)


def grain_over_a_memmap(tokens: str) -> dict:
    """Without threads, which only cost it time on a warm file."""
    import grain

    batches = grain.MapDataset.source(_Windows(tokens)).shuffle(seed=0).repeat().batch(BATCH)
    return _per_item(iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))))


def litdata_tokens(folder: str) -> dict:
    import litdata

    dataset = litdata.StreamingDataset(
        folder, item_loader=litdata.TokensLoader(SEQ_LEN + 1), shuffle=True, drop_last=True
    )
    batches = litdata.StreamingDataLoader(dataset, batch_size=BATCH)
    return _per_item(batch for _ in itertools.count() for batch in batches)


def write_for_peers(path: str, tokens: str, folder: str) -> None:
    """The same tokens as one flat file, and as litdata's chunks."""
    import litdata
    from litdata.streaming import Cache

    with open(tokens, "wb") as flat:
        for shard in sorted(Path(path).glob("*.bin")):
            np.memmap(shard, np.uint16, "r").tofile(flat)
    data, step = np.asarray(np.memmap(tokens, np.uint16, "r")), 1024 * (SEQ_LEN + 1)
    Path(folder).mkdir()
    cache = Cache(folder, chunk_bytes="64MB", item_loader=litdata.TokensLoader())
    for number, start in enumerate(range(0, len(data), step)):
        cache[number] = data[start : start + step]
    cache.done()
    cache.merge()


def cold(path: str, mmap: bool, shuffle: bool) -> dict:
    """A short run on files that were dropped from the page cache."""
    import tokenloom as tl

    batches = tl.Loader(
        tl.load(path, mmap=mmap).samples(SEQ_LEN, shuffle=shuffle, num_samples=_COLD_STEPS * BATCH), BATCH
    )
    for shard in Path(path).glob("*.bin"):
        with shard.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start, blocks = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    steps = sum(1 for _ in batches)
    seconds, blocks = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks
    return {"seconds": seconds / steps, "bytes_per_byte": blocks * _BLOCK_BYTES / (steps * _BATCH_TOKENS * 2)}


def _rate(seconds: float) -> str:
    return f"{_BATCH_TOKENS / seconds / 1e6:,.0f}M tokens"


def _cold_rows(bench: Bench, path: Path) -> list[Row]:
    cases = [(True, True), (False, True), (True, False)]
    mapped, unmapped, in_order = bench.medians(
        *(lambda case=case: measure_function(cold, path, *case) for case in cases)
    )

    def figures(run: Run) -> str:
        return f"{_rate(run.seconds)}/s, {run.extra['bytes_per_byte']:.1f} bytes read per useful byte"

    note = f"target: at most 3 bytes; in order: {figures(in_order)}"
    speedup = unmapped.seconds / mapped.seconds
    return [
        Row(
            "Shuffled rows from a cold disk",
            figures(mapped),
            f"`mmap=False`: {figures(unmapped)}",
            speedup,
            1,
            note=note,
        )
    ]


def run(bench: Bench) -> list[Row]:
    prepare(bench, bench.corpus / "mixed.jsonl")
    path, tokens, chunks = bench.scratch / "out", bench.scratch / "tokens.bin", bench.scratch / "litdata"
    measure_function(write_for_peers, path, tokens, chunks, env=_LITDATA_OFFLINE)
    ours, bare, in_order, strided, torch, *peers = bench.medians(
        lambda: measure_function(loader, path),
        lambda: measure_function(bare_gather, tokens),
        lambda: measure_function(one_at_a_time, path, 1),
        lambda: measure_function(one_at_a_time, path, 8),
        lambda: measure_function(sample_dataset, path),
        lambda: measure_function(litdata_tokens, chunks, env=_LITDATA_OFFLINE),
        lambda: measure_function(grain_over_a_memmap, tokens),
        lambda: measure_function(nanogpt_loop, tokens),
    )
    our_cpu = ours.extra["cpu"]
    rows = []
    for name, peer in zip(["litdata", "Grain over a memmap", "a nanoGPT loop"], peers, strict=True):
        figures = _rate(our_cpu), f"{name}: {_rate(peer.extra['cpu'])}", peer.extra["cpu"] / our_cpu
        rows.append(Row("`Loader`, per CPU second", *figures, is_published=False))
    strongest = min(rows, key=lambda row: row.speedup)
    strongest.is_published, strongest.chart = True, "training batches vs the fastest other loader"
    return [
        *rows,
        Row(
            "`Loader`",
            f"{_rate(ours.seconds)}/s",
            f"one bare NumPy gather per batch: {_rate(bare.seconds)}/s",
            bare.seconds / ours.seconds,
            0.7,
            note=f"{bare.extra['cpu'] / our_cpu:.2f}× per CPU second; the loader makes two int64 arrays, not one",
        ),
        Row(
            "`samples[i]`, one at a time",
            f"{in_order.seconds * 1e6:.1f} µs in order, {strided.seconds * 1e6:.1f} µs at a stride of 8",
            "",
            note="target: 50 µs",
        ),
        Row("`DataLoader(SampleDataset)`", f"{_rate(torch.seconds)}/s", "", note="target: 150M tokens/s"),
        *_cold_rows(bench, path),
    ]
