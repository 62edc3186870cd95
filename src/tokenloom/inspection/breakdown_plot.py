"""The `plot` of `info`: a bar of tokens for each value of the first column, coloured by the other columns."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom.display import label_of
from tokenloom.errors import import_extra
from tokenloom.inspection.breakdown import MAX_DRAWN, Grouping, groupings_of, totals_of
from tokenloom.inspection.figures import COLORS, GREY, as_label, new_figure
from tokenloom.quantities import short_count
from tokenloom.tree.node import Node

_BARS = 30


def breakdown_figure(node: Node, by: str | Sequence[str]) -> Any:
    first, *others = groupings = groupings_of(node, by, for_chart=True)
    cells = [list(row.values()) for row in totals_of(groupings, MAX_DRAWN).to_pylist()]
    by_bar: Counter[Any] = Counter()
    by_part: Counter[tuple[Any, ...]] = Counter()
    for bar, *part, _, tokens in cells:
        by_bar[bar] += tokens
        by_part[tuple(part)] += tokens
    bars = {key: place for place, key in enumerate(first.charted(by_bar, _BARS))}
    colors = _colors(others, by_part)
    parts = {part: place for place, part in enumerate(colors)}
    widths = np.zeros((len(parts) + 1, len(bars) + 1))  # the last of each is for the rest
    for bar, *part, _, tokens in cells:
        widths[parts.get(tuple(part), -1), bars.get(bar, -1)] += tokens

    bar_labels = [label_of(first.described(key)) for key in bars] + _rest(by_bar, bars)
    part_labels = [_joint_label(others, part) for part in parts] + _rest(by_part, parts)
    widths = widths[: len(part_labels), : len(bar_labels)]
    figure = new_figure(1.2 + 0.25 * max(len(bar_labels), len(part_labels), 4))
    axes, places = figure.subplots(), np.arange(len(bar_labels))
    drawn = [
        axes.barh(places, width, left=left, color=color)
        for width, left, color in zip(widths, widths.cumsum(0) - widths, [*colors.values(), GREY], strict=False)
    ]
    axes.set_yticks(places, list(map(as_label, bar_labels)))
    axes.set(xlabel="tokens", ylabel=as_label(first.column), title=as_label(node.name))
    axes.set(xlim=(0, 1.03 * widths.sum(0).max(initial=1)), ylim=(len(places), -1))
    axes.xaxis.set_major_formatter(lambda value, _: short_count(value))
    if others:
        title = as_label(", ".join(each.column for each in others))
        figure.legend(drawn, list(map(as_label, part_labels)), title=title, loc="outside right upper", frameon=False)
    return figure


def _colors(groupings: list[Grouping], tokens: Counter[tuple[Any, ...]]) -> dict[tuple[Any, ...], Any]:
    """One column of numbers gets a scale. Otherwise the combinations with the most tokens get a colour each."""
    if len(groupings) != 1 or not groupings[0].is_number:
        return dict(zip((part for part, _ in tokens.most_common()), COLORS, strict=False))
    keys = groupings[0].charted({key: count for (key,), count in tokens.items()}, len(COLORS))
    scale = import_extra("matplotlib", "plot").colormaps["viridis"](np.linspace(0, 1, len(keys)))
    return {(key,): GREY if key is None else color for key, color in zip(keys, scale, strict=True)}


def _joint_label(groupings: list[Grouping], keys: tuple[Any, ...]) -> str:
    return ", ".join(label_of(each.described(key)) for each, key in zip(groupings, keys, strict=True))


def _rest(found: Counter[Any], drawn: dict[Any, int]) -> list[str]:
    count = len(found.keys() - drawn.keys())
    return [label_of({"other_values": count})] if count else []
