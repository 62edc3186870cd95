"""Small data for tests. The `bytes` tokenizer makes the right ids plain to see."""

import json
import random
from pathlib import Path

import pytest

import tokenloom as tl

EOS = 256


def mostly_slow(cases):
    """Cases that take a second each. CI runs the first and every third after it, and `make test-slow` the others."""
    return [
        pytest.param(*(case if isinstance(case, tuple) else [case]), marks=[pytest.mark.slow] if number % 3 else [])
        for number, case in enumerate(cases)
    ]


def write_jsonl(path, records):
    """A string stands for a record with that text."""
    lines = [json.dumps({"text": each} if isinstance(each, str) else each, ensure_ascii=False) for each in records]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(line + "\n" for line in lines), "utf-8")
    return path


def some_texts(count, seed=0, longest=60, tag=""):
    """All different, of random lengths."""
    rng = random.Random(seed)
    return [f"{tag}{n}:" + "".join(rng.choices("abcdefg é\n", k=rng.randrange(longest))) for n in range(count)]


def prepared(folder, texts, **options):
    """A prepared folder, made from `<folder>.jsonl`."""
    tl.prepare(write_jsonl(folder.with_suffix(".jsonl"), texts), folder, **{"tokenizer": "bytes"} | options)
    return folder


def documents_of(dataset):
    return [dataset.document(index).tolist() for index in range(dataset.num_documents)]


def texts_of(path, **options):
    """The documents of a dataset made with the `bytes` tokenizer."""
    return [bytes(ids[:-1]).decode() for ids in documents_of(tl.load(path, **options))]


def stream_of(texts):
    return [token for text in texts for token in (*text.encode(), EOS)]


def contents(folder):
    """Every visible file's bytes, by name."""
    return {path.name: path.read_bytes() for path in sorted(Path(folder).iterdir()) if path.is_file()}
