"""The tables and the chart of docs/performance.md. A suite rewrites its own table and leaves the others."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import ROOT, Row

_PAGE = ROOT / "docs/performance.md"
_PEERS = ["gigatoken", "tokenizers", "transformers", "datasets", "megatron-core", "datatrove", "trl", "ray"]
_PEERS += ["litdata", "grain", "rensa", "fasttext-community"]
# The chart is drawn from the page, in which a ratio that belongs in it is followed by its label.
_CHARTED = re.compile(r"([\d,.]+)× <!-- chart: (.*?) -->")


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 10 else f"{ratio:.1f}×" if ratio >= 0.95 else f"{ratio:.2f}×"


def _memory(row: Row) -> str:
    return "" if row.peak_mb is None else f"{row.peak_mb:,.0f} MB"


def for_the_terminal(rows: list[Row]) -> str:
    """With each target and whether it was met, and the notes."""
    lines = []
    for row in rows:
        verdict = [] if row.speedup is None else [f"{row.speedup:.3g} times"]
        if row.speedup is not None and row.target is not None:
            verdict.append(f"target {row.target:.3g}: {'met' if row.speedup >= row.target else 'MISSED'}")
        lines += [row.work, "    " + "; ".join(filter(None, [row.ours, row.peer, *verdict, _memory(row), row.note]))]
    return "\n".join(lines)


def _table(rows: list[Row]) -> str:
    lines = ["| Work | tokenloom | Peer | Times faster | Memory |", "|---|--:|---|--:|--:|"]
    for row in rows:
        ratio = "" if row.speedup is None else _times(row.speedup)
        label = f" <!-- chart: {row.chart} -->" if row.chart else ""
        lines.append(f"| {' | '.join([row.work, row.ours, row.peer, ratio + label, _memory(row)])} |")
    return "\n".join(lines)


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    peers = ", ".join(f"{name} {version(name)}" for name in _PEERS)
    processor = model[1] if model else platform.machine()
    return f"Measured on {os.cpu_count()} cores ({processor}) with Python {platform.python_version()}, {peers}."


def write(suite: str, rows: list[Row]) -> None:
    text = _PAGE.read_text()
    for name, content in {suite: _table([row for row in rows if row.is_published]), "machine": _machine()}.items():
        before, mark, rest = text.partition(f"<!-- {name} -->")
        if not mark:
            raise ValueError(f"{_PAGE} needs a place for the table: <!-- {name} --> and <!-- end -->")
        text = f"{before}{mark}\n{content}\n<!-- end -->{rest.partition('<!-- end -->')[2]}"
    _PAGE.write_text(text)
    if bars := sorted((float(ratio.replace(",", "")), label) for ratio, label in _CHARTED.findall(text)):
        _draw(*zip(*bars, strict=True))


def _draw(speedups: tuple[float, ...], labels: tuple[str, ...]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 0.36 * len(labels) + 0.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.barh(labels, [each - 1 for each in speedups], left=1, color="#2b6cb0", height=0.6)
    for place, each in enumerate(speedups):
        axes.text(1.08 * max(each, 1), place, _times(each), va="center")
    limits = 0.9 * min(1, *speedups), 2.5 * max(speedups)
    axes.set(xscale="log", xlim=limits, xlabel="times faster than the peer (log scale)")
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.savefig(ROOT / "docs/performance.png")
