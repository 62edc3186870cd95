"""`duplicates --passages`, beside dolma's paragraph deduplication.

Rates are bytes of JSON Lines per CPU second of the whole process. Recall and false hits are counted on a small corpus
in which every case was planted.
"""

import importlib.util
import json
import random
import re
import shutil
from pathlib import Path

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, measure, measure_function

CASES = 400  # of each kind
PEER_BYTES = 100_000_000
TARGET_RATE = 60
DOLMA_CHARACTERS = 120  # 50 tokens of this corpus


def plant(corpus, path):
    """Pages; then documents that hold a passage of one, as one line or as ten; then some with its lines shuffled."""
    rng = random.Random(0)
    with open(Path(corpus) / "prose.txt", encoding="utf-8") as file:
        words = re.findall(r"\b[A-Za-z]+\b", file.read(2_000_000))

    def lines(count, length):
        return [" ".join(rng.choices(words, k=length)) for _ in range(count)]

    passages = [lines(10, 7) if number % 2 else lines(1, 70) for number in range(CASES)]
    bodies = [*passages, *passages, *(each[::-1] if len(each) > 1 else [f"{each[0]}."] for each in passages)]
    texts = ("\n".join([*lines(3, 20), *body, *lines(3, 20)]) for body in bodies)
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def as_dolma_documents(path, folder):
    """It wants an id in each record, and a folder named "documents"."""
    (Path(folder) / "documents").mkdir(parents=True)
    with open(path, "rb") as records, open(Path(folder) / "documents/all.jsonl", "w", encoding="utf-8") as file:
        for number, line in enumerate(records):
            print(json.dumps({"id": str(number), "text": json.loads(line)["text"]}, ensure_ascii=False), file=file)


def dolma(folder):
    """Its Rust extension alone: importing the package would fetch models for its taggers."""
    (library,) = Path(importlib.util.find_spec("dolma").origin).parent.glob("dolma.*.so")
    extension = importlib.util.module_from_spec(importlib.util.spec_from_file_location("dolma", library))
    for earlier in ("attributes", "work"):
        shutil.rmtree(f"{folder}/{earlier}", ignore_errors=True)
    Path(f"{folder}/work").mkdir()
    lines = {"attribute_name": "repeats", "paragraph_separator": "\n"}
    sizes = {"size_in_bytes": 0, "estimated_doc_count": 1_000_000, "desired_false_positive_rate": 1e-6}
    config = {
        "documents": [f"{folder}/documents/all.jsonl"],
        "work_dir": {"input": f"{folder}/work/input", "output": f"{folder}/work/output"},
        "dedupe": {"name": "found", "paragraphs": lines, "skip_empty": True, "min_length": DOLMA_CHARACTERS},
        "bloom_filter": {"file": f"{folder}/work/filter", "read_only": False, **sizes},
        "processes": 1,
    }
    extension.deduper_entrypoint(json.dumps(config))


def found_by_dolma(folder):
    with open(f"{folder}/attributes/found/all.jsonl", "rb") as file:
        return [int(each["id"]) for each in map(json.loads, file) if each["attributes"].get("repeats")]


def found_by_us(selection):
    import tokenloom as tl

    return {"found": tl.load(selection).table(["parent_document"])["parent_document"].to_pylist()}


def _quality(found):
    hits = len(set(found) & set(range(CASES, 2 * CASES)))
    return f"recall {hits / CASES:.1%}, {len(found) - hits} false of {CASES}"


def run(bench: Bench) -> list[Row]:
    scratch, corpus, out = bench.scratch, bench.corpus / "mixed.jsonl", bench.scratch / "out"
    planted, head = scratch / "planted.jsonl", bench.head("mixed.jsonl", PEER_BYTES)

    def ours(name):
        shutil.rmtree(out, ignore_errors=True)
        return measure(TOKENLOOM, "duplicates", scratch / name, "--passages", "--out", out)

    def peer(name):
        return measure_function(dolma, scratch / f"dolma-{name}", env={"AWS_EC2_METADATA_DISABLED": "true"})

    measure_function(plant, bench.corpus, planted)
    for name, for_us, for_dolma in (("planted", planted, planted), ("corpus", corpus, head)):
        measure(TOKENLOOM, "prepare", for_us, "--tokenizer", GPT2, "--out", scratch / name)
        measure_function(as_dolma_documents, for_dolma, scratch / f"dolma-{name}")
    ours("planted"), peer("planted")
    our_cases, its_cases = measure_function(found_by_us, out).extra["found"], found_by_dolma(scratch / "dolma-planted")
    our_run, its_run = bench.medians(lambda: ours("corpus"), lambda: peer("corpus"))
    rate, its_rate = corpus.stat().st_size / 1e6 / our_run.cpu_seconds, head.stat().st_size / 1e6 / its_run.cpu_seconds
    return [
        Row(
            "`duplicates --passages`, all stages",
            f"{rate:.0f} MB/s; {_quality(our_cases)}",
            f"dolma: {its_rate:.0f} MB/s; {_quality(its_cases)}",
            speedup=rate / its_rate,
            target=TARGET_RATE / its_rate,
            peak_mb=our_run.peak_mb,
            note=f"wanted: {TARGET_RATE} MB/s, and under 1,500 MB",
        )
    ]
