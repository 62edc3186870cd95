"""A file of prose to ids, flipped and shuffled, beside flair's `TextDataset` (which runs in its own venv)."""

import re
import time
from pathlib import Path

from benchmarks.harness import ROOT, Bench, Row, measure_function

FLAIR_PYTHON = ROOT / ".venv-flair/bin/python"
SIZE = 20_000_000


def _memory_mb(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def _timed(dataset_type: type, path: str, dictionary: object, split_on_char: bool) -> dict:
    """Both libraries flip and shuffle by default. Memory is counted from after the imports and the dictionary."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = _memory_mb("VmRSS"), time.perf_counter()
    ids = dataset_type(path, dictionary, split_on_char=split_on_char)[0]
    return {"seconds": time.perf_counter() - start, "added_mb": _memory_mb("VmHWM") - before, "ids": len(ids)}


def ours(path: str, dictionary: str, split_on_char: bool) -> dict:
    import tokenloom as tl

    return _timed(tl.TextDataset, path, tl.Vocabulary.load(dictionary), split_on_char)


def peer(path: str, dictionary: str, split_on_char: bool) -> dict:
    from flair.data import Dictionary
    from flair.trainers.language_model_trainer import TextDataset

    return _timed(TextDataset, path, Dictionary.load_from_file(dictionary), split_on_char)


def build(path: str, dictionary: str, split_on_char: bool) -> None:
    import tokenloom as tl

    tl.vocab(path, dictionary, split_on_char=split_on_char)


def _row(bench: Bench, small: Path, large: Path, split_on_char: bool) -> Row:
    level = "characters" if split_on_char else "words"
    dictionary = bench.scratch / f"{level}.pkl"
    measure_function(build, small, dictionary, split_on_char)
    mine, theirs = bench.medians(
        lambda: measure_function(ours, small, dictionary, split_on_char),
        lambda: measure_function(peer, small, dictionary, split_on_char, python=FLAIR_PYTHON),
    )
    if abs(mine.extra["ids"] / theirs.extra["ids"] - 1) > 1e-3:  # only flips such as ß to SS may tell them apart
        raise RuntimeError(f"{level}: {mine.extra['ids']:,} ids, but flair has {theirs.extra['ids']:,}")
    (tenfold,) = bench.medians(lambda: measure_function(ours, large, dictionary, split_on_char))
    added = mine.extra["added_mb"]
    return Row(
        f"{SIZE // 10**6} MB of prose to ids of {level}, flipped and shuffled",
        f"{mine.seconds:.2f} s",
        f"flair: {theirs.seconds:.1f} s, {theirs.extra['added_mb']:.0f} MB beyond the imports",
        speedup=theirs.seconds / mine.seconds,
        target=25 if split_on_char else None,
        peak_mb=mine.peak_mb,
        note=f"{added:.0f} MB beyond the imports, {added * 1e6 / SIZE:.1f} times the file"
        + " (target: at most 6)" * split_on_char
        + f"; 10 times the text takes {tenfold.seconds / mine.seconds:.1f} times as long"
        f" and {tenfold.extra['added_mb'] / added:.1f} times the memory",
        chart="character ids vs flair" if split_on_char else None,
    )


def run(bench: Bench) -> list[Row]:
    small, large = bench.head("prose.txt", SIZE), bench.scratch / "tenfold.txt"
    # The corpus has too little prose. Repeating it flatters nothing, as no lookup is remembered from block to block.
    with large.open("wb") as file:
        file.writelines([small.read_bytes()] * 10)
    return [_row(bench, small, large, split_on_char) for split_on_char in (True, False)]
