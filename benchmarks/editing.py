"""`select --cut` of a corpus's repeated passages beside preparing it again, and `Loader` on the result."""

import shutil
from pathlib import Path

from benchmarks import loading
from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, Run, measure, measure_function
from benchmarks.selecting import first_sample

MOST_OF_THE_SHARDS = 0.08
FIRST_SAMPLE_SECONDS = 0.2
_BATCH_TOKENS = 64 * 2048


def _size(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern))


def _serving(bench: Bench, cut: Path, plain: Path, field: str, result: str = "the result") -> Row:
    runs = bench.medians(*(lambda path=path: measure_function(loading.ours, path, field) for path in (cut, plain)))
    ours, theirs = (f"{_BATCH_TOKENS / run.seconds / 1e6:,.0f}M tokens/s" for run in runs)
    work = f"`Loader` on {result}" + ("" if field == "targets" else f", with `{field}`")
    return Row(work, ours, f"on a plain selection: {theirs}", runs[1].seconds / runs[0].seconds, 0.7)


def run(bench: Bench) -> list[Row]:
    data, repeats, cut, masked, plain = (bench.scratch / name for name in ("data", "repeats", "cut", "masked", "plain"))

    def anew(out: Path, *command: object) -> Run:
        shutil.rmtree(out, ignore_errors=True)
        return measure(TOKENLOOM, *command, "--out", out)

    (prepared,) = bench.medians(lambda: anew(data, "prepare", bench.corpus / "mixed.jsonl", "--tokenizer", GPT2))
    anew(repeats, "duplicates", data, "--passages")
    anew(masked, "select", data, "--mask", repeats)
    anew(plain, "select", data, "--where", "document % 10 > 0")
    (edited,) = bench.medians(lambda: anew(cut, "select", data, "--cut", repeats))
    share = _size(cut, "*") / _size(data, "*.bin")
    ours, theirs = bench.medians(*(lambda path=path: measure_function(first_sample, path) for path in (cut, plain)))
    return [
        Row(
            "`select --cut` of the repeated passages in 1 GB",
            f"{edited.cpu_seconds:.1f} CPU seconds, and {share:.1%} of the shards' size",
            f"`prepare`: {prepared.cpu_seconds:.1f} CPU seconds",
            prepared.cpu_seconds / edited.cpu_seconds,
            1,
            edited.peak_mb,
        ),
        Row("Size on disk", f"{share:.1%}", "the limit: 8%", MOST_OF_THE_SHARDS / share, 1, is_published=False),
        _serving(bench, cut, plain, "targets"),
        _serving(bench, cut, plain, "position_ids"),
        _serving(bench, masked, plain, "targets", "the same passages, masked"),
        Row(
            "First sample of the result",
            f"{1000 * ours.seconds:.0f} ms",
            f"of a plain selection: {1000 * theirs.seconds:.0f} ms",
            theirs.seconds / ours.seconds,
            theirs.seconds / FIRST_SAMPLE_SECONDS,
        ),
    ]
