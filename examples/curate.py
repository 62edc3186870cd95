"""Curate a corpus from raw files to training batches, and again when it has grown. No step copies a token.

    pip install ".[curate,learn]"
    python examples/curate.py old.jsonl new.jsonl --like wanted.jsonl --against test.jsonl --out data/mine
    python examples/curate.py --demo --out data/demo

Each step is also a command, which `tokenloom info OUT/first/clean` prints.
"""

import argparse
import inspect
import json
import statistics
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

import tokenloom as tl

EMAIL = r"[A-Za-z0-9._%+-]+@[A-Za-z0-9.-]+\.[A-Za-z]{2,}"


def curate(scored, benchmark, keep, folder):
    """The best share of the tokens, without copies, leaks, repeated passages and e-mail addresses."""
    best = tl.select(scored, folder / "best", where=f"percentile(score) >= {1 - keep:g}")
    copies = tl.duplicates(best, out=folder / "copies")
    leaked = tl.leaks(best, against=benchmark, out=folder / "leaked")
    unique = tl.select(best, folder / "unique", without=[copies, leaked])
    # Whole documents go first, so that the one copy of a passage that stays is in a document that stays.
    repeats = tl.duplicates(unique, passages=True, out=folder / "repeats")
    emails = tl.find(unique, regex=EMAIL, out=folder / "emails")
    return tl.select(unique, folder / "clean", cut=[repeats], replace=[(emails, "<EMAIL>")])


def show(step, dataset):
    print(f"{step:<42}{dataset.num_documents:>9,} documents {dataset.num_tokens:>13,} tokens", flush=True)


def main(old, new, like, against, out, tokenizer, keep):
    tl.prepare(old, out / "shards/old", tokenizer=tokenizer)
    scored = tl.score(out / "shards/old", like=like, out=out / "scored")
    show("Tokenized and scored", scored)
    show(f"The best {keep:.0%}, cleaned", curate(scored, against, keep, out / "first"))

    tl.prepare(new, out / "shards/new", tokenizer=tokenizer)
    tl.discover(out / "shards", out=out / "grown.yaml")
    show("The corpus has grown", tl.load(out / "grown.yaml"))
    clean = tl.rebuild(out / "first/clean", out / "second", on=out / "grown.yaml")
    show("The same steps, rebuilt on all of it", clean)

    samples = clean.samples(seq_len=64, seed=0)
    batch = next(iter(tl.Loader(samples, global_batch_size=8)))
    origin = samples.locate(0)[0]
    print(f"\nThe first batch begins with text from line {origin.row} of {origin.source}:\n")
    print(clean.decode(batch.input_ids[0]))

    tl.report(clean, out / "report.html")
    print(f"\nTo see what each step removed, open {out / 'report.html'}")


def write_demo_files(folder):
    """Python's library is the corpus, its language reference is the wanted kind, and some docstrings are the test."""
    library = Path(sysconfig.get_path("stdlib"))

    def modules(*patterns):
        return [path.read_text("utf-8") for pattern in patterns for path in sorted(library.glob(pattern))]

    files = {
        "old": modules("[a-s]*.py", "email/*.py", "encodings/*.py"),
        "new": modules("[t-z]*.py"),
        "like": [section for page in topics.values() for section in page.split("\n\n\n")],
        "against": [inspect.getdoc(each) for each in (statistics.median, statistics.variance, inspect.getsource)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, texts in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return {name: folder / f"{name}.jsonl" for name in files}


def demo_tokenizer(name, folder):
    """So that the demo also runs with no network."""
    try:
        tl.prepare(["A trial."], folder / "trial", tokenizer=name)
    except tl.TokenloomError as error:
        print(f"{error}\nFalling back to the built-in bytes tokenizer.\n")
        return "bytes"
    return name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("old", nargs="?", help="the corpus: a file, a folder or a glob")
    parser.add_argument("new", nargs="?", help="what is added to it later")
    parser.add_argument("--like", help="documents of the wanted kind, such as JSON Lines or a prepared folder")
    parser.add_argument("--against", help="a benchmark, whose items must not be trained on")
    parser.add_argument("--demo", action="store_true", help="take those four from Python's own library and manual")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help='"bytes" needs no download')
    parser.add_argument("--keep", type=float, default=0.7, help="the share of the tokens to keep by their score")
    options = vars(parser.parse_args())
    if options["out"].exists():
        parser.error(f"{options['out']} exists: give --out a new folder")
    if options.pop("demo"):
        options |= write_demo_files(options["out"] / "raw")
        options["tokenizer"] = demo_tokenizer(options["tokenizer"], options["out"])
    if None in options.values():
        parser.error("give old, new, --like and --against, or else --demo")
    try:
        main(**options)
    except tl.TokenloomError as error:
        raise SystemExit(f"Error: {error}") from None
