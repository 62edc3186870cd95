"""`rebuild` after the corpus grew by a tenth, beside the same rebuild with nothing to reuse.

The last eleventh of the corpus is the new data. Both runs apply the first month's model, so neither learns one.
"""

import itertools
import json
import random

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, measure

ITEMS, ITEM_WORDS = 20_000, 50
PLANTED = 200  # of the items; the others are the corpus's words in a random order
EXAMPLE_BYTES = 2_000_000
TARGET = 0.35


def write_months(corpus, scratch):
    with corpus.open("rb") as file:
        with (scratch / "old.jsonl").open("wb") as old:
            while old.tell() < corpus.stat().st_size * 10 // 11:
                old.write(file.readline())
        with (scratch / "new.jsonl").open("wb") as new:
            new.writelines(file)


def write_items(corpus, path):
    with corpus.open() as file:
        texts = (json.loads(line)["text"].split() for line in file)
        documents = list(itertools.islice((words for words in texts if len(words) >= ITEM_WORDS), 10 * PLANTED))
    draws, words = random.Random(0), list(itertools.chain(*documents))
    items = [each[:ITEM_WORDS] for each in documents[:PLANTED]]
    items += [draws.choices(words, k=ITEM_WORDS) for _ in range(ITEMS - PLANTED)]
    path.write_text("".join(json.dumps({"text": " ".join(item)}) + "\n" for item in items))


def megabytes_of(paths):
    return sum(path.stat().st_size for path in paths) / 1e6


def run(bench: Bench) -> list[Row]:
    def tokenloom(*words):
        return measure(TOKENLOOM, *words)

    scratch, corpus = bench.scratch, bench.corpus / "mixed.jsonl"
    crawl, grown, items = scratch / "crawl", scratch / "all.yaml", scratch / "items.jsonl"
    scored, upper, copies, leaked, clean = (scratch / name for name in ("scored", "upper", "copies", "leaked", "clean"))
    write_months(corpus, scratch)
    write_items(corpus, items)
    for month in ("old", "new"):
        tokenloom("prepare", scratch / f"{month}.jsonl", "--out", crawl / month, "--tokenizer", GPT2)
    tokenloom("discover", crawl, "--out", grown)
    prose = bench.head("prose.txt", EXAMPLE_BYTES)
    tokenloom("prepare", prose, "--out", scratch / "prose", "--tokenizer", GPT2, "--document-per", "paragraph")

    tokenloom("score", crawl / "old", "--like", scratch / "prose", "--out", scored)
    tokenloom("select", scored, "--where", "percentile(score) >= 0.1", "--out", upper)
    tokenloom("duplicates", upper, "--out", copies)
    tokenloom("leaks", upper, "--against", items, "--out", leaked)
    tokenloom("select", upper, "--without", copies, "--without", leaked, "--out", clean)

    def rebuild(name, *flags):
        return lambda: tokenloom("rebuild", clean, "--on", grown, "--out", scratch / name, "--overwrite", *flags)

    ours, afresh = bench.medians(rebuild("reused"), rebuild("afresh", "--no-reuse", "--no-keep-work"), repeats=1)
    lists = [[path.read_bytes() for path in (scratch / name).glob("*.documents")] for name in ("reused", "afresh")]
    assert lists[0] == lists[1], "reuse changed the result"
    kept = megabytes_of((scratch / "reused").glob("steps/*/work-*/*")) / megabytes_of(crawl.rglob("*.bin"))
    return [
        Row(
            "`rebuild` of `score`, `duplicates`, `leaks` and two `select`, after a tenth was added",
            f"{ours.cpu_seconds:.1f} CPU s; the kept work is {kept:.1%} of the shards",
            f"from nothing: {afresh.cpu_seconds:.1f} CPU s",
            speedup=afresh.cpu_seconds / ours.cpu_seconds,
            target=1 / TARGET,
            peak_mb=ours.peak_mb,
        )
    ]
