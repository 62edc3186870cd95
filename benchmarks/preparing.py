"""`tokenloom prepare` as a whole process with GPT-2: beside a script on tokenizers 1.0, gigatoken and datatrove."""

import gzip
import itertools
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

from benchmarks.harness import GPT2, ROOT, TOKENLOOM, Bench, Row, Run, measure, measure_function

# What a user would write instead. It has no guards, no index and no way to resume.
_SCRIPT = """
import itertools, json, sys, numpy as np, tokenizers
tokenizer, eos = tokenizers.Tokenizer.from_file(sys.argv[1]).compile(), np.array([50256])
with open(sys.argv[2], "rb") as lines, open(sys.argv[3], "wb") as out:
    while texts := [json.loads(line)["text"] for line in itertools.islice(lines, 2000)]:
        parts = [part for each in tokenizer.encode_batch(texts) for part in (np.from_dlpack(each.ids_dlpack), eos)]
        out.write(np.concatenate(parts, dtype=np.uint16, casting="unsafe"))
"""
_SAMPLES_PER_SECOND = 200
_PYTHIA = "EleutherAI/pythia-70m"


def on_version_1() -> dict[str, str]:
    """The environment of a process that is to import tokenizers 1.0, from where `make` puts it."""
    folder = Path(os.environ.get("TOKENIZERS_1", ROOT / ".venv/tokenizers-1"))
    if not (folder / "tokenizers").is_dir():
        raise FileNotFoundError(f"{folder}: pip install --no-deps --target it with tokenizers==1.0.0")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def _command(bench: Bench, source: Path, tokenizer: object = GPT2) -> list[object]:
    shutil.rmtree(bench.scratch / "out", ignore_errors=True)
    return [TOKENLOOM, "prepare", source, "--out", bench.scratch / "out", "--tokenizer", tokenizer]


def prepare(bench: Bench, source: Path, tokenizer: object = GPT2, env: dict | None = None) -> Run:
    return measure(*_command(bench, source, tokenizer), env=env)


def _script(bench: Bench, source: Path) -> Run:
    (out := bench.scratch / "script.bin").unlink(missing_ok=True)
    return measure(sys.executable, "-c", _SCRIPT, tokenizer_file(GPT2), source, out, env=on_version_1())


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


def write_non_latin(prose: str, out: str) -> None:
    """6 MB of the lines that are mostly in other scripts, ten to a document."""
    with open(prose, encoding="utf-8") as lines, open(out, "wb") as file:
        foreign = (line for line in lines if 3 * len(re.findall("[\u0370-\u1dff\u3000-\ud7ff]", line)) > len(line))
        while file.tell() < 6e6 and (text := "".join(itertools.islice(foreign, 10))):
            file.write(json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n")


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.iterdir()) if path.is_dir() else path.stat().st_size


def run(bench: Bench) -> list[Row]:
    suites = large_input, from_shards, small_inputs, serial_share, other_shapes, starts
    return [row for suite in suites for row in suite(bench)]


def large_input(bench: Bench) -> list[Row]:
    whole = bench.corpus / "mixed.jsonl"
    script, bare, ours, tenth = bench.medians(
        lambda: _script(bench, whole),
        lambda: _gigatoken(tokenizer_file(GPT2), whole),
        lambda: prepare(bench, whole),
        lambda: prepare(bench, bench.corpus / "small.jsonl"),
    )
    growth = (
        f"10× the size: {ours.seconds / tenth.seconds:.1f}× the time, {ours.peak_mb / tenth.peak_mb:.1f}× the memory"
    )
    peers = [
        (f"a script on tokenizers 1.0: {script.seconds:.1f} s", script, 2.5, "prepare vs tokenizers 1.0"),
        (
            f"gigatoken, writing nothing: {bare.seconds:.1f} s, {bare.peak_mb:,.0f} MB",
            bare,
            1 / 0.75,
            "prepare vs gigatoken",
        ),
    ]
    work, time_taken = "`prepare`, 1 GB of JSON Lines, GPT-2", f"{ours.seconds:.1f} s"
    return [
        Row(work, time_taken, text, peer.seconds / ours.seconds, target, ours.peak_mb, growth, chart)
        for text, peer, target, chart in peers
    ]


def from_shards(bench: Bench) -> list[Row]:
    whole, shards = bench.corpus / "mixed.jsonl", bench.scratch / "shards"
    measure(TOKENLOOM, "prepare", whole, "--out", shards, "--tokenizer", GPT2)
    raw, ours = bench.medians(
        *(lambda source=source: prepare(bench, source, _PYTHIA) for source in (whole, shards)), repeats=1
    )
    shutil.rmtree(shards)
    work = "`prepare` with Pythia's tokenizer, from GPT-2's shards of 1 GB"
    figures = f"{ours.seconds:.1f} s", f"from the JSON Lines: {raw.seconds:.1f} s", raw.seconds / ours.seconds
    return [Row(work, *figures, 1 / 2, ours.peak_mb)]


