"""`select` and `report` as whole processes: beside filtering and tokenizing again, and on 100 million documents."""

import json
import os
import shutil
import struct
import time
from pathlib import Path

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, Run, measure, measure_function
from benchmarks.preparing import tokenizer_file

DOCUMENTS = 100_000_000
_DOCUMENTS_PER_SHARD = 1_000_000
_HALF = "score >= 3"


def write_scored(source: str, folder: str) -> None:
    """The corpus with a score from 0 to 5 in each record, in two files, so that datatrove can use two cores."""
    import random

    rng = random.Random(0)
    Path(folder).mkdir()
    with open(source, "rb") as lines, open(f"{folder}/0.jsonl", "wb") as even, open(f"{folder}/1.jsonl", "wb") as odd:
        for number, line in enumerate(lines):
            (odd if number % 2 else even).write(b'{"score": %d, ' % rng.randrange(6) + line[1:])


def datatrove(definition: str, folder: str, out: str) -> dict:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.filters import LambdaFilter
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    steps = [
        JsonlReader(folder),
        LambdaFilter(lambda document: document.metadata["score"] >= 3),
        DocumentTokenizer(out, definition, eos_token="<|endoftext|>", shuffle_documents=False),
    ]
    LocalPipelineExecutor(steps, tasks=2, logging_dir=f"{out}/logs", start_method="fork").run()
    return {"documents": sum(index.stat().st_size // 8 for index in Path(out).glob("*.ds.index"))}


def write_sparse(folder: str, documents: int) -> None:
    """Megatron shards with real indexes, and holes for tokens. `all.json` lists them, and `tenth.json` a tenth."""
    import numpy as np

    Path(folder).mkdir()
    rng, count = np.random.default_rng(0), min(_DOCUMENTS_PER_SHARD, documents // 10)
    shards = [{"type": "memmap", "path": f"{number:03d}"} for number in range(documents // count)]
    for shard in shards:
        lengths = rng.integers(1, 1000, count, dtype=np.int32)
        ends = 2 * np.cumsum(lengths, dtype=np.int64)
        with (
            open(f"{folder}/{shard['path']}.idx", "wb") as index,
            open(f"{folder}/{shard['path']}.bin", "wb") as tokens,
        ):
            index.write(b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count + 1))
            index.writelines(array.tobytes() for array in (lengths, ends - 2 * lengths, np.arange(count + 1)))
            tokens.truncate(int(ends[-1]))
    for name, listed in [("all", shards), ("tenth", shards[: len(shards) // 10])]:
        Path(f"{folder}/{name}.json").write_text(json.dumps({"type": "concatenated", "datasets": listed}))


def first_sample(path: str) -> dict:
    """From `load` to the sample. The imports, which are the same for both, are left out."""
    import tokenloom as tl

    tl.load({"type": "random", "vocab_size": 9}).samples(8)[0]
    start = time.perf_counter()
    tl.load(path).samples(2048)[0]
    return {"seconds": time.perf_counter() - start}


def write_state(path: str, out: str, epochs: float) -> None:
    """That of a run which has taken so many epochs, in steps of 1,024 rows."""
    import tokenloom as tl

    dataset = tl.load(path)
    state = tl.Loader(dataset.samples(2048, num_samples=1 << 50), 1024).state_dict()
    steps = int(epochs * dataset.num_tokens) // (2048 * 1024)
    Path(out).write_text(json.dumps(state | {"step": steps, "position": 1024 * steps}))


def count_documents(path: str) -> dict:
    import tokenloom as tl

    return {"documents": tl.load(path).num_documents}


def _select(data: Path, out: Path, *flags: str) -> Run:
    shutil.rmtree(out, ignore_errors=True)
    return measure(TOKENLOOM, "select", data, "--out", out, *flags)


def _keeping_fields(bench: Bench, scored: Path, data: Path) -> Row:
    def prepare(*flags: str) -> Run:
        shutil.rmtree(data, ignore_errors=True)
        return measure(TOKENLOOM, "prepare", scored, "--out", data, "--tokenizer", GPT2, *flags)

    plain, ours = bench.medians(prepare, lambda: prepare("--keep", "id,source,score"))
    figures = f"{ours.seconds:.1f} s", f"without `--keep`: {plain.seconds:.1f} s"
    return Row("`prepare` 1 GB, keeping three fields", *figures, plain.seconds / ours.seconds, 1 / 1.15, ours.peak_mb)


def _reporting(bench: Bench, data: Path) -> Row:
    """Ten times the tokens are ten linked copies, each with its own scores."""
    root = bench.scratch / "reported"
    shutil.copytree(data, root / "0/data", copy_function=os.link)
    measure(TOKENLOOM, "score", root / "0/data", "--stats", "--out", root / "0/scored")
    for number in range(1, 10):
        shutil.copytree(root / "0", root / str(number), copy_function=os.link)
    members = [{"type": "file", "path": f"{number}/scored"} for number in range(10)]
    (root / "ten.json").write_text(json.dumps({"type": "concatenated", "datasets": members}))

    def report(name: str) -> Run:
        return measure(TOKENLOOM, "report", root / name, "--out", root / "report.html")

    one, ten = bench.medians(lambda: report("0/scored"), lambda: report("ten.json"))
    shutil.rmtree(root)
    figures = f"{one.seconds:.1f} s", f"ten times the tokens: {ten.seconds:.1f} s"
    note = f"the limit: 10 s; {ten.peak_mb:,.0f} MB at ten times"
    return Row("`report` on 1 GB with seven columns", *figures, peak_mb=one.peak_mb, note=note)


def _beside_datatrove(bench: Bench, scored: Path, data: Path) -> Row:
    half = bench.scratch / "half"
    (ours,) = bench.medians(lambda: _select(data, half, "--where", _HALF))
    peer = measure_function(datatrove, tokenizer_file(GPT2), scored, bench.scratch / "datatrove")
    assert measure_function(count_documents, half).extra == peer.extra, "the two kept different documents"
    for folder in (scored, data, bench.scratch / "datatrove"):
        shutil.rmtree(folder)
    figures = f"{ours.seconds:.2f} s", f"datatrove, which tokenizes again: {peer.seconds:.0f} s"
    work = "`select` half of 1 GB of text by a score"
    return Row(work, *figures, peer.seconds / ours.seconds, 100, ours.peak_mb, chart="select vs datatrove")


def _seen(bench: Bench, data: Path, size: str) -> Row:
    """Half an epoch is the most work: the rows of any other share, or those that are left, are fewer."""
    state, runs = bench.scratch / "loader.json", []
    for epochs in (0.5, 1000.5):
        measure_function(write_state, data, state, epochs)
        runs.append(_select(data, bench.scratch / "unseen", "--state", str(state), "--where", f"seen < {epochs}"))
    shutil.rmtree(bench.scratch / "unseen")
    figures = f"{runs[0].seconds:.0f} s after half an epoch, {runs[1].seconds:.0f} s after 1,000 more"
    peak = max(run.peak_mb for run in runs)
    return Row(f"`select` by `seen`, {size}", figures, "", peak_mb=peak, note="target: 60 s and 2,000 MB")


def _at_scale(bench: Bench, documents: int) -> list[Row]:
    sparse, out = bench.scratch / "sparse", bench.scratch / "long"
    measure_function(write_sparse, sparse, documents)
    where, size = ("--where", "num_tokens >= 500"), f"{documents / 1e6:g} million documents"
    drawn = _select(sparse / "all.json", out, *where, "--repeat", "1.5", "--tokens", str(200 * documents))
    tenth, whole = (_select(sparse / name, out, *where) for name in ("tenth.json", "all.json"))
    per_document = (
        sum(file.stat().st_size for file in out.iterdir()) / measure_function(count_documents, out).extra["documents"]
    )
    selected, parent = bench.medians(
        *(lambda path=path: measure_function(first_sample, path) for path in (out, sparse / "all.json")), repeats=5
    )
    ours = f"{whole.seconds:.1f} s, and {per_document:.0f} bytes for each that is kept"
    starts = f"{1000 * selected.seconds:.0f} ms", f"its parent: {1000 * parent.seconds:.0f} ms"
    return [
        Row(f"`select` half of {size}", ours, f"a tenth of them: {tenth.seconds:.1f} s", peak_mb=whole.peak_mb),
        Row("The same with `--repeat 1.5` and `--tokens`", f"{drawn.seconds:.1f} s", "", peak_mb=drawn.peak_mb),
        _seen(bench, sparse / "all.json", size),
        Row(f"First sample of half of {size}", *starts, parent.seconds / selected.seconds, 1 / 3),
        Row(
            "Memory",
            f"{max(whole.peak_mb, drawn.peak_mb):,.0f} MB",
            "the limit: 2,000 MB",
            2000 / max(whole.peak_mb, drawn.peak_mb),
            1,
            is_published=False,
        ),
        Row("Bytes per document", f"{per_document:.1f}", "the limit: 24", 24 / per_document, 1, is_published=False),
    ]


def run(bench: Bench) -> list[Row]:
    scored, data = bench.scratch / "scored", bench.scratch / "data"
    measure_function(write_scored, bench.corpus / "mixed.jsonl", scored)
    keeping = _keeping_fields(bench, scored, data)  # it leaves the data for the next
    return [keeping, _reporting(bench, data), _beside_datatrove(bench, scored, data), *_at_scale(bench, DOCUMENTS)]
