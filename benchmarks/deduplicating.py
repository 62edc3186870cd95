"""`duplicates` on the data that it finds hardest: very many tiny documents, and pages of one template."""

import json
import random
import re
import shutil
from pathlib import Path

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, measure, measure_function

TINY_DOCUMENTS, TINY_TARGET_SECONDS = 3_000_000, 15
TWO_WORD_DOCUMENTS = 200_000
PAGES = 50_000


def make(corpus, scratch):
    import tokenloom as tl

    rng = random.Random(0)
    with open(Path(corpus) / "prose.txt", encoding="utf-8") as file:
        words = re.findall(r"\b[A-Za-z]+\b", file.read(5_000_000))

    def text(count):
        return " ".join(rng.choices(words, k=count))

    # Any two pages are alike, but not alike enough, so each is compared with as many others as a document can be.
    template = [(text(24), rng.choices(words, k=30)) for _ in range(20)]
    pages = [" ".join(f"{fixed} {rng.choice(choices)}" for fixed, choices in template) for _ in range(PAGES)]
    for name, texts in {
        "tiny": (text(rng.randrange(3, 12)) for _ in range(TINY_DOCUMENTS)),
        "two-words": (text(2) for _ in range(TWO_WORD_DOCUMENTS)),
        "pages": pages,
        "few-pages": pages[: PAGES // 10],
    }.items():
        with open(path := Path(scratch) / f"{name}.jsonl", "w") as file:
            file.writelines(json.dumps({"text": each}) + "\n" for each in texts)
        tl.prepare(path, path.with_suffix(""), tokenizer=GPT2)


def run(bench: Bench) -> list[Row]:
    def duplicates(name):
        shutil.rmtree(bench.scratch / "out", ignore_errors=True)
        return measure(TOKENLOOM, "duplicates", bench.scratch / name, "--out", bench.scratch / "out")

    def row(work, run, more="", note=""):
        figures = f"{run.seconds:.1f} s; {run.cpu_seconds:.1f} CPU s{more}"
        return Row(f"`duplicates`, {work}", figures, "", peak_mb=run.peak_mb, note=note)

    measure_function(make, bench.corpus, bench.scratch)
    tiny, two_words, few = bench.medians(
        *(lambda name=name: duplicates(name) for name in ("tiny", "two-words", "few-pages"))
    )
    many = duplicates("pages")
    growth = f"; {many.cpu_seconds / few.cpu_seconds:.1f} times that of {PAGES // 10:,}"
    return [
        row(f"{TINY_DOCUMENTS:,} documents of 3 to 11 words", tiny, note=f"target: {TINY_TARGET_SECONDS} s"),
        row(f"{TWO_WORD_DOCUMENTS:,} documents of two words", two_words),
        row(f"{PAGES:,} pages of one template", many, growth, note="target: 10 times"),
    ]
