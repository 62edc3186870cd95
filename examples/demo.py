"""The tutorial in brief: tokenize Python's language reference once, then deduplicate, train, and take a text out."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import tokenloom as tl

SEQ_LEN, BATCH_SIZE, STEPS_TAKEN = 128, 8, 40
PHRASE = "Private name mangling"

folder = Path("data/demo")
shutil.rmtree(folder, ignore_errors=True)
folder.mkdir(parents=True)
source = folder / "python-reference.jsonl"
sections = [{"text": text, "topic": topic} for topic, page in topics.items() for text in page.split("\n\n\n")]
source.write_text("".join(json.dumps(section) + "\n" for section in sections))

try:
    summary = tl.prepare(source, folder / "shards", tokenizer="openai-community/gpt2", keep="topic")
except tl.TokenloomError as error:
    print(f"{error}\nFalling back to the built-in bytes tokenizer.\n")
    summary = tl.prepare(source, folder / "shards", tokenizer="bytes", keep="topic")
print(f"1. Prepared {summary.documents} documents, {summary.tokens:,} tokens, in {folder / 'shards'}.")

copies = tl.duplicates(folder / "shards")
good = tl.select(folder / "shards", folder / "good", where="num_tokens >= 50", without=[copies])
print(f"2. Selected {good.num_documents}, in place: all but {copies.num_documents} near copies and the shortest.")

samples = good.samples(SEQ_LEN, seed=0, num_samples=500 * BATCH_SIZE)
loader = tl.Loader(samples, BATCH_SIZE)
for batch in loader:
    if batch.step + 1 == STEPS_TAKEN:
        break
piece = samples.locate(0)[0]
print(f"3. Took {STEPS_TAKEN} steps. The first sample is from line {piece.row}, on {piece.columns['topic']}:\n")
print(good.decode(samples[0]), end="\n\n")

hits = tl.find(good, PHRASE)
documents = hits.table()["parent_document"].to_pylist()
steps = sorted({index // BATCH_SIZE for document in documents for index in samples.indices_of(document)})
print(f'4. Documents that hold "{PHRASE}": {len(documents)}. They are in steps {", ".join(map(str, steps))}.')

stage = {"from_tokens": STEPS_TAKEN * BATCH_SIZE * SEQ_LEN, "exclude": [hits]}
steered = tl.load({"type": "concatenated", "datasets": [good], "stages": [stage]})
resumed = tl.Loader(steered.samples(SEQ_LEN, seed=0, num_samples=len(samples)), BATCH_SIZE)
resumed.load_state_dict(loader.state_dict())
masked = [batch.step for batch in resumed if (batch.targets == -100).any()]
print(f"5. Resumed with those shut out. They are now masked in steps {', '.join(map(str, masked))}.")
