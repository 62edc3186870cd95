"""Learned scores as whole processes, in CPU seconds: beside fastText for speed, and for quality on three real tasks.

fortunes   Debian's fortunes: on computers and science, or not
kernel     Linux's documentation: for users, or for its developers
handbook   paragraphs of Debian's handbook: Spanish, or Catalan, Portuguese or Italian
"""

import html
import itertools
import json
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, Run, measure, measure_function

_PACKAGES = ["fortunes", "fortunes-min", "linux-doc-6.1", "debian-handbook"]
_TECHNICAL = {"computers", "debian", "linux", "linuxcookie", "perl", "science"}
_FOR_USERS = {"admin-guide", "userspace-api"}
_TEST_SHARE = 0.3
# For quality, the better of these on each task's test documents counts. For speed it is set up as DCLM's filter is.
_FASTTEXT_FOR_QUALITY = [{"epoch": 25, "lr": 1.0, "dim": 16, "wordNgrams": ngrams} for ngrams in (1, 2)]
_FASTTEXT_FOR_SPEED = {"epoch": 1, "wordNgrams": 2}

Labelled = Iterator[tuple[str, bool]]


def _fortunes(root: Path) -> Labelled:
    for path in sorted(root.glob("usr/share/games/fortunes/*")):
        if not path.suffix:
            yield from ((text, path.name in _TECHNICAL) for text in path.read_text("utf-8", "replace").split("\n%\n"))


def _kernel(root: Path) -> Labelled:
    sources = root / "usr/share/doc/linux-doc-6.1/html/_sources"
    for path in sorted(sources.rglob("*.txt")):
        if (part := path.relative_to(sources).parts[0]) != "translations":
            yield path.read_text("utf-8", "replace"), part in _FOR_USERS


def _handbook(root: Path) -> Labelled:
    def paragraphs(language: str) -> Iterator[str]:
        for path in sorted(root.glob(f"usr/share/doc/debian-handbook/html/{language}/*.html")):
            for paragraph in re.findall(r'<div class="para">(.*?)</div>', path.read_text("utf-8"), re.DOTALL):
                yield " ".join(html.unescape(re.sub("<[^>]+>", "", paragraph)).split())

    untranslated = set(paragraphs("en-US"))
    for language in ["es-ES", "ca-ES", "pt-BR", "it-IT"]:
        yield from ((text, language == "es-ES") for text in paragraphs(language) if text not in untranslated)


TASKS = {"fortunes": _fortunes, "kernel": _kernel, "handbook": _handbook}


def write_tasks(folder: str) -> None:
    """For each task, a folder with good.jsonl and bad.jsonl to learn from, and test.jsonl. No text is there twice."""
    with tempfile.TemporaryDirectory() as name:
        root, built = Path(name), Path(f"{folder}-partial")
        subprocess.run(["apt-get", "download", "-qq", *_PACKAGES], cwd=root, check=True)
        for archive in root.glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", archive, root], check=True)
        for task, read in TASKS.items():
            rng, lines = random.Random(0), {"good": [], "bad": [], "test": []}
            for text, label in dict(read(root)).items():
                if text.strip():
                    file = "test" if rng.random() < _TEST_SHARE else "good" if label else "bad"
                    lines[file].append(json.dumps({"text": text, "label": label}) + "\n")
            (built / task).mkdir(parents=True, exist_ok=True)
            for file, content in lines.items():
                (built / task / f"{file}.jsonl").write_text("".join(content))
    built.rename(folder)


def _records(path: str) -> Iterator[dict]:
    with open(path, "rb") as lines:
        yield from map(json.loads, lines)


def _words(text: str) -> str:
    """In lower case and with punctuation set apart, as fastText's manual advises."""
    return " ".join(re.findall(r"\w+|\S", text.lower()))


def _train_fasttext(task: str, scratch: str, settings: dict) -> object:
    import fasttext

    records = ((name, record) for name in ("good", "bad") for record in _records(f"{task}/{name}.jsonl"))
    lines = [f"__label__{name} {_words(record['text'])}\n" for name, record in records]
    random.Random(0).shuffle(lines)
    Path(f"{scratch}/fasttext.txt").write_text("".join(lines), "utf-8")
    return fasttext.train_supervised(f"{scratch}/fasttext.txt", thread=1, verbose=0, **settings)


def _auc(task: str, scores: list[float]) -> float:
    from sklearn.metrics import roc_auc_score

    return roc_auc_score([record["label"] for record in _records(f"{task}/test.jsonl")], scores)


