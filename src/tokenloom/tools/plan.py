"""What a run will draw from each source, worked out exactly before any training."""

import io
from dataclasses import asdict
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.datasets.load import Loadable, load_node
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.order.interleaving import MAX_SAMPLES
from tokenloom.quantities import parse_count, short_count
from tokenloom.sampling.layouts import BestFit, Concat
from tokenloom.sampling.sample_order import Order

_MANY_EPOCHS = 4  # repeated data is worth much less past this (Muennighoff et al., 2023)
_PLOTTED_SOURCES = 9


def plan(
    path: Loadable,
    *,
    tokens: int | float | str | None = None,
    seq_len: int = 2048,
    packing: str | None = None,
    overlong: str = "split",
    plot: storage.PathLike | None = None,
    split: str | None = None,
    dtype: str | None = None,
) -> dict[str, Any]:
    """Per source its size, share, tokens drawn and epochs, as plain JSON data.

    Args:
        tokens: the length of the run, such as "1.4T"; one pass by default.
        packing: plan for this packing, and report padding and cut documents for both. It reads all document lengths.
        plot: an image file in which to draw shares and epochs over the run.
    """
    mix = load_node(path, split=split, dtype=dtype).mix()
    order = Order(mix, seq_len, 0, True, packing or "concat", overlong)
    num_samples = order.one_pass if tokens is None else -(-parse_count("tokens", tokens) // seq_len)
    if not 0 < num_samples <= MAX_SAMPLES:
        raise TokenloomError(f"tokens must be above 0 and make at most 2^52 samples; got {tokens!r}.")
    counts = order.schedule.counts(num_samples)
    drawn = {id(source): number for number, source in enumerate(order.sources)}
    sources, warnings = [], []
    for source in mix.sources:
        number = drawn.get(id(source))
        samples = 0 if number is None else int(counts[number])
        epochs = 0.0 if number is None else samples / int(order.layout.rows_per_epoch[number])
        row = {"name": source.name, "documents": source.stream.num_documents, "tokens": source.stream.num_tokens}
        row |= {"share": samples / num_samples, "tokens_drawn": samples * seq_len, "epochs": epochs}
        if packing:
            layouts: dict[str, Concat | BestFit] = {
                "concat": Concat([source.stream], seq_len),
                "best_fit": BestFit([source.stream], seq_len, overlong),
            }
            row["packing"] = {name: asdict(layout.waste(0)) for name, layout in layouts.items()}
        sources.append(row)
        if not samples:
            warnings.append(f'"{source.name}" is never drawn.')
        elif epochs > _MANY_EPOCHS:
            warnings.append(f'"{source.name}" is repeated heavily: {epochs:,.1f} epochs.')
    stages = [{"from_tokens": start, "shares": list(map(float, weights))} for start, weights in mix.stages]
    total = num_samples * seq_len
    late = [start for start, _ in mix.stages if start >= total]
    warnings += [f"The stage from {short_count(start)} tokens is never reached." for start in late]
    if plot is not None:
        _draw(order, num_samples, storage.absolute(plot))
    run = {"tokens": total, "samples": num_samples, "seq_len": seq_len, "packing": order.packing}
    return run | {"sources": sources, "stages": stages, "warnings": warnings}


def _draw(order: Order, num_samples: int, path: str) -> None:
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(9, 6), dpi=130, layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    stages = [(start, weights) for start, weights in order.stages if start < num_samples]
    edges = [*(start for start, _ in stages), num_samples]
    shares = np.array([[100 * float(weight) for weight in weights] for _, weights in [*stages, stages[-1]]]).T
    counts = np.array([order.schedule.counts(edge) for edge in edges]).T
    epochs = counts / order.layout.rows_per_epoch[:, None]
    ranked = np.argsort(-counts[:, -1], kind="stable")
    shown, others = np.sort(ranked[:_PLOTTED_SOURCES]), ranked[_PLOTTED_SOURCES:]
    labels = [order.sources[number].name.replace("$", r"\$") for number in shown]
    colors = [f"C{n if n < 7 else n + 1}" for n in range(len(shown))]  # C7 is grey, which stands for the rest
    bands, lines = list(shares[shown]), list(epochs[shown])
    if len(others):
        labels, colors = [*labels, f"{len(others)} others (most epochs)"], [*colors, "C7"]
        bands, lines = [*bands, shares[others].sum(0)], [*lines, epochs[others].max(0)]
    tokens = np.array(edges, float) * order.seq_len
    areas = above.stackplot(tokens, bands, colors=colors, step="post")
    for line, color in zip(lines, colors, strict=True):
        below.plot(tokens, line, color=color)
    above.set(ylabel="share of samples (%)", ylim=(0, 100), xlim=(0, tokens[-1]))
    below.set(ylabel="epochs", xlabel="tokens trained", ylim=(0, None))
    below.xaxis.set_major_formatter(lambda value, _: short_count(value))
    below.grid(alpha=0.3)
    figure.legend(areas[::-1], labels[::-1], loc="outside right upper", frameon=False)
    image = io.BytesIO()
    try:
        figure.savefig(image, format=path.rpartition(".")[2].lower())
    except ValueError as error:
        raise TokenloomError(f"{path}: cannot draw into such a file. End its name in .png, .svg or .pdf.") from error
    storage.write_bytes(path, image.getvalue())
