"""Where shards end decides the order of samples, and a run's plan decides whether its folder can be finished.

The first release wrote `expected.json` and the half-finished folder in `data/shard_bounds`. Never change a case.
Inputs lie in fsspec's memory store, where a file has the same name and version on every machine.
"""

import csv
import datetime
import gzip
import io
import json
import shutil

import fsspec
import numpy as np
import pytest
import xxhash
from families import DATA
from helpers import contents

import tokenloom as tl

SAMPLES = DATA / "shard_bounds"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
CHAT_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
RECORDS = [
    {
        "text": f"question {n}, answer {n * n}",
        "ids": [n, n + 1, 200],
        "ask": f"question {n}, ",
        "reply": f"answer {n * n}",
        "masked": [[0, 7]],
        "turns": [{"role": "user", "content": f"question {n}"}, {"role": "assistant", "content": f"answer {n * n}"}],
        "tools": [],
    }
    for n in range(40)
]

# Each is an input and the arguments for it. `large` holds 14 MB of text, so 4 MB shards are made of 3 MiB blocks.
LARGE = ["large.jsonl.gz", "large.jsonl.zst", "large.jsonl", "large.json", "large.csv", "large.parquet"]
CASES = {
    **{f"{name} in {size}": (name, {"shard_size": size}) for name in LARGE for size in ("4MB", "900kB")},
    "lines": ("large.txt", {"shard_size": "4MB", "document_per": "line"}),
    "paragraphs": ("large.txt", {"shard_size": "4MB", "document_per": "paragraph"}),
    "separated": ("large.txt", {"shard_size": "900kB", "separator": "\n\n"}),
    "utf-16": ("utf16.jsonl", {"shard_size": "20kB"}),
    "noisy gzip": ("noisy.jsonl.gz", {"shard_size": "8kB"}),
    "noisy zstd": ("noisy.jsonl.zst", {"shard_size": "8kB"}),
    "splits": ("noisy.jsonl.gz", {"shard_size": "20kB", "splits": "train=3,test=1", "seed": 5, "format": "fast-llm"}),
    "ids": ("records.jsonl", {"shard_size": "3kB", "ids_field": "ids", "eos": True}),
    "pairs": ("records.jsonl", {"shard_size": "3kB", "prompt_field": "ask", "completion_field": "reply"}),
    "spans": ("records.jsonl", {"shard_size": "3kB", "spans_field": "masked"}),
    "chat": ("records.jsonl", {"shard_size": "3kB", "messages_field": "turns", "chat_template": CHAT_TEMPLATE}),
    "texts in memory": ([record["text"] for record in RECORDS], {"shard_size": 300}),
    "records in memory": (RECORDS, {"shard_size": 300, "prompt_field": "ask", "completion_field": "reply"}),
}


def input_files():
    """Compressed files are committed, since their bytes depend on the library that packs them."""
    files = {path.name: path.read_bytes() for path in SAMPLES.glob("*") if path.name.startswith(("large", "noisy"))}
    lines = gzip.decompress(files["large.jsonl.gz"])
    texts = [json.loads(line)["text"] for line in lines.splitlines()]
    table = io.StringIO()
    csv.writer(table).writerows([["id", "text"], *enumerate(texts)])
    return files | {
        "large.jsonl": lines,
        "large.json": json.dumps([{"text": text} for text in texts], indent=1).encode(),
        "large.csv": table.getvalue().encode(),
        "large.txt": "\n\n".join(texts).encode(),
        "utf16.jsonl": gzip.decompress(files["noisy.jsonl.gz"]).decode().encode("utf-16"),
        "records.jsonl": "".join(json.dumps(record) + "\n" for record in RECORDS).encode(),
    }


def store_inputs():
    memory = fsspec.filesystem("memory")
    for name, content in input_files().items():
        memory.pipe_file(f"/golden/{name}", content)
        memory.store[f"/golden/{name}"].created = datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)
    return memory


@pytest.fixture(scope="module", autouse=True)
def _stored_inputs():
    memory = store_inputs()
    yield
    memory.rm("/golden", recursive=True)


def prepare_case(case, out):
    given, options = CASES[case]
    tl.prepare(f"memory://golden/{given}" if isinstance(given, str) else given, out, tokenizer="bytes", **options)


def outcome(out):
    manifest = json.loads((out / "tokenloom.json").read_text())
    samples = tl.load(out).samples(16, packing="concat", seed=1, num_samples=200)[:]
    origins = b"".join(path.read_bytes() for path in sorted(out.glob("*.origins.json")))
    return {
        "plan": manifest["plan"],
        "shards": manifest["shards"],
        "origins": xxhash.xxh3_64_hexdigest(origins),
        "samples": xxhash.xxh3_64_hexdigest(np.ascontiguousarray(samples, "<i8").tobytes()),
    }


@pytest.mark.parametrize("case", CASES)
def test_shards_end_where_the_release_ended_them(case, tmp_path):
    prepare_case(case, out := tmp_path / "new")
    assert len(EXPECTED[case]["shards"]) > 1
    run = json.loads((out / ".tokenloom/run.json").read_text())
    if run["settings"].pop("message_rules", None):  # the release's plans lack it, and a folder keeps its own plan
        out = tmp_path / "begun"
        (out / ".tokenloom").mkdir(parents=True)
        (out / ".tokenloom/run.json").write_text(json.dumps(run | {"plan": EXPECTED[case]["plan"]}))
        prepare_case(case, out)
    assert outcome(out) == EXPECTED[case]


def test_a_folder_that_the_release_left_half_finished_is_finished(tmp_path):
    out = shutil.copytree(SAMPLES / "half-finished", tmp_path / "out")
    committed = {path.name: path.stat().st_ino for path in out.glob("*.bin")}
    assert committed and not tl.info(out)["finished"]
    prepare_case("noisy gzip", out)
    assert outcome(out) == EXPECTED["noisy gzip"]
    assert {name: (out / name).stat().st_ino for name in committed} == committed, "finished shards were made again"
    prepare_case("noisy gzip", tmp_path / "unbroken")
    assert contents(out) == contents(tmp_path / "unbroken")
