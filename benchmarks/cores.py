"""What stays in one process when the local engine fills a large machine, and what skipped records cost."""

import json
import resource
import shutil
import time

import tokenloom as tl
from benchmarks.harness import GPT2, TOKENLOOM, Bench, Row, measure, measure_function
from tokenloom.jobs import job

WORKERS, ESTIMATED_CORES = 8, 64
RECORDS = 1_000_000
COMMANDS = {
    "prepare": lambda data, out: tl.prepare(data, out, tokenizer=GPT2, workers=WORKERS),
    "find --regex": lambda data, out: tl.find(data, regex=r"\w+@\w+\.com", out=out, workers=WORKERS),
    "score --stats": lambda data, out: tl.score(data, out=out, stats=True, workers=WORKERS),
}


def cpu_of_parent_and_children(command: str, data: str, out: str) -> dict:
    """The parent's is counted from when it starts its processes, and so without its own start-up."""
    began, run_units = [], job.run_units
    job.run_units = lambda *given, **named: (began.append(time.process_time()), run_units(*given, **named))
    COMMANDS[command](data, out)
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"parent": time.process_time() - began[0], "children": children.ru_utime + children.ru_stime}


def _serial_share(bench: Bench, command: str, data: object) -> Row:
    cpu = measure_function(cpu_of_parent_and_children, command, data, bench.scratch / command).extra
    share = cpu["parent"] / (cpu["parent"] + cpu["children"])
    most = 1 / (share + (1 - share) / ESTIMATED_CORES)
    ours = f"{share:.1%} of the CPU time; so {ESTIMATED_CORES} cores could be {most:.0f} times as fast as one"
    return Row(f"`{command}` on {WORKERS} workers: what the parent does", ours, "", note="target: 1%")


def _skipping(bench: Bench) -> Row:
    runs = []
    for name, field in (("clean", "text"), ("bad", "other")):
        with (source := bench.scratch / f"{name}.jsonl").open("w") as file:
            for number in range(RECORDS):
                file.write(json.dumps({field: f"This is record number {number}."}) + "\n")
                file.write("" if number % 10 else '{"text": "This one is sound."}\n')
        out = bench.scratch / name
        runs.append(measure(TOKENLOOM, "prepare", source, "--out", out, "--tokenizer", GPT2, "--on-error", "skip"))
        shutil.rmtree(out)
    clean, bad = runs
    peer = f"if they are sound: {clean.seconds:.1f} s, {clean.peak_mb:,.0f} MB"
    work = "`prepare`, skipping a million bad records"
    return Row(work, f"{bad.seconds:.1f} s", peer, peak_mb=bad.peak_mb, note="target: no more memory")


def run(bench: Bench) -> list[Row]:
    inputs = dict.fromkeys(COMMANDS, bench.scratch / "prepare") | {"prepare": bench.corpus / "mixed.jsonl"}
    return [*(_serial_share(bench, command, data) for command, data in inputs.items()), _skipping(bench)]
