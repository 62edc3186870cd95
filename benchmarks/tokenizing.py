"""`tokenloom prepare` with other tokenizers, beside tokenizers 1.0 alone on text that is already in memory."""

import functools
import json
import sys
import time
from pathlib import Path

from benchmarks.harness import ROOT, Bench, Row, measure_function
from benchmarks.preparing import on_version_1, prepare, tokenizer_file

_TRAINING_BYTES = 10_000_000
_BATCH = 2000
_TARGETS = {"SmolLM2": 1.0, "WordPiece (BERT)": 0.95, "Unigram (T5)": 0.95}  # any other: 0.9, from a single run


def _texts(path: str) -> list[str]:
    return [json.loads(line)["text"] for line in Path(path).read_bytes().splitlines()]


def bare_tokenizers(definition: str, source: str) -> dict:
    import numpy as np
    from tokenizers import Tokenizer

    tokenizer, texts = Tokenizer.from_file(definition).compile(), _texts(source)
    start = time.perf_counter()
    for first in range(0, len(texts), _BATCH):
        for encoding in tokenizer.encode_batch(texts[first : first + _BATCH], add_special_tokens=False):
            np.from_dlpack(encoding.ids_dlpack)
    return {"seconds": time.perf_counter() - start}


def train(family: str, source: str, out: str) -> None:
    """The real files of these families are gated, so each pipeline gets a vocabulary trained on the corpus."""
    sys.path.insert(0, str(ROOT / "tests"))
    import families

    Path(out).mkdir()
    families.train(family, _texts(source), 32_000).save(f"{out}/tokenizer.json")
    Path(out, "tokenizer_config.json").write_text('{"eos_token": "</s>"}')


def run(bench: Bench) -> list[Row]:
    whole, tenth = bench.corpus / "mixed.jsonl", bench.corpus / "small.jsonl"
    sample = bench.head("mixed.jsonl", _TRAINING_BYTES)
    cases: list[tuple[str, object, Path]] = [("SmolLM2", "HuggingFaceTB/SmolLM2-135M-Instruct", whole)]
    for name, family in [("Llama 3", "llama3"), ("Qwen", "qwen2"), ("Llama 2", "llama2"), ("Gemma", "gemma")]:
        measure_function(train, family, sample, bench.scratch / family)
        cases.append((f"a {name} style pipeline", bench.scratch / family, whole))
    (bench.scratch / "bert").mkdir()
    (bench.scratch / "bert/tokenizer.json").symlink_to(tokenizer_file("google-bert/bert-base-uncased"))
    (bench.scratch / "bert/tokenizer_config.json").write_text('{"eos_token": "[SEP]"}')
    third = bench.head("mixed.jsonl", whole.stat().st_size // 3)
    cases += [("WordPiece (BERT)", bench.scratch / "bert", third), ("Unigram (T5)", "google-t5/t5-small", tenth)]
    rows = []
    for name, tokenizer, source in cases:
        definition = tokenizer / "tokenizer.json" if isinstance(tokenizer, Path) else tokenizer_file(tokenizer)
        prepare(bench, sample, tokenizer, on_version_1())  # so that it has been used before
        peer, ours = bench.medians(
            functools.partial(measure_function, bare_tokenizers, definition, tenth, env=on_version_1()),
            functools.partial(prepare, bench, source, tokenizer, on_version_1()),
            repeats=None if name in _TARGETS else 1,
        )
        rate, peer_rate = source.stat().st_size / ours.seconds / 1e6, tenth.stat().st_size / peer.seconds / 1e6
        figures = f"{rate:.3g} MB/s", f"tokenizers 1.0 alone: {peer_rate:.3g} MB/s", rate / peer_rate
        rows.append(Row(f"`prepare` with {name}", *figures, _TARGETS.get(name, 0.9), ours.peak_mb))
    return rows
