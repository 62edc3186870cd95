"""Prepare the language reference that ships with Python, and print one training sample of it."""

import json
from pathlib import Path
from pydoc_data.topics import topics

import tokenloom as tl

folder = Path("data/demo")
folder.mkdir(parents=True, exist_ok=True)
source = folder / "python-reference.jsonl"
source.write_text("".join(json.dumps({"text": text}) + "\n" for text in topics.values()))

try:
    summary = tl.prepare(source, folder / "shards", tokenizer="openai-community/gpt2", overwrite=True)
except tl.TokenloomError as error:
    print(f"{error}\nFalling back to the built-in bytes tokenizer.\n")
    summary = tl.prepare(source, folder / "shards", tokenizer="bytes", overwrite=True)
print(f"Prepared {summary.documents} documents, {summary.tokens:,} tokens, in {folder / 'shards'}")

dataset = tl.load(folder / "shards")
samples = dataset.samples(seq_len=128, seed=0)
print(f"Sample 0 of {len(samples):,}, from line {samples.locate(0)[0].row} of {source}:\n")
print(dataset.decode(samples[0]))
