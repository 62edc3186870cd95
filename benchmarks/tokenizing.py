"""`tokenloom prepare` with other tokenizers, beside `tokenizers` alone on text that is already in memory."""

import functools
import json
import sys
import time
from pathlib import Path

from benchmarks.harness import ROOT, Bench, Row, measure_function
from benchmarks.preparing import prepare, tokenizer_file

_REFERENCE_BYTES = 20_000_000


def _texts(path: str) -> list[str]:
    return [json.loads(line)["text"] for line in Path(path).read_bytes().splitlines()]


def bare_tokenizers(definition: str, source: str) -> dict:
    from tokenizers import Tokenizer

    tokenizer, texts = Tokenizer.from_file(definition), _texts(source)
    start = time.perf_counter()
    for first in range(0, len(texts), 1000):
        for encoding in tokenizer.encode_batch_fast(texts[first : first + 1000], add_special_tokens=False):
            _ = encoding.ids
    return {"seconds": time.perf_counter() - start}


def train(family: str, source: str, out: str) -> None:
    """The real files of these families are gated, so each pipeline gets a vocabulary trained on the corpus."""
    sys.path.insert(0, str(ROOT / "tests"))
    import families

    Path(out).mkdir()
    families.train(family, _texts(source), 32_000).save(f"{out}/tokenizer.json")
    Path(out, "tokenizer_config.json").write_text('{"eos_token": "</s>"}')


def run(bench: Bench) -> list[Row]:
    whole, sample = bench.corpus / "mixed.jsonl", bench.head("mixed.jsonl", _REFERENCE_BYTES)
    cases = [("Pythia", "EleutherAI/pythia-70m", whole, 30)]
    for name, family in [("Llama 3", "llama3"), ("Qwen", "qwen2"), ("Llama 2", "llama2")]:
        measure_function(train, family, sample, bench.scratch / family)
        cases.append((f"a {name} style pipeline", bench.scratch / family, whole, 30))
    cases.append(("SmolLM2", "HuggingFaceTB/SmolLM2-135M-Instruct", whole, 15))
    (bench.scratch / "bert").mkdir()
    (bench.scratch / "bert/tokenizer.json").symlink_to(tokenizer_file("google-bert/bert-base-uncased"))
    (bench.scratch / "bert/tokenizer_config.json").write_text('{"eos_token": "[SEP]"}')
    cases.append(("WordPiece (BERT)", bench.scratch / "bert", bench.corpus / "small.jsonl", 0.9))
    cases.append(("Unigram (T5)", "google-t5/t5-small", bench.corpus / "small.jsonl", 0.9))
    rows = []
    for name, tokenizer, source, target in cases:
        definition = tokenizer / "tokenizer.json" if isinstance(tokenizer, Path) else tokenizer_file(tokenizer)
        peers_source = sample if source == whole else source  # runs of equal length meet the same noise
        peer, ours = bench.medians(
            functools.partial(measure_function, bare_tokenizers, definition, peers_source),
            functools.partial(prepare, bench, source, tokenizer),
        )
        rate, peer_rate = source.stat().st_size / ours.seconds / 1e6, peers_source.stat().st_size / peer.seconds / 1e6
        figures = f"{rate:.3g} MB/s", f"tokenizers: {peer_rate:.1f} MB/s", rate / peer_rate, target, ours.peak_mb
        rows.append(Row(f"`prepare` with {name}", *figures))
    return rows
