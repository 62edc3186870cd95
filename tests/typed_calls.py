"""Only mypy reads this file. It fails on an ignore that is not needed, so it must refuse each of the wrong calls."""

import tokenloom as tl

dataset: tl.Dataset = tl.select(tl.load("data", split="test"), "out", where="score > 3")
samples: tl.Samples = dataset.samples(2048, packing="best_fit")
tl.leaks(dataset, "items.csv", column_names=["question"], workers=2)

tl.prepare("a.jsonl", "out", text_feild="content")  # type: ignore[call-arg]
tl.convert(dataset)  # type: ignore[call-arg]
tl.duplicates(dataset, workers="all")  # type: ignore[arg-type]
tl.info(3)  # type: ignore[arg-type]
dataset.samples(2048, max_seq_len="long")  # type: ignore[arg-type]
tl.TextDataset("corpus", "vocab.json", encoding=8)  # type: ignore[arg-type]
