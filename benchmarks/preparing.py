"""`tokenloom prepare` as a whole process with GPT-2: beside gigatoken and datatrove, and on other shapes of input."""

import gzip
import itertools
import json
import shutil
import sys
import time
from pathlib import Path

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, Run, measure, measure_function


def prepare(bench: Bench, source: Path, tokenizer: object = GPT2) -> Run:
    shutil.rmtree(bench.scratch / "out", ignore_errors=True)
    return measure(TOKENLOOM, "prepare", source, "--out", bench.scratch / "out", "--tokenizer", tokenizer)


def tokenizer_file(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, "tokenizer.json")


def _gigatoken(definition: str, source: Path) -> Run:
    code = "import gigatoken as g, sys; g.Tokenizer(sys.argv[1]).encode_files(g.JsonlFileSource([sys.argv[2]]))"
    return measure(sys.executable, "-c", code, definition, source)


def datatrove(definition: str, folder: str, out: str) -> dict:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    start = time.perf_counter()
    writer = DocumentTokenizer(out, definition, eos_token="<|endoftext|>", shuffle_documents=False)
    LocalPipelineExecutor([JsonlReader(folder), writer], tasks=2, logging_dir=f"{out}/logs", start_method="fork").run()
    return {"seconds": time.perf_counter() - start}


def write_shapes(whole: str, scratch: str) -> None:
    import pyarrow.json
    import pyarrow.parquet

    from tokenloom.storage.compression import zstd

    folder, data = Path(scratch), Path(whole).read_bytes()
    (folder / "a.jsonl.zst").write_bytes(zstd.compress(data, 3))
    (folder / "a.jsonl.gz").write_bytes(gzip.compress(data, 4))
    pyarrow.parquet.write_table(pyarrow.json.read_json(whole), folder / "a.parquet", row_group_size=10_000)
    lines = data.splitlines(keepends=True)
    for name, count, used in [("files", 2000, lines), ("halves", 2, lines[: len(lines) // 40])]:
        (folder / name).mkdir()
        for number in range(count):
            part = used[len(used) * number // count : len(used) * (number + 1) // count]
            (folder / name / f"{number:04d}.jsonl").write_bytes(b"".join(part))
    with (folder / "short.jsonl").open("w", encoding="utf-8") as file:
        for text in (json.loads(line)["text"] for line in lines):
            for begin, end in itertools.pairwise(range(0, len(text) + 100, 100)):
                file.write(f'{{"text": {json.dumps(text[begin:end], ensure_ascii=False)}}}\n')


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.iterdir()) if path.is_dir() else path.stat().st_size


def run(bench: Bench) -> list[Row]:
    whole, scratch, definition = bench.corpus / "mixed.jsonl", bench.scratch, tokenizer_file(GPT2)
    measure_function(write_shapes, whole, scratch)
    shapes = {"one `.zst`": "a.jsonl.zst", "one `.gz`": "a.jsonl.gz", "Parquet": "a.parquet", "2,000 files": "files"}
    sources = [whole, bench.corpus / "small.jsonl", scratch / "short.jsonl", *(scratch / n for n in shapes.values())]

    def run_datatrove() -> Run:
        shutil.rmtree(scratch / "datatrove", ignore_errors=True)  # or it would find its tasks done
        return measure_function(datatrove, definition, scratch / "halves", scratch / "datatrove")

    slow, peer, ours, tenth, short, *others = bench.medians(
        run_datatrove,
        lambda: _gigatoken(definition, whole),
        *(lambda source=source: prepare(bench, source) for source in sources),
    )
    rate, slow_rate = _size(whole) / ours.seconds / 1e6, _size(scratch / "halves") / slow.seconds / 1e6
    short_rate = _size(scratch / "short.jsonl") / short.seconds / 1e6
    growth = (
        f"10× the size: {ours.seconds / tenth.seconds:.1f}× the time, {ours.peak_mb / tenth.peak_mb:.1f}× the memory"
    )
    bare = f"gigatoken `encode_files`, which writes nothing: {peer.seconds:.1f} s, {peer.peak_mb:,.0f} MB"
    work = "`prepare`, 1 GB of JSON Lines, GPT-2"
    rows = [
        Row(work, f"{ours.seconds:.1f} s", bare, peer.seconds / ours.seconds, 1, ours.peak_mb, growth),
        Row(work, f"{rate:.0f} MB/s", f"datatrove: {slow_rate:.1f} MB/s", rate / slow_rate, 80, ours.peak_mb),
    ]
    rows[0].chart, rows[1].chart = "prepare vs bare gigatoken", "prepare vs datatrove"
    for name, each in zip(shapes, others, strict=True):
        figures = f"{each.seconds:.1f} s", "the plain file", ours.seconds / each.seconds, 1 / 1.3, each.peak_mb
        rows.append(Row(f"The same as {name}", *figures, f"{each.cpu_seconds / each.seconds:.1f} cores busy"))
    figures = f"{short_rate:.0f} MB/s", "the plain file", short_rate / rate, 1 / 2, short.peak_mb
    rows.append(Row("The same in documents of 100 characters", *figures))

    commands = [
        [sys.executable, "-c", "import numpy"],
        [TOKENLOOM, "--help"],
        [sys.executable, "-c", "import tokenloom"],
    ]
    numpy, *starts = bench.medians(*(lambda command=command: measure(*command) for command in commands), repeats=9)
    for name, each in zip(["`tokenloom --help`", "`import tokenloom`"], starts, strict=True):
        peer_text = f"`import numpy`: {1000 * numpy.seconds:.0f} ms"
        rows.append(Row(name, f"{1000 * each.seconds:.0f} ms", peer_text, numpy.seconds / each.seconds, 1 / 3))
    return rows