def small_inputs(bench: Bench) -> list[Row]:
    """Here the time is that of starting up, with a tokenizer that has been used before."""
    measure_function(write_non_latin, bench.corpus / "prose.txt", foreign := bench.scratch / "non-latin.jsonl")
    rows = []
    for kind, source in [("", bench.head("mixed.jsonl", 3_000_000)), (" of non-Latin text", foreign)]:
        prepare(bench, source)  # which leaves in the cache what it works out from the tokenizer
        script, *by_version = bench.medians(
            lambda source=source: _script(bench, source),
            lambda source=source: prepare(bench, source, env=on_version_1()),
            lambda source=source: prepare(bench, source),
            repeats=3 * bench.repeats,
        )
        for version, ours in zip(["1.0", "0.23"], by_version, strict=True):
            work = f"`prepare`, {_size(source) / 1e6:.0f} MB{kind}, with tokenizers {version} installed"
            figures = f"{ours.seconds:.2f} s", f"that script: {script.seconds:.2f} s", script.seconds / ours.seconds
            rows.append(Row(work, *figures, 1.0, ours.peak_mb, is_published=not kind))
    return rows


def serial_share(bench: Bench) -> list[Row]:
    """How long some thread holds the GIL, by py-spy. What a tenth of the input takes as well is paid only once."""
    spy, samples = Path(sys.executable).with_name("py-spy"), bench.scratch / "samples.txt"
    options = ["--gil", "--nonblocking", "--format", "raw", "--rate", _SAMPLES_PER_SECOND, "--output", samples]
    held, used = [], []
    for source in (bench.corpus / "mixed.jsonl", bench.corpus / "small.jsonl"):
        measure(spy, "record", *options, "--", *_command(bench, source))
        held.append(sum(int(line.split()[-1]) for line in samples.read_text().splitlines()) / _SAMPLES_PER_SECOND)
        used.append(prepare(bench, source).cpu_seconds)
    share = (held[0] - held[1]) / (used[0] - used[1])
    ours = f"{share:.1%} of the CPU time, after {held[1] - share * used[1]:.1f} s of starting"
    ours += f"; so 64 cores could be {1 / (share + (1 - share) / 64):.0f} times as fast as one"
    return [Row("The part of `prepare` that holds the GIL", ours, "", note="target: under 5%")]


def other_shapes(bench: Bench) -> list[Row]:
    whole, scratch = bench.corpus / "mixed.jsonl", bench.scratch
    measure_function(write_shapes, whole, scratch)
    shapes = {"one `.zst`": "a.jsonl.zst", "one `.gz`": "a.jsonl.gz", "Parquet": "a.parquet", "2,000 files": "files"}
    sources = [whole, scratch / "short.jsonl", *(scratch / name for name in shapes.values())]

    def run_datatrove() -> Run:
        shutil.rmtree(scratch / "datatrove", ignore_errors=True)  # or it would find its tasks done
        return measure_function(datatrove, tokenizer_file(GPT2), scratch / "halves", scratch / "datatrove")

    contenders = (lambda source=source: prepare(bench, source) for source in sources)
    slow, ours, short, *others = bench.medians(run_datatrove, *contenders, repeats=1)
    rate, slow_rate = _size(whole) / ours.seconds / 1e6, _size(scratch / "halves") / slow.seconds / 1e6
    short_rate = _size(scratch / "short.jsonl") / short.seconds / 1e6
    figures = f"{rate:.0f} MB/s", f"datatrove: {slow_rate:.1f} MB/s", rate / slow_rate, 80, ours.peak_mb
    rows = [Row("`prepare`, 1 GB of JSON Lines, GPT-2", *figures, is_published=False)]
    for name, each in zip(shapes, others, strict=True):
        figures = f"{each.seconds:.1f} s", "the plain file", ours.seconds / each.seconds, 1 / 1.3, each.peak_mb
        busy = f"{each.cpu_seconds / each.seconds:.1f} cores busy"
        rows.append(Row(f"1 GB as {name}", *figures, busy, is_published=False))
    figures = f"{short_rate:.0f} MB/s", "the plain file", short_rate / rate, 1 / 2, short.peak_mb
    return [*rows, Row("1 GB in documents of 100 characters", *figures, is_published=False)]


def starts(bench: Bench) -> list[Row]:
    commands = [
        [sys.executable, "-c", "import numpy"],
        [TOKENLOOM, "--help"],
        [sys.executable, "-c", "import tokenloom"],
    ]
    numpy, *ours = bench.medians(*(lambda command=command: measure(*command) for command in commands), repeats=9)
    peer = f"`import numpy`: {1000 * numpy.seconds:.0f} ms"
    return [
        Row(name, f"{1000 * each.seconds:.0f} ms", peer, numpy.seconds / each.seconds, 1 / 3, is_published=False)
        for name, each in zip(["`tokenloom --help`", "`import tokenloom`"], ours, strict=True)
    ]
