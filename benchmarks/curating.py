"""`find`, `duplicates` and `leaks`, beside mmap.find, datatrove, rensa and allenai/decon.

Rates are bytes of JSON Lines per CPU second. Ours are of the whole process on the whole corpus. Recall and false hits
are counted on small corpora in which every case was planted. decon runs under another Python, so nothing at the top of
this module may import more than the standard library.
"""

import bisect
import itertools
import json
import mmap
import os
import random
import re
import shutil
import time
from pathlib import Path

from benchmarks.harness import GPT2, ROOT, TOKENLOOM, Bench, Row, measure, measure_function

DECON_PYTHON = os.environ.get("DECON_PYTHON", ROOT / ".venv-decon/bin/python")
PHRASE = "the rest of the file is"
EMAIL = r"[A-Za-z0-9._%+-]+@[A-Za-z0-9.-]+\.[A-Za-z]{2,}"
EOS = 50256
CASES = 400  # of each kind
ITEMS, ITEM_WORDS = 20_000, 50
MANY_ITEMS_BYTES = 100_000_000
PEER_BYTES = 40_000_000
DUPLICATES_RATE = 80  # the target, in MB per CPU second


def _write(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _write_texts(path, texts):
    return _write(path, ({"id": number, "text": text} for number, text in enumerate(texts)))


def _texts(path):
    with open(path, "rb") as file:
        yield from (json.loads(line)["text"] for line in file)


def _spliced(rng, words, count):
    """Real phrases of five words, in an order that no real text has."""
    return [word for _ in range(count // 5) for at in [rng.randrange(len(words) - 5)] for word in words[at : at + 5]]


def _jaccard(one, other):
    one, other = ({tuple(each[at : at + 5]) for at in range(len(each) - 4)} for each in (one, other))
    return len(one & other) / len(one | other)


def plant(corpus, scratch):
    """Each planted corpus ends with `CASES` documents that should be found, and as many that should not."""
    from tokenizers import Tokenizer

    import tokenloom as tl

    scratch, rng, tokenizer = Path(scratch), random.Random(0), Tokenizer.from_pretrained(GPT2)
    with open(Path(corpus) / "prose.txt", encoding="utf-8") as file:
        words = re.findall(r"\b[A-Za-z]+\b", file.read(20_000_000))

    def filler(count):
        return " ".join(_spliced(rng, words, count))

    frames = [" {} ", "\n{} ", ' "{}"', " ba{} ", " {}olated "]
    hits = [filler(20) + frame.format(PHRASE) + filler(20) for frame in frames * (CASES // len(frames))]
    misses = [f"{filler(20)} {PHRASE[:-1]}n {filler(20)}" for _ in range(CASES)]
    _write_texts(scratch / "phrases.jsonl", hits + misses)

    def variants(page):
        """With a similarity of just 0.9 or more, and of just under 0.7, both by words and by tokens."""
        ending, ids = _spliced(rng, words, len(page)), [*tokenizer.encode(" ".join(page)).ids, EOS]

        def text(changed):
            return " ".join(page[: len(page) - changed] + ending[:changed])

        def similarities(changed):
            return _jaccard(page, text(changed).split()), _jaccard(ids, [*tokenizer.encode(text(changed)).ids, EOS])

        near = bisect.bisect(range(len(page) // 8), False, key=lambda changed: min(similarities(changed)) < 0.9) - 1
        far = bisect.bisect(range(len(page) // 3), False, key=lambda changed: max(similarities(changed)) < 0.7)
        return text(near), text(far)

    pages = [_spliced(rng, words, rng.randrange(250, 500)) for _ in range(CASES)]
    near, far = zip(*map(variants, pages), strict=True)
    _write_texts(scratch / "copies.jsonl", [*map(" ".join, pages), *near, *far])

    instruction, items = filler(30), [filler(ITEM_WORDS) for _ in range(ITEMS)]
    items[-CASES:] = [f"{instruction} {filler(20)}" for _ in range(CASES)]
    fixed = {"eval_key": "planted", "split": "test"}
    records = (fixed | {"eval_instance_index": n, "doc_id": n + 1, "question": item} for n, item in enumerate(items))
    _write(scratch / "evals/items.jsonl", records)
    disguises = itertools.cycle([str, str.upper, lambda item: item.replace(" ", ",\n"), lambda item: item[:-40]])
    leaked = [disguise(item) for disguise, item in zip(disguises, items[:CASES], strict=False)]
    decoys = [" ".join(item.split()[:15]) if n % 2 else instruction for n, item in enumerate(items[CASES : 2 * CASES])]
    _write_texts(scratch / "leaks/leaks.jsonl", (f"{filler(50)} {text} {filler(50)}" for text in leaked + decoys))

    for path in ("phrases.jsonl", "copies.jsonl", "leaks/leaks.jsonl"):
        tl.prepare(scratch / path, scratch / f"{Path(path).stem}-data", tokenizer=GPT2)
    return {"ids": tokenizer.encode(" " + PHRASE).ids}


def documents_in(selection):
    import tokenloom as tl

    return {"found": tl.load(selection).table()["parent_document"].to_pylist()}


def mmap_find(folder, ids):
    """The phrase as it is tokenized after a space, which is all that this way can find."""
    import numpy as np

    pattern, found, start = np.array(ids, np.uint16).tobytes(), [], time.process_time()
    for path in sorted(Path(folder).glob("*.bin")):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as tokens:
            at = -1
            while (at := tokens.find(pattern, at + 1)) >= 0:
                found.append(at // 2)
    seconds = time.process_time() - start
    ends = np.flatnonzero(np.fromfile(path, np.uint16) == EOS)  # a planted corpus is one shard
    return {"seconds": seconds, "found": ends.searchsorted(found).tolist()}


def python_re(path):
    pattern, start = re.compile(EMAIL), time.process_time()
    spans = sum(len([found.span() for found in pattern.finditer(text)]) for text in _texts(path))
    return {"seconds": time.process_time() - start, "spans": spans}


def datatrove_signatures(path, folder):
    """The first of its four stages, with its defaults. Returns the documents, and the CPU seconds."""
    import xxhash
    from datatrove.data import Document
    from datatrove.pipeline.dedup import minhash

    shutil.rmtree(folder, ignore_errors=True)
    documents = [Document(text, str(number)) for number, text in enumerate(_texts(path))]
    signing = minhash.MinhashDedupSignature(f"{folder}/signatures")
    signing._hash_func = lambda text: xxhash.xxh64_intdigest(text.encode())  # its own gives xxhash text, now refused
    signing.get_shingles("so that loading its word tokenizer is not timed")
    start = time.process_time()
    signing.run(documents)
    return documents, time.process_time() - start


def datatrove(path, folder):
    from datatrove.pipeline.dedup import minhash

    documents, seconds = datatrove_signatures(path, folder)
    count = minhash.MinhashConfig().num_buckets
    for rank in range(count):
        minhash.MinhashDedupBuckets(f"{folder}/signatures", f"{folder}/buckets").run(None, rank, count)
    minhash.MinhashDedupCluster(f"{folder}/buckets", f"{folder}/removed").run()
    kept = {int(document.id) for document in minhash.MinhashDedupFilter(f"{folder}/removed").run(documents)}
    # It may keep any document of a cluster, so a page that goes counts for the first of its variants that stays.
    gone = set(range(len(documents))) - kept
    stand_ins = {min({page + CASES, page + 2 * CASES} & kept) for page in gone if page < CASES}
    return {"seconds": seconds, "found": [number for number in gone | stand_ins if number >= CASES]}


def rensa(path):
    """Signatures of word 5-grams are timed. Its own index and estimate then say which documents are copies."""
    from rensa import RMinHash, RMinHashLSH

    signatures, start = [], time.process_time()
    for text in _texts(path):
        words = text.split()
        signatures.append(RMinHash(128, 0))
        signatures[-1].update(list(map(" ".join, zip(*(words[skip:] for skip in range(5)), strict=False))))
    seconds, index, found = time.process_time() - start, RMinHashLSH(0.8, 128, 16), []
    for number, signature in enumerate(signatures):
        if any(index.is_similar(signature, signatures[other]) for other in index.query(signature)):
            found.append(number)
        else:
            index.insert(number, signature)
    return {"seconds": seconds, "found": found}


def decon(texts, evals, reports):
    import decon

    shutil.rmtree(reports, ignore_errors=True)
    decon.detect(decon.Config(texts, evals, reports, worker_threads=1))
    lines = [line for path in Path(reports).rglob("*.jsonl") for line in path.read_text().splitlines()]
    return {"found": [json.loads(line)["training_line"] for line in lines]}


def _quality(run, first=0):
    """`first` is the number of the first planted case."""
    found = {number - first for number in run.extra["found"]}
    hits = len(found & set(range(CASES)))
    return f"recall {hits / CASES:.1%}, {len(found) - hits} false of {CASES}"


def _rate(path, seconds):
    return path.stat().st_size / 1e6 / seconds


class _Suite:
    def __init__(self, bench):
        self.bench, self.scratch, self.corpus = bench, bench.scratch, bench.corpus / "mixed.jsonl"
        self.data = self.scratch / "data"
        self.ids = measure_function(plant, bench.corpus, self.scratch).extra["ids"]

    def ours(self, command, data, *arguments):
        shutil.rmtree(self.scratch / "out", ignore_errors=True)
        return measure(TOKENLOOM, command, data, *arguments, "--out", self.scratch / "out")

    def planted(self, command, name, *arguments):
        self.ours(command, self.scratch / f"{name}-data", *arguments)
        return measure_function(documents_in, self.scratch / "out")

    def prepare(self):
        shutil.rmtree(self.data, ignore_errors=True)
        return measure(TOKENLOOM, "prepare", self.corpus, "--tokenizer", GPT2, "--out", self.data)

    def exact_duplicates(self):
        prepare, ours = self.bench.medians(self.prepare, lambda: self.ours("duplicates", self.data, "--exact"))
        figures = f"{ours.cpu_seconds:.1f} s", f"`prepare`: {prepare.cpu_seconds:.1f} s"
        return [Row("`duplicates --exact`", *figures, prepare.cpu_seconds / ours.cpu_seconds, 2, ours.peak_mb)]

    def find(self):
        ours, start_up, peer = self.bench.medians(
            lambda: self.ours("find", self.data, PHRASE),
            lambda: self.ours("find", self.scratch / "phrases-data", PHRASE),
            lambda: measure_function(mmap_find, self.data, self.ids),
        )
        our_cases = self.planted("find", "phrases", PHRASE)
        its_cases = measure_function(mmap_find, self.scratch / "phrases-data", self.ids)
        seconds = ours.cpu_seconds - start_up.cpu_seconds
        return [
            Row(
                "`find`, six words",
                f"{seconds:.2f} s and {start_up.cpu_seconds:.2f} s to start; {_quality(our_cases)}",
                f"`mmap.find`: {peer.seconds:.2f} s; {_quality(its_cases)}",
                speedup=peer.seconds / seconds,
                target=1 / 3,
                peak_mb=ours.peak_mb,
            )
        ]

    def regex(self):
        head = self.bench.head("mixed.jsonl", PEER_BYTES)
        ours, peer = self.bench.medians(
            lambda: self.ours("find", self.data, "--regex", EMAIL), lambda: measure_function(python_re, head)
        )
        rate, its_rate = _rate(self.corpus, ours.cpu_seconds), _rate(head, peer.seconds)
        figures = f"{rate:.0f} MB/s", f"`re` on the JSON Lines: {its_rate:.1f} MB/s"
        return [Row("`find --regex`, e-mail addresses", *figures, rate / its_rate, 60 / its_rate, ours.peak_mb)]

    def many_items(self):
        items = self.bench.head("mixed.jsonl", MANY_ITEMS_BYTES)
        ours = self.ours("leaks", self.scratch / "leaks-data", "--against", items)
        work = f"`leaks`, {items.stat().st_size / 1e6:.0f} MB of the corpus as items"
        return [Row(work, f"{ours.cpu_seconds:.1f} s", "", peak_mb=ours.peak_mb, note="target: under 1,500 MB")]

    def duplicates(self):
        head, copies = self.bench.head("mixed.jsonl", PEER_BYTES), self.scratch / "copies.jsonl"
        ours, fast = self.bench.medians(
            lambda: self.ours("duplicates", self.data), lambda: measure_function(rensa, head)
        )
        slow = measure_function(datatrove, copies, self.scratch / "datatrove")
        rate, quality = _rate(self.corpus, ours.cpu_seconds), _quality(self.planted("duplicates", "copies"), CASES)
        fast_rate = _rate(head, fast.seconds)
        peers = [
            ("rensa", fast_rate, measure_function(rensa, copies), max(2, DUPLICATES_RATE / fast_rate)),
            ("datatrove", _rate(copies, slow.seconds), slow, 100),
        ]
        return [
            Row(
                "`duplicates`, all stages",
                f"{rate:.0f} MB/s; {quality}",
                f"{name}, signatures alone: {its_rate:.3g} MB/s; {_quality(cases, CASES)}",
                speedup=rate / its_rate,
                target=target,
                peak_mb=ours.peak_mb,
                chart="near duplicates vs rensa" if name == "rensa" else None,
            )
            for name, its_rate, cases, target in peers
        ]

    def leaks(self):
        evals, texts = self.scratch / "evals", self.scratch / "texts"
        against = "--against", evals / "items.jsonl", "--fields", "question"
        texts.mkdir()
        head = self.bench.head("mixed.jsonl", PEER_BYTES).rename(texts / "head.jsonl")
        (ours,) = self.bench.medians(lambda: self.ours("leaks", self.data, *against))
        its_cases, peer = (
            measure_function(decon, folder, evals, self.scratch / "reports", python=DECON_PYTHON)
            for folder in (self.scratch / "leaks", texts)
        )
        # Its run on the planted cases is nearly all indexing, which is left out of its rate.
        rate, its_rate = _rate(self.corpus, ours.cpu_seconds), _rate(head, peer.cpu_seconds - its_cases.cpu_seconds)
        return [
            Row(
                f"`leaks`, {ITEMS:,} items of {ITEM_WORDS} words",
                f"{rate:.0f} MB/s; {_quality(self.planted('leaks', 'leaks', *against))}",
                f"decon, scan alone: {its_rate:.1f} MB/s; {_quality(its_cases)}",
                speedup=rate / its_rate,
                target=max(10, 110 / its_rate),
                peak_mb=ours.peak_mb,
                chart="leaks vs decon",
            )
        ]


def run(bench: Bench) -> list[Row]:
    suite = _Suite(bench)
    exact = suite.exact_duplicates()  # it prepares the corpus for the others
    return [*suite.find(), *suite.regex(), *exact, *suite.duplicates(), *suite.leaks(), *suite.many_items()]
