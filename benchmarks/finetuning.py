"""Fine-tuning data, against batched `datasets.map` with `transformers`, per CPU second."""

import importlib.util
import itertools
import json
import random
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, Run, measure, measure_function

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZE = 100_000_000
PEER_SIZE = 10_000_000  # its rate does not depend on the size, and its start-up is not counted
PAIRS_REPEATED = 5
LONG_COMPLETION = 6_000_000
MESSAGES = ["--messages-field", "messages"]
PAIRS = ["--prompt-field", "prompt", "--completion-field", "completion"]


def passages(corpus: Path) -> Iterator[str]:
    """Real prose and code, in lengths of about 600 characters on average."""
    rng = random.Random(0)
    with (corpus / "mixed.jsonl").open(encoding="utf-8") as file:
        for text in (json.loads(line)["text"] for line in file):
            end = 0
            while (begin := end) < len(text):
                end = text.find(" ", begin + int(rng.lognormvariate(6.2, 0.8))) + 1 or len(text)
                if passage := text[begin:end].strip():
                    yield passage


def conversation(texts: Iterator[str], turns: int) -> dict:
    roles = itertools.islice(itertools.cycle(["user", "assistant"]), turns)
    return {"messages": [{"role": role, "content": next(texts)} for role in roles]}


def conversations(corpus: Path) -> Iterator[dict]:
    texts = passages(corpus)
    return (conversation(texts, turns) for turns in itertools.cycle([2, 4, 6]))


def pairs(corpus: Path) -> Iterator[dict]:
    texts = passages(corpus)
    return ({"prompt": prompt + "\n", "completion": next(texts)} for prompt in texts)


def write(path: Path, records: Iterator[dict], size: int) -> Path:
    with path.open("wb") as file:
        while file.tell() < size:
            file.write(json.dumps(next(records), ensure_ascii=False).encode() + b"\n")
    return path


def template_of_trl(name: str) -> Path:
    return Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"


def map_with_transformers(source: str, cache: str, name: str, template: str | None) -> dict:
    """Conversations go through `template`, which has generation tags, so that the peer finds masks too."""
    import time

    import datasets
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.chat_template = template and Path(template).read_text("utf-8")

    def chats(batch: dict) -> dict:
        encoded = tokenizer.apply_chat_template(batch["messages"], return_assistant_tokens_mask=True)
        return {"input_ids": encoded["input_ids"], "mask": encoded["assistant_masks"]}

    def plain(batch: dict) -> dict:
        """As TRL does it."""
        both = zip(batch["prompt"], batch["completion"], strict=True)
        wholes = tokenizer([prompt + completion + tokenizer.eos_token for prompt, completion in both]).input_ids
        lengths = zip(map(len, tokenizer(batch["prompt"]).input_ids), map(len, wholes), strict=True)
        return {"input_ids": wholes, "mask": [[0] * prompt + [1] * (whole - prompt) for prompt, whole in lengths]}

    start = time.process_time()
    dataset = datasets.Dataset.from_json(source, cache_dir=cache)
    dataset.map(chats if template else plain, batched=True, remove_columns=dataset.column_names)
    return {"cpu_seconds": time.process_time() - start}


def run(bench: Bench) -> list[Row]:
    out, cache = bench.scratch / "out", bench.scratch / "cache"

    def ours(source: Path, *flags: object) -> Run:
        shutil.rmtree(out, ignore_errors=True)
        return measure(TOKENLOOM, "prepare", source, "--out", out, *flags)

    smollm, qwen = [*MESSAGES, "--tokenizer", SMOLLM], ["--chat-template", template_of_trl("qwen3")]
    works = [
        ("conversations of 2 to 6 turns, SmolLM2's template", conversations, smollm, "smollm2_training", 12),
        ("conversations of 2 to 6 turns, Qwen 3's template", conversations, smollm + qwen, "qwen3_training", 12),
        ("plain pairs, GPT-2", pairs, [*PAIRS, "--tokenizer", GPT2], None, 25),
    ]
    rows = []
    for work, records, flags, tagged, target in works:
        source = write(bench.scratch / "all.jsonl", records(bench.corpus), SIZE)
        head = write(bench.scratch / "head.jsonl", records(bench.corpus), PEER_SIZE)
        shutil.rmtree(cache, ignore_errors=True)
        name, template = (SMOLLM, template_of_trl(tagged)) if tagged else (GPT2, None)
        peer_rate = (
            PEER_SIZE / measure_function(map_with_transformers, head, cache, name, template).extra["cpu_seconds"]
        )
        (median,) = bench.medians(lambda source=source, flags=flags: ours(source, *flags))
        rate = SIZE / median.cpu_seconds
        rows.append(
            Row(
                f"{SIZE // 10**6} MB of {work}, whole command",
                f"{rate / 1e6:.1f} MB per CPU second, {median.seconds:.1f} s",
                f"datasets.map, on the first {PEER_SIZE // 10**6} MB: {peer_rate / 1e6:.2f} MB per CPU second",
                speedup=rate / peer_rate,
                target=target,
                peak_mb=median.peak_mb,
                note=f"{median.cpu_seconds / median.seconds:.1f} cores busy",
                chart="conversations vs datasets.map" if flags is smollm else None,
            )
        )

    larger = bench.scratch / "larger.jsonl"  # the pairs again, since starting up is a third of the run above
    with larger.open("wb") as file:
        for _ in range(PAIRS_REPEATED):
            with source.open("rb") as once:
                shutil.copyfileobj(once, file)
    (median,) = bench.medians(lambda: ours(larger, *PAIRS, "--tokenizer", GPT2))
    busy = median.cpu_seconds / median.seconds
    work = f"{PAIRS_REPEATED * SIZE // 10**6} MB of plain pairs, GPT-2, whole command"
    rows.append(Row(work, f"{busy:.2f} cores busy, {median.seconds:.1f} s", "one core", busy, 1.8, is_published=False))

    def of_length(turns: int) -> Run:
        texts = passages(bench.corpus)
        records = (conversation(texts, turns) for _ in itertools.count())
        return ours(write(bench.scratch / "long.jsonl", records, PEER_SIZE), *smollm, *qwen)

    short, long = of_length(10), of_length(1000)
    rows.append(
        Row(
            f"{PEER_SIZE // 10**6} MB of conversations of 1,000 turns, Qwen 3's template",
            f"{long.cpu_seconds:.1f} CPU seconds",
            f"the same in conversations of 10 turns: {short.cpu_seconds:.1f} CPU seconds",
            is_published=False,
            peak_mb=long.peak_mb,
        )
    )
    with (bench.corpus / "prose.txt").open(encoding="utf-8") as file:
        record = {"prompt": "Recite.\n", "completion": file.read(LONG_COMPLETION)}
    one = ours(write(bench.scratch / "one.jsonl", iter([record]), 1), *PAIRS, "--tokenizer", GPT2)
    work = f"One completion of {LONG_COMPLETION // 10**6} MB, whole command"
    return [*rows, Row(work, f"{one.seconds:.1f} s", "", peak_mb=one.peak_mb, is_published=False)]
