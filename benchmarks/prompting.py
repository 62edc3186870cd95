"""Benchmark prompts, against tokenizing the whole file and decoding slices of it."""

import json
import random
from pathlib import Path

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, measure, measure_function

PROMPTS, LENGTH, SIZE = 1000, 1024, 20_000_000


def decode_slices(source: str, out: str) -> None:
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(GPT2), random.Random(0)
    ids = tokenizer(Path(source).read_text("utf-8"), add_special_tokens=False).input_ids
    with open(out, "w") as file:
        for start in (rng.randrange(len(ids) - LENGTH) for _ in range(PROMPTS)):
            record = {"prompt": tokenizer.decode(ids[start : start + LENGTH]), "output_tokens": 128}
            file.write(json.dumps(record) + "\n")


def count_exact(*paths: str) -> dict:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(GPT2)
    files = [[json.loads(line)["prompt"] for line in Path(path).read_text().splitlines()] for path in paths]
    return {"exact": [sum(len(ids) == LENGTH for ids in tokenizer(texts).input_ids) for texts in files]}


def run(bench: Bench) -> list[Row]:
    small, large = bench.head("prose.txt", SIZE), bench.scratch / "large.txt"
    # The same text ten times, so that only the size differs.
    with large.open("wb") as file:
        file.writelines([small.read_bytes()] * 10)
    outs = [bench.scratch / f"{name}.jsonl" for name in ("small", "large", "peer")]

    def ours(source: Path, out: Path):
        lengths = ["--num-prompts", PROMPTS, "--input-len", LENGTH]
        return measure(TOKENLOOM, "prompts", source, "--tokenizer", GPT2, *lengths, "--out", out)

    ours(small, outs[0])  # the tokenizer's download is not to be timed
    first, tenfold = bench.medians(lambda: ours(small, outs[0]), lambda: ours(large, outs[1]))
    peer = measure_function(decode_slices, small, outs[2])
    exact = measure_function(count_exact, *outs).extra["exact"]
    if exact[:2] != [PROMPTS, PROMPTS]:
        raise RuntimeError(f"Only {exact[:2]} of our {PROMPTS} prompts have {LENGTH} tokens.")
    return [
        Row(
            f"{PROMPTS:,} prompts of {LENGTH:,} tokens from {SIZE // 10**6} MB of prose, whole command",
            f"{first.seconds:.2f} s, {exact[0]:,} exact",
            f"AutoTokenizer and decoded slices: {peer.seconds:.1f} s, {peer.peak_mb:,.0f} MB, {exact[2]:,} exact",
            speedup=peer.seconds / first.seconds,
            target=10,
            peak_mb=first.peak_mb,
            note=f"at 10 times the size: {tenfold.seconds:.2f} s, {tenfold.peak_mb:,.0f} MB",
            chart="benchmark prompts vs AutoTokenizer",
        )
    ]
