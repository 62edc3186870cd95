"""What the benchmarks share. Each suite is a module with `run(bench) -> list[Row]`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GPT2 = "openai-community/gpt2"
TOKENLOOM = str(Path(sys.executable).with_name("tokenloom"))


@dataclass
class Run:
    seconds: float
    peak_mb: float
    extra: dict = field(default_factory=dict)
    cpu_seconds: float = 0


@dataclass
class Row:
    """One line of a table. `speedup` is how many times faster than the peer; `target` is the least wanted."""

    work: str
    ours: str
    peer: str
    speedup: float | None = None
    target: float | None = None
    peak_mb: float | None = None
    note: str = ""  # such as growth at 10 times the size. Like the target, it is only printed
    chart: str | None = None  # its label, if it belongs in the chart
    is_published: bool = True  # False for a row that only checks a target, or whose peer is not the strongest


def measure(*command: object, env: dict | None = None) -> Run:
    """Time a fresh process. If its last line is a JSON object, that is `extra`, and its "seconds" replace ours."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        os.sync()  # so that no earlier run's writing falls on this one
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=out, stderr=errors, env=os.environ | (env or {}))
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0), errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{errors.read().decode()[-3000:]}")
        last = out.read().rstrip().rpartition(b"\n")[2]
    extra = json.loads(last) if last.startswith(b"{") else {}
    return Run(extra.get("seconds", seconds), usage.ru_maxrss * 1024 / 1e6, extra, usage.ru_utime + usage.ru_stime)


def measure_function(
    function: Callable, *arguments: object, python: object = sys.executable, env: dict | None = None
) -> Run:
    """Call a suite's function, with JSON arguments, in a fresh process. It may return a dict for `measure`."""
    code = (
        f"import json, sys; sys.path.insert(0, {str(ROOT)!r});"
        f"from {function.__module__} import {function.__name__} as f;"
        "print(); print(json.dumps(f(*json.loads(sys.argv[1])) or {}))"
    )
    return measure(python, "-c", code, json.dumps(arguments, default=str), env=env)


@dataclass
class Bench:
    corpus: Path  # holds mixed.jsonl, small.jsonl and prose.txt
    scratch: Path  # emptied before each suite
    repeats: int = 3

    def medians(self, *contenders: Callable[[], Run], repeats: int | None = None) -> list[Run]:
        """Each one's median run. They take turns, so that a slow spell of the machine falls on all of them."""
        rounds = [[contender() for contender in contenders] for _ in range(repeats or self.repeats)]
        by_contender = [sorted(runs, key=lambda run: run.seconds) for runs in zip(*rounds, strict=True)]
        return [runs[len(runs) // 2] for runs in by_contender]

    def head(self, name: str, size: int) -> Path:
        """The whole lines in about the first `size` bytes of a corpus file."""
        path = self.scratch / f"{size}-{name}"
        with (self.corpus / name).open("rb") as file, path.open("wb") as head:
            while head.tell() < size:  # a line at a time: a child's peak memory starts from this process's
                head.write(file.readline())
        return path
