"""The table and the chart of docs/performance.md."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import ROOT

_PEERS = ["gigatoken", "tokenizers", "transformers", "megatron-core", "datatrove", "trl", "ray"]


def _times(ratio: float) -> str:
    return f"{ratio:,.0f}×" if ratio >= 20 else f"{ratio:.1f}×" if ratio >= 2 else f"{ratio:.2f}×"


def table(rows: list[dict]) -> str:
    lines = ["| Work | tokenloom | Peer | Speed-up | Target | Peak memory | Notes |", "|---|--:|---|--:|--:|--:|---|"]
    for row in rows:
        speedup, target = row["speedup"], row["target"]
        goal = "" if target is None else _times(target) + " **missed**" * (speedup < target)
        memory = "" if row["peak_mb"] is None else f"{row['peak_mb']:,.0f} MB"
        ratio = _times(speedup) if speedup else ""
        if target and speedup < target and ratio == _times(target):  # rounding would hide the miss
            ratio = f"{speedup:.4g}×"
        cells = [row["work"], row["ours"], row["peer"], ratio, goal, memory, row["note"]]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    peers = ", ".join(f"{name} {version(name)}" for name in _PEERS)
    processor = model[1] if model else platform.machine()
    return f"Measured on {os.cpu_count()} cores ({processor}) with Python {platform.python_version()}, {peers}."


def write(rows: list[dict]) -> None:
    from matplotlib.figure import Figure

    page = ROOT / "docs/performance.md"
    before, _, rest = page.read_text().partition("<!-- results -->")
    after = rest.partition("<!-- end -->")[2]
    page.write_text(f"{before}<!-- results -->\n{_machine()}\n\n{table(rows)}\n<!-- end -->{after}")

    shown = sorted((row for row in rows if row["chart"]), key=lambda row: row["speedup"])
    figure = Figure(figsize=(8.5, 0.36 * len(shown) + 0.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    speedups = [row["speedup"] for row in shown]
    axes.barh([row["chart"] for row in shown], [each - 1 for each in speedups], left=1, color="#2b6cb0", height=0.6)
    for place, each in enumerate(speedups):
        axes.text(1.08 * max(each, 1), place, _times(each), va="center")
    limits = 0.9 * min(1, *speedups), 2.5 * max(speedups)
    axes.set(xscale="log", xlim=limits, xlabel="times faster than the peer (log scale)")
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    figure.savefig(ROOT / "docs/performance.png")
