"""Whole-document packing, beside TRL's best-fit decreasing."""

import json
import time
import tracemalloc
from pathlib import Path

import numpy as np

import tokenloom as tl
from benchmarks import megatron
from benchmarks.harness import GPT2, Bench, Row, measure_function
from tokenloom.datasets.dataset import node_of
from tokenloom.order.packing import best_fit

SEQ_LEN = 2048
DOCUMENTS = 10_000_000
SHARDS_IN_GROUPS = 100  # of a tenth of `DOCUMENTS` each
PEER_DOCUMENTS = 200_000  # its cost per document does not fall with more


def _lengths(path, count):
    """Drawn from the corpus's own, cut to a row as the peer cuts them."""
    return np.random.default_rng(0).choice(np.minimum(np.load(path), SEQ_LEN), count)


def ours(path, count):
    lengths = _lengths(path, count).astype(np.uint16)
    start = time.perf_counter()
    rows = len(best_fit(lengths, SEQ_LEN)[0]) - 1
    return {"seconds": time.perf_counter() - start, "padding": 1 - int(lengths.sum()) / (rows * SEQ_LEN)}


def peer(path, count):
    """Its packer proper, over one batch of all documents. Their tokens are nulls, so that it has none to copy."""
    import pyarrow as pa
    from trl.data_utils import _pack_bfd

    offsets = np.concatenate([[0], np.cumsum(_lengths(path, count))])
    table = pa.table({"input_ids": pa.LargeListArray.from_arrays(offsets, pa.nulls(offsets[-1]))})
    start = time.perf_counter()
    rows = len(_pack_bfd(table, SEQ_LEN, "split"))
    return {"seconds": time.perf_counter() - start, "padding": 1 - int(offsets[-1]) / (rows * SEQ_LEN)}


def memory(path, prefix):
    """Bytes per document, on a sparse shard with the corpus's lengths."""
    megatron.write_shard(Path(prefix), np.random.default_rng(0).choice(np.load(path), DOCUMENTS))
    dataset = tl.load(prefix)
    tracemalloc.start()
    samples = dataset.samples(SEQ_LEN, packing="best_fit")
    held, peak = tracemalloc.get_traced_memory()
    return {"held": held / DOCUMENTS, "peak": peak / DOCUMENTS, "rows": len(samples)}


def write_large(path, folder):
    """Sparse shards with the corpus's lengths."""
    lengths, rng, names = np.load(path), np.random.default_rng(0), [f"{n:03d}" for n in range(SHARDS_IN_GROUPS)]
    for name in names:
        megatron.write_shard(Path(folder, name), rng.choice(lengths, DOCUMENTS // 10))
    config = {"type": "concatenated", "datasets": [{"type": "memmap", "path": name} for name in names]}
    Path(folder, "all.json").write_text(json.dumps(config))


def first_sample(config, how):
    """From `load` to the sample, with the imports left out; and then the time to count the rows of an epoch."""
    tl.load({"type": "random", "vocab_size": 9}).samples(8)[0]
    start = time.perf_counter()
    dataset = tl.load(config)
    samples = dataset.samples(SEQ_LEN, packing="best_fit", pack_in_groups=how == "in groups")
    samples[0]
    first = time.perf_counter()
    padding = 1 - dataset.num_tokens / (len(samples) * SEQ_LEN)
    return {"seconds": first - start, "counting": time.perf_counter() - first, "padding": padding}


def _in_groups(bench: Bench, path: Path) -> Row:
    folder = bench.scratch / "large"
    measure_function(write_large, path, folder)
    grouped, at_once = (measure_function(first_sample, folder / "all.json", how) for how in ("in groups", "at once"))
    return Row(
        f"First best-fit sample of {SHARDS_IN_GROUPS * DOCUMENTS // 10**7:,} million documents",
        f"{grouped.seconds:.2f} s; `len` {grouped.extra['counting']:.1f} s; {grouped.extra['padding']:.3%} padding",
        f"`pack_in_groups=False`: {at_once.seconds:.1f} s, {at_once.peak_mb:,.0f} MB; {at_once.extra['padding']:.3%}",
        speedup=at_once.seconds / grouped.seconds,
        peak_mb=grouped.peak_mb,
        note="target: 0.5 s, 200 MB, and at most half a point more padding",
    )


def corpus(source, out, path):
    tl.prepare(source, out, tokenizer=GPT2)
    dataset = tl.load(out)
    np.save(path, node_of(dataset).stream.document_lengths())
    start = time.perf_counter()
    dataset.samples(SEQ_LEN, packing="best_fit")
    seconds = time.perf_counter() - start
    return {"seconds": seconds, **tl.plan(dataset, seq_len=SEQ_LEN, packing="best_fit")["sources"][0]["packing"]}


def run(bench: Bench) -> list[Row]:
    path = bench.scratch / "lengths.npy"
    real = measure_function(corpus, bench.corpus / "mixed.jsonl", bench.scratch / "data", path)
    packed, joined = real.extra["best_fit"], real.extra["concat"]
    large, tenth, same, theirs = bench.medians(
        lambda: measure_function(ours, path, DOCUMENTS),
        lambda: measure_function(ours, path, DOCUMENTS // 10),
        lambda: measure_function(ours, path, PEER_DOCUMENTS),
        lambda: measure_function(peer, path, PEER_DOCUMENTS),
    )
    each, peer_each = large.seconds / DOCUMENTS, theirs.seconds / PEER_DOCUMENTS
    used = measure_function(memory, path, bench.scratch / "sparse").extra
    return [
        Row(
            "Best-fit packing of 10 million documents into rows of 2,048",
            f"{each * 1e6:.2f} µs per document",
            f"TRL: {peer_each * 1e6:.1f} µs, on {PEER_DOCUMENTS:,}",
            speedup=peer_each / each,
            target=10,
            peak_mb=large.peak_mb,
            note=f"{large.seconds / tenth.seconds:.1f}× the time of 1 million; padding on the peer's documents "
            f"{same.extra['padding']:.4%} against its {theirs.extra['padding']:.4%} (target: at most 0.1 points more)",
            chart="best-fit packing vs TRL",
        ),
        Row(
            "Best-fit packing, memory per document",
            f"{used['peak']:.1f} bytes at the peak, {used['held']:.1f} held",
            "",
            note="target: 24 and 12",
        ),
        _in_groups(bench, path),
        Row(
            "Best-fit packing of the corpus into rows of 2,048",
            f"{packed['padding_tokens'] / (packed['rows'] * SEQ_LEN):.4%} padding in {real.seconds:.2f} s",
            "",
            note=f"target: under 1%; {packed['cut_documents']:,} documents cut, {joined['cut_documents']:,} by concat",
            is_published=False,
        ),
    ]
