"""A picture of a planned run: each source's share and epochs over the tokens trained."""

import numpy as np

from tokenloom.inspection.figures import COLORS, GREY, as_label, new_figure, save
from tokenloom.quantities import short_count
from tokenloom.sampling.sample_order import Order


def draw_plan(order: Order, num_samples: int, path: str) -> None:
    """The format follows the end of `path`."""
    figure = new_figure(6)
    above, below = figure.subplots(2, sharex=True)
    parts = order.window // order.seq_len
    stages = [(start * parts, weights) for start, weights in order.stages if start * parts < num_samples]
    edges = [*(start for start, _ in stages), num_samples]
    shares = np.array([[100 * float(weight) for weight in weights] for _, weights in [*stages, stages[-1]]]).T
    counts = np.array([order.samples_drawn(edge) for edge in edges]).T
    epochs = counts / order.samples_per_epoch[:, None]
    ranked = np.argsort(-counts[:, -1], kind="stable")
    shown, others = np.sort(ranked[: len(COLORS)]), ranked[len(COLORS) :]
    labels, colors = [as_label(order.sources[number].name) for number in shown], COLORS[: len(shown)]
    bands, lines = list(shares[shown]), list(epochs[shown])
    if len(others):
        labels, colors = [*labels, f"{len(others)} others (most epochs)"], [*colors, GREY]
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
    save(figure, path)