def fasttext_auc(task: str, scratch: str) -> dict:
    texts, aucs = [_words(record["text"]) for record in _records(f"{task}/test.jsonl")], []
    for settings in _FASTTEXT_FOR_QUALITY:
        answers = zip(*_train_fasttext(task, scratch, settings).predict(texts, k=2), strict=True)
        aucs.append(_auc(task, [chances[labels.index("__label__good")] for labels, chances in answers]))
    return {"auc": max(aucs)}


def our_auc(task: str, scratch: str) -> dict:
    """It leaves the model in a folder that is named after the task."""
    import tokenloom as tl

    out = f"{scratch}/{Path(task).name}"
    tl.prepare(f"{task}/test.jsonl", f"{out}-test", tokenizer=GPT2)
    scored = tl.score(f"{out}-test", out=out, like=f"{task}/good.jsonl", unlike=f"{task}/bad.jsonl")
    return {"auc": _auc(task, scored.table(["score"])["score"].to_pylist())}


def save_fasttext(task: str, scratch: str) -> None:
    _train_fasttext(task, scratch, _FASTTEXT_FOR_SPEED).save_model(f"{scratch}/fasttext.bin")


def fasttext_predict(path: str, scratch: str) -> dict:
    """On the text as it is, which spares fastText the time of `_words`. Loading its large model is not counted."""
    import fasttext

    model = fasttext.load_model(f"{scratch}/fasttext.bin")
    start, records = time.process_time(), _records(path)
    while texts := [record["text"].replace("\n", " ") for record in itertools.islice(records, 1000)]:
        model.predict(texts)
    return {"seconds": time.process_time() - start}


def write_prose(source: str, path: str, size: int) -> None:
    """The corpus's prose, up to about `size` bytes."""
    with open(source, "rb") as lines, open(path, "wb") as prose:
        for line in lines:
            if b'"source": "prose"' in line[:50] and prose.tell() < size:
                prose.write(line)


def _quality(bench: Bench, task: Path, env: dict) -> Row:
    ours, peer = (measure_function(each, task, bench.scratch, env=env).extra["auc"] for each in (our_auc, fasttext_auc))
    note = f"target: at most 0.01 below: {'met' if ours >= peer - 0.01 else 'MISSED'}"
    return Row(f"AUC on the task *{task.name}*", f"{ours:.3f}", f"fastText: {peer:.3f}", note=note)


def run(bench: Bench) -> list[Row]:
    tasks, scratch = bench.corpus / "tasks", bench.scratch
    mixed, small = bench.corpus / "mixed.jsonl", bench.corpus / "small.jsonl"
    data, prose = scratch / "data", scratch / "prose.jsonl"
    env = {"TOKENLOOM_CACHE": str(scratch / "cache")}
    if not tasks.exists():
        measure_function(write_tasks, tasks)
    qualities = [_quality(bench, tasks / task, env) for task in TASKS]

    def score(*flags: object) -> Run:
        shutil.rmtree(scratch / "cache", ignore_errors=True)  # so that the examples are tokenized each time
        return measure(TOKENLOOM, "score", data, "--out", scratch / "out", "--overwrite", *flags, env=env)

    measure(TOKENLOOM, "prepare", mixed, "--out", data, "--tokenizer", GPT2)
    measure_function(write_prose, mixed, prose, 10**8)
    measure_function(save_fasttext, tasks / "kernel", scratch)
    applying, learning = bench.medians(lambda: score("--model", scratch / "kernel"), lambda: score("--like", prose))
    applied, learned = (mixed.stat().st_size / 1e6 / each.cpu_seconds for each in (applying, learning))
    # All of the corpus would take it over a minute.
    peer = small.stat().st_size / 1e6 / measure_function(fasttext_predict, small, scratch).seconds
    figures = f"{applied:.0f} MB/s", f"fastText's `predict`, on a tenth: {peer:.0f} MB/s"
    work = f"`score --like` with {prose.stat().st_size / 1e6:.0f} MB of raw examples, learning included"
    note = f"target 60 MB/s under 2,000 MB: {'met' if learned >= 60 and learning.peak_mb < 2000 else 'MISSED'}"
    return [
        Row("`score --model`", *figures, applied / peer, 10, applying.peak_mb, chart="score vs fastText"),
        Row(work, f"{learned:.0f} MB/s", "", peak_mb=learning.peak_mb, note=note),
        *qualities,
    ]
