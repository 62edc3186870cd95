"""A picture of a planned run: each source's share and epochs over the tokens trained."""

import io

import numpy as np

from tokenloom import storage
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.quantities import short_count
from tokenloom.sampling.sample_order import Order

_PLOTTED_SOURCES = 9


def draw_plan(order: Order, num_samples: int, path: str) -> None:
    """The format follows the end of `path`."""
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
