"""The chain of `examples/curate.py`, from raw files to tokens, beside the fastest peer for each step and datatrove.

Ours are whole commands on the whole corpus. The peers run on a slice, and their time and disk are scaled up to the
corpus. Each also runs on a few documents, and that time is taken off, so that its start-up does not count.
"""

import itertools
import re
import shutil
import time
from pathlib import Path

import orjson

from benchmarks import curating, learning, passages, rebuilding
from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, measure, measure_function
from benchmarks.preparing import tokenizer_file

KEEP, KEEP_INSTEAD = 0.7, 0.8
PEER_BYTES = 50_000_000
FEW = slice(1000, 1010)  # documents past those that the benchmark's items are taken from
MINHASH_BYTES = 1_500_000  # datatrove's would take minutes on the slice
DECON_ITEMS = 1000  # to index all would take longer than its scan, and leave too much noise when taken off
EXAMPLE_BYTES = 2_000_000
CPU_TARGET, DISK_TARGET = 30, 10

# Each step's name, and its fastest peer.
STEPS = {
    "tokenize": ("Tokenize", "gigatoken"),
    "score": ("Score", "fastText"),
    "best": ("Keep the best share", "a script"),
    "copies": ("Find near copies", "rensa"),
    "leaks": ("Find leaks", "decon"),
    "unique": ("Drop both", "a script"),
    "repeats": ("Find repeated passages", "dolma"),
    "clean": ("Cut those, and replace e-mail addresses", "a script"),
}


def _read(path):
    with open(path, "rb") as lines:
        yield from map(orjson.loads, lines)


def _write(path, records):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        file.writelines(orjson.dumps(record) + b"\n" for record in records)


def _megabytes(folder, pattern="*"):
    return sum(path.stat().st_size for path in folder.rglob(pattern) if path.is_file()) / 1e6


def write_inputs(corpus, others, scratch):
    """The wanted examples, fastText's model of them, and the benchmark's items in the form that decon reads."""
    scratch = Path(scratch)
    learning.write_prose(corpus, scratch / "good.jsonl", EXAMPLE_BYTES)
    shutil.copy(others, scratch / "bad.jsonl")
    learning.save_fasttext(scratch, scratch)
    rebuilding.write_items(Path(corpus), scratch / "items.jsonl")
    fixed, items = {"eval_key": "items", "split": "test"}, enumerate(_read(scratch / "items.jsonl"))
    records = (fixed | {"eval_instance_index": n, "doc_id": n + 1, "question": item["text"]} for n, item in items)
    _write(scratch / "evals/items.jsonl", itertools.islice(records, DECON_ITEMS))


def score_with_fasttext(raw, model, out):
    import fasttext

    model = fasttext.load_model(model)
    start = time.process_time()
    texts = [record["text"].replace("\n", " ") for record in _read(raw)]
    answers = zip(texts, *model.predict(texts, k=2), strict=True)
    _write(out, ([float(chances[labels.index("__label__good")]), len(text)] for text, labels, chances in answers))
    return {"seconds": time.process_time() - start}


def keep_the_best(raw, scores, keep, folder):
    scores = list(_read(scores))
    room, kept = keep * sum(length for _, length in scores), set()
    for number in sorted(range(len(scores)), key=scores.__getitem__, reverse=True):
        if (room := room - scores[number][1]) >= 0:
            kept.add(number)
    Path(folder, "best").mkdir(parents=True)
    with open(raw, "rb") as lines, open(f"{folder}/best/all.jsonl", "wb") as best:
        best.writelines(line for number, line in enumerate(lines) if number in kept)


def drop(folder, numbers):
    numbers, records = set(numbers), enumerate(_read(f"{folder}/best/all.jsonl"))
    kept = ({"id": str(number), "text": record["text"]} for number, record in records if number not in numbers)
    _write(f"{folder}/documents/all.jsonl", kept)


