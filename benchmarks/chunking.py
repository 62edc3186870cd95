"""`tl.load_chunks` beside the loop that research scripts write: 10,000 documents, 5,000 samples of 1,024."""

import importlib
import itertools
import json
import random
import shutil
import time

from benchmarks.harness import GPT2, Bench, Row, measure_function


def ours(source: str, n_documents: int) -> dict:
    from tokenloom import load_chunks

    for module in ("tokenizers", "huggingface_hub.constants", "tokenloom.tokenization.fast_path.guards"):
        importlib.import_module(module)  # imports are left out on both sides
    start = time.perf_counter()
    load_chunks(source, tokenizer=GPT2, n_ctx=1024, n_documents=n_documents, n_samples=n_documents // 2)
    return {"seconds": time.perf_counter() - start}


def usual_loop(source: str) -> dict:
    import torch
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(GPT2)  # its lazy imports
    start = time.perf_counter()
    tokenizer, ids = AutoTokenizer.from_pretrained(GPT2), []
    with open(source, encoding="utf-8") as lines:
        for line in itertools.islice(lines, 10_000):
            ids += [*tokenizer(json.loads(line)["text"]).input_ids, tokenizer.eos_token_id]
    starts = random.Random(0).sample(range(0, len(ids) - 1024, 1024), 5000)
    torch.tensor([ids[begin : begin + 1025] for begin in starts])
    return {"seconds": time.perf_counter() - start}


def run(bench: Bench) -> list[Row]:
    source, cache = bench.corpus / "mixed.jsonl", bench.scratch / "cache"

    def call(n_documents: int, cold: bool):
        if cold:
            shutil.rmtree(cache, ignore_errors=True)
        return measure_function(ours, source, n_documents, env={"TOKENLOOM_CACHE": str(cache)})

    slow, cold, warm, large = bench.medians(
        lambda: measure_function(usual_loop, source, env={"HF_HUB_OFFLINE": "1"}),
        lambda: call(10**4, True),
        lambda: call(10**4, False),
        lambda: call(10**5, True),
    )
    peer = f"`AutoTokenizer` per document: {slow.seconds:.1f} s"
    growth = f"10× the size: {large.seconds / cold.seconds:.1f}× the time"
    rows = [
        Row("`load_chunks`, first call", f"{cold.seconds:.2f} s", peer, slow.seconds / cold.seconds, 30, cold.peak_mb),
        Row(
            "`load_chunks`, cached",
            f"{1000 * warm.seconds:.0f} ms",
            peer,
            slow.seconds / warm.seconds,
            300,
            warm.peak_mb,
        ),
    ]
    rows[0].note, rows[0].chart = growth, "research samples vs a tokenizer loop"
    return rows
