"""`duplicates` on ten times the corpus, under a cap on memory that the system enforces.

Ten equal copies would all end at the first grouping. So in each copy the words are swapped for others, which keeps the
copies and passages within it and parts it from the rest. The shards take 8 GB of scratch space.
"""

import re
import shutil
from collections import defaultdict
from pathlib import Path

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, measure, measure_function

TIMES = 10
CAP_MB = 1500
WORKERS = 2  # each holds a partition
_NO_RESERVE = {"ARROW_DEFAULT_MEMORY_POOL": "system"}  # or the cap would count addresses that Arrow only reserves


def multiply(data, out):
    """Tokens of letters are shuffled among those that are as long and begin alike; so are those of digits."""
    import numpy as np
    from tokenizers import Tokenizer

    vocabulary, alike = Tokenizer.from_pretrained(GPT2).get_vocab(), defaultdict(list)
    for token, number in sorted(vocabulary.items()):
        if re.fullmatch("Ġ?([A-Za-z]+|[0-9]+)", token):  # GPT-2 writes a space as Ġ
            alike[len(token), token[0] == "Ġ", token[-1].isdigit()].append(number)
    Path(out).mkdir()
    for copy in range(TIMES):
        rng, swapped = np.random.default_rng(copy), np.arange(len(vocabulary), dtype=np.uint16)
        for numbers in alike.values():
            swapped[numbers] = rng.permutation(numbers)
        for shard in sorted(Path(data).glob("*.bin")):
            path = Path(out) / f"{copy}-{shard.name}"
            shutil.copy(shard.with_suffix(".idx"), path.with_suffix(".idx"))
            with shard.open("rb") as tokens, path.open("wb") as file:
                while block := tokens.read(1 << 20):
                    file.write(swapped.take(np.frombuffer(block, np.uint16)))


def run(bench: Bench, corpus: str = "mixed.jsonl") -> list[Row]:
    data, shards, out = (bench.scratch / name for name in ("data", "shards", "out"))
    measure(TOKENLOOM, "prepare", bench.corpus / corpus, "--tokenizer", GPT2, "--out", data)
    measure_function(multiply, data, shards)
    measure(TOKENLOOM, "discover", shards, "--out", config := bench.scratch / "tenfold.yaml")

    def duplicates(dataset, *flags):
        shutil.rmtree(out, ignore_errors=True)
        command = TOKENLOOM, "duplicates", dataset, "--tokenizer", GPT2, "--workers", WORKERS, "--out", out
        return measure("prlimit", f"--data={CAP_MB * 10**6}", *command, "--no-keep-work", *flags, env=_NO_RESERVE)

    rows = []
    for work, flags in {"`duplicates`": [], "`duplicates --passages`": ["--passages"]}.items():
        once, tenfold = duplicates(data, *flags), duplicates(config, *flags)
        size = TIMES * (bench.corpus / corpus).stat().st_size / 1e6
        rows.append(
            Row(
                f"{work}, {size / 1000:.0f} GB under a cap of {CAP_MB:,} MB",
                f"{tenfold.seconds:.0f} s; {size / tenfold.cpu_seconds:.0f} MB/s",
                f"a tenth of it: {size / TIMES / once.cpu_seconds:.0f} MB/s, in {once.peak_mb:,.0f} MB",
                peak_mb=tenfold.peak_mb,
            )
        )
    return rows