def cut_and_replace(folder, with_datatrove):
    if with_datatrove:
        from datatrove.pipeline.formatters import PIIFormatter

        replace = PIIFormatter(remove_ips=False, email_replacement="<EMAIL>").format
    else:

        def replace(text):
            return re.sub(curating.EMAIL, "<EMAIL>", text) if "@" in text else text

    def edited(document, found):
        bounds = [0, *(bound for span in found["attributes"].get("repeats", []) for bound in span[:2]), None]
        kept = (document["text"][begin:end] for begin, end in zip(bounds[::2], bounds[1::2], strict=True))
        return {"text": replace("".join(kept))}

    documents, found = _read(f"{folder}/documents/all.jsonl"), _read(f"{folder}/attributes/found/all.jsonl")
    _write(f"{folder}/clean/all.jsonl", map(edited, documents, found))


def tokenize_with_gigatoken(folder, definition):
    import gigatoken

    tokenizer = gigatoken.Tokenizer(definition)
    _write(f"{folder}-warm-up.jsonl", [{"text": "Its first call builds tables, which is not timed."}])
    tokenizer.encode_files(gigatoken.JsonlFileSource([f"{folder}-warm-up.jsonl"]))
    start = time.process_time()
    tokenizer.encode_files(gigatoken.JsonlFileSource([f"{folder}/clean/all.jsonl"]))
    return {"seconds": time.process_time() - start}


def tokenize_with_datatrove(folder, definition):
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    writer = DocumentTokenizer(f"{folder}/tokens", definition, eos_token="<|endoftext|>", shuffle_documents=False)
    writer.run(JsonlReader(f"{folder}/clean").run())


def sign_with_datatrove(folder):
    """The first of its four stages, on the first documents. The time is scaled up to all of them."""
    best, head = Path(folder, "best/all.jsonl"), Path(f"{folder}-head.jsonl")
    with best.open("rb") as lines:
        head.write_bytes(b"".join(lines.readlines(MINHASH_BYTES)))
    seconds = curating.datatrove_signatures(head, f"{folder}-signatures")[1]
    return {"seconds": seconds * best.stat().st_size / head.stat().st_size}


def peers_chain(raw, scores, keep, folder, evals):
    """The CPU seconds of each step after scoring: with the fastest peers, and of those in which datatrove is tried."""
    best, definition = folder / "best", tokenizer_file(GPT2)
    runs = {"best": measure_function(keep_the_best, raw, scores, keep, folder)}
    runs["copies"] = measure_function(curating.rensa, best / "all.jsonl")
    runs["leaks"] = measure_function(curating.decon, best, evals, folder / "reports", python=curating.DECON_PYTHON)
    runs["unique"] = measure_function(drop, folder, runs["copies"].extra["found"] + runs["leaks"].extra["found"])
    runs["repeats"] = measure_function(passages.dolma, folder, env={"AWS_EC2_METADATA_DISABLED": "true"})
    shutil.rmtree(folder / "work")  # its Bloom filter has a fixed size, which must not be scaled
    datatrove = {"clean": measure_function(cut_and_replace, folder, True).cpu_seconds}
    runs["clean"] = measure_function(cut_and_replace, folder, False)
    fastest = {step: run.cpu_seconds for step, run in runs.items()}
    fastest["tokenize"] = measure_function(tokenize_with_gigatoken, folder, definition).seconds
    datatrove["tokenize"] = measure_function(tokenize_with_datatrove, folder, definition).cpu_seconds
    return fastest, datatrove


def tokenloom(*words):
    return measure(TOKENLOOM, *words).cpu_seconds


def our_chain(scored, keep, folder, items, earlier=None):
    """The CPU seconds of each step after scoring. Scans reuse the work in `earlier`."""

    def step(name, *words):
        reuse = ["--reuse", earlier / name] if earlier and words[0] != "select" else []
        return tokenloom(*words, *reuse, "--out", folder / name)

    best, unique = folder / "best", folder / "unique"
    edits = "--cut", folder / "repeats", "--replace", f"{folder / 'emails'}=<EMAIL>"
    return {
        "best": step("best", "select", scored, "--where", f"percentile(score) >= {1 - keep:g}"),
        "copies": step("copies", "duplicates", best),
        "leaks": step("leaks", "leaks", best, "--against", items),
        "unique": step("unique", "select", best, "--without", folder / "copies", "--without", folder / "leaks"),
        "repeats": step("repeats", "duplicates", unique, "--passages"),
        "clean": step("emails", "find", unique, "--regex", curating.EMAIL) + step("clean", "select", unique, *edits),
    }


