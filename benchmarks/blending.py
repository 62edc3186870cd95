"""Discovery of many shards, and the time to the first sample of a large blend."""

import os
import struct
import time
from pathlib import Path

import numpy as np

from benchmarks import megatron
from benchmarks.harness import Bench, Row, measure_function


def bare_loop(root: str) -> dict:
    start = time.perf_counter()
    for folder, _, names in os.walk(root):
        for name in names:
            with open(os.path.join(folder, name), "rb") as file:
                struct.unpack("<9sQBQQ", file.read(34))
    return {"seconds": time.perf_counter() - start}


def discover(root: str, out: str) -> dict:
    from tokenloom import discover

    start = time.perf_counter()
    discover(root, out)
    return {"seconds": time.perf_counter() - start}


def our_first_sample(prefixes: list[str], weights: list[float]) -> dict:
    from tokenloom import load

    start = time.perf_counter()
    members = [{"type": "memmap", "path": prefix} for prefix in prefixes]
    load({"type": "blended", "datasets": members, "weights": weights}).samples(2048, num_samples=10**11 // 2048)[0]
    return {"seconds": time.perf_counter() - start}


def megatrons_first_sample(prefixes: list[str], weights: list[float], cache: str) -> dict:
    build = megatron.builder(prefixes, weights, 10**11 // 2048, cache)
    start = time.perf_counter()
    build()[0]
    return {"seconds": time.perf_counter() - start, "bytes": sum(f.stat().st_size for f in Path(cache).iterdir())}


def write_shards(scratch: str) -> None:
    rng = np.random.default_rng(0)
    for number in range(10_000):
        megatron.write_shard(
            Path(scratch, f"tree/{number // 1000}/{number // 100}/{number}"), rng.integers(1, 2000, 1000)
        )
    for number in range(100):
        megatron.write_shard(Path(scratch, f"large/{number}"), rng.integers(1, 2000, 10**6))


def run(bench: Bench) -> list[Row]:
    scratch = bench.scratch
    measure_function(write_shards, scratch)
    bare, found, tenth = bench.medians(
        lambda: measure_function(bare_loop, scratch / "tree"),
        lambda: measure_function(discover, scratch / "tree", scratch / "blend.yaml"),
        lambda: measure_function(discover, scratch / "tree/0", scratch / "tenth.yaml"),
        repeats=7,
    )
    prefixes, weights = [str(scratch / f"large/{n}") for n in range(100)], [0.9 + n / 500 for n in range(100)]
    (ours,) = bench.medians(lambda: measure_function(our_first_sample, prefixes, weights))
    peer = measure_function(megatrons_first_sample, prefixes, weights, scratch / "indexes")
    return [
        Row(
            "`discover`, 10,000 shards",
            f"{found.seconds:.2f} s",
            f"reading each file's header: {bare.seconds:.2f} s",
            bare.seconds / found.seconds,
            1 / 3,
            found.peak_mb,
            f"10× the size: {found.seconds / tenth.seconds:.1f}× the time",
            is_published=False,
        ),
        Row(
            "First sample of a blend: 100 shards, 10^8 documents, 10^11 tokens",
            f"{1000 * ours.seconds:.0f} ms",
            f"megatron-core: {peer.seconds:.1f} s, {peer.extra['bytes'] / 1e9:.1f} GB of index files",
            peer.seconds / ours.seconds,
            100,
            ours.peak_mb,
            chart="first sample of a blend vs Megatron",
        ),
    ]
