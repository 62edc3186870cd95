"""Does curation help a model? `examples/train_gpt.py` learns from the raw corpus, and from its curated selection.

The wanted text is Perl's manual, which is not in the corpus. Half of its files show `score` what is wanted, and the
models are judged on the other half. Nothing is timed, so the result does not depend on the machine's load.
"""

import json
import os
import random
import statistics
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import GPT2, ROOT, Bench, Row, measure_function

SEEDS = (0, 1, 2)
STEPS, BATCH_SIZE, SEQ_LEN = 1700, 16, 128
KEEP = 0.1
PAGE_LINES, HELD_OUT_PAGES = 60, 300
_MADE_OF_OTHERS = {"perltoc", "perlapi", "perlintern", "perluniprops"}  # indexes and tables that a program writes


def write_manual(folder: Path) -> None:
    """wanted.jsonl and held-out.jsonl, as pages. No file of the manual has pages in both."""
    subprocess.run(["apt-get", "download", "-qq", "perl-doc"], cwd=folder, check=True)
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("perl-doc*.deb"), folder], check=True)
    files = [path for path in sorted(folder.glob("usr/share/perl/*.*.*/pod/*.pod")) if path.stem not in _MADE_OF_OTHERS]
    rng = random.Random(0)
    rng.shuffle(files)

    def pages(paths):
        for lines in (path.read_text("utf-8", "replace").splitlines(keepends=True) for path in paths):
            yield from ("".join(lines[at : at + PAGE_LINES]) for at in range(0, len(lines), PAGE_LINES))

    wanted, held_out = pages(files[::2]), rng.sample(list(pages(files[1::2])), HELD_OUT_PAGES)
    for name, texts in {"wanted": wanted, "held-out": held_out}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def write_datasets(corpus, folder):
    """Curation reads GPT-2's tokens, as in the example. The models read bytes, as 50,257 logits are slow."""
    import tokenloom as tl
    from examples.curate import curate

    folder = Path(folder)
    held_out = folder / "held-out.jsonl"
    tl.prepare(corpus, folder / "shards", tokenizer=GPT2)
    scored = tl.score(folder / "shards", like=folder / "wanted.jsonl", out=folder / "scored")
    raw = tl.select(folder / "shards", without=[tl.leaks(folder / "shards", against=held_out)])
    sources = {"raw": raw, "curated": curate(scored, held_out, KEEP, folder), "held-out": held_out}
    return {name: tl.prepare(source, folder / name, tokenizer="bytes").tokens for name, source in sources.items()}


def bits_per_byte(data: Path, held_out: Path, seed: int) -> float:
    flags = {"validation": held_out, "seed": seed, "steps": STEPS, "global-batch-size": BATCH_SIZE, "seq-len": SEQ_LEN}
    command = [
        sys.executable,
        ROOT / "examples/train_gpt.py",
        data,
        *(f"--{flag}={each}" for flag, each in flags.items()),
    ]
    return float(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).split()[-1])


def run(bench: Bench) -> list[Row]:
    folder = bench.scratch
    write_manual(folder)
    tokens = measure_function(write_datasets, bench.corpus / "small.jsonl", folder).extra
    rows, results = [], []
    for seed in SEEDS:
        curated, raw = (bits_per_byte(folder / name, folder / "held-out", seed) for name in ("curated", "raw"))
        results.append((curated, raw))
        rows.append(Row(f"Bits per byte, seed {seed}", f"curated: {curated:.3f}", f"raw: {raw:.3f}"))
    curated, raw = map(statistics.mean, zip(*results, strict=True))
    sizes = ", ".join(f"{name} {count:,} tokens" for name, count in tokens.items())
    return [*rows, Row("Their mean", f"curated: {curated:.3f}", f"raw: {raw:.3f}", note=sizes)]