def _time_row(work, ours, peer, theirs, **others):
    return Row(work, f"{ours:.1f} CPU s", f"{peer}: {theirs:,.1f} CPU s", theirs / ours, **others)


def _total_rows(work, ours, fastest, datatrove, target=None):
    total = sum(ours.values())
    return [
        _time_row(work, total, "the fastest peers", sum(fastest.values()), target=target),
        _time_row(work, total, "with datatrove", sum((fastest | datatrove).values()), target=target),
    ]


def _disk_row(work, ours, kept_work, theirs, target=None):
    figures = f"{ours:,.0f} MB, of which {kept_work:,.0f} MB is kept work", f"{theirs:,.0f} MB"
    return Row(work, *figures, theirs / ours, target)


def run(bench: Bench) -> list[Row]:
    scratch, corpus, evals = bench.scratch, bench.corpus / "mixed.jsonl", bench.scratch / "evals"
    measure_function(write_inputs, corpus, bench.head("mixed.jsonl", EXAMPLE_BYTES), scratch)

    shards, scored, first, second = (scratch / name for name in ("shards", "scored", "first", "second"))
    ours = {"tokenize": tokenloom("prepare", corpus, "--tokenizer", GPT2, "--out", shards)}
    tokenloom("prepare", scratch / "good.jsonl", "--tokenizer", GPT2, "--out", scratch / "good")
    ours["score"] = tokenloom("score", shards, "--like", scratch / "good", "--out", scored)
    ours |= our_chain(scored, KEEP, first, scratch / "items.jsonl")
    ours_again = our_chain(scored, KEEP_INSTEAD, second, scratch / "items.jsonl", earlier=first)

    few, head = scratch / "few.jsonl", bench.head("mixed.jsonl", PEER_BYTES)
    _write(few, itertools.islice(_read(head), FEW.start, FEW.stop))
    scale, model = corpus.stat().st_size / head.stat().st_size, scratch / "fasttext.bin"
    _, scoring = (measure_function(score_with_fasttext, raw, model, f"{raw}.scores") for raw in (few, head))
    start_ups = peers_chain(few, f"{few}.scores", KEEP, scratch / "peers-few", evals)

    def peers(keep, folder):
        fastest, datatrove = (
            {step: scale * max(seconds - start_up[step], 0) for step, seconds in chain.items()}
            for chain, start_up in zip(peers_chain(head, f"{head}.scores", keep, folder, evals), start_ups, strict=True)
        )
        return fastest, datatrove | {"copies": scale * measure_function(sign_with_datatrove, folder).seconds}

    their_first, their_second = scratch / "peers-first", scratch / "peers-second"
    (fastest, datatrove), again = peers(KEEP, their_first), peers(KEEP_INSTEAD, their_second)
    fastest["score"] = scale * scoring.seconds

    written = _megabytes(scored) + _megabytes(first)
    kept_work = _megabytes(scored, "work-*/*") + _megabytes(first, "work-*/*")
    their_tokens, their_written = (scale * _megabytes(each) for each in (their_first / "tokens", their_first))
    return [
        *(_time_row(work, ours[step], peer, fastest[step]) for step, (work, peer) in STEPS.items()),
        *_total_rows("**The whole chain**", ours, fastest, datatrove, CPU_TARGET),
        _disk_row("Disk, beside the tokens", written, kept_work, their_written - their_tokens, DISK_TARGET),
        _disk_row("Disk, with the tokens", written + _megabytes(shards), kept_work, their_written),
        *_total_rows("**Another threshold**", ours_again, *again),
        _disk_row(
            "Disk for that", _megabytes(second), _megabytes(second, "work-*/*"), scale * _megabytes(their_second)
        ),
    ]
