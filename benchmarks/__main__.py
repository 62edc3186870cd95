"""python -m benchmarks [SUITE ...]: run suites, print their rows and targets, and write their tables and the chart."""

import argparse
import compileall
import importlib
import json
import shutil
from dataclasses import asdict
from pathlib import Path

from benchmarks import corpus, report
from benchmarks.harness import ROOT, Bench

SUITES = [
    *("headline", "training"),
    *("preparing", "cores", "tokenizing", "finetuning", "selecting", "curating", "passages", "editing"),
    *("scoring", "learning", "rebuilding", "blending", "loading", "reading", "packing", "chunking", "characters"),
    *("prompting", "scaling", "deduplicating", "tenfold"),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", default=SUITES, help=", ".join(SUITES))
parser.add_argument("--data", type=Path, default=ROOT / "data/bench", help="for the corpus, scratch files and rows")
parser.add_argument("--repeats", type=int, default=3)
arguments = parser.parse_args()

compileall.compile_dir(ROOT / "src", quiet=1)  # as an installed package is
data = arguments.data.resolve()
bench = Bench(data / "corpus", data / "scratch", arguments.repeats)
if not (bench.corpus / "mixed.jsonl").exists():
    corpus.build(bench.corpus)
for suite in arguments.suites:
    shutil.rmtree(bench.scratch, ignore_errors=True)
    bench.scratch.mkdir()
    rows = importlib.import_module(f"benchmarks.{suite}").run(bench)
    shutil.rmtree(bench.scratch)
    (data / f"{suite}.json").write_text(json.dumps(list(map(asdict, rows)), indent=1))
    print(report.for_the_terminal(rows), flush=True)
    report.write(suite, rows)
