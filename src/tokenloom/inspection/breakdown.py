"""Documents and tokens for each value of some columns, or each range of their numbers, as rows or as a chart."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Array, Int64s
from tokenloom.arrow_buffers import as_arrow, as_numbers
from tokenloom.display import label_of
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.inspection.figures import COLORS, GREY, as_label, new_figure
from tokenloom.lazy import lazy
from tokenloom.quantities import short_count
from tokenloom.tree.node import Node
from tokenloom.tree.table import BLOCK_DOCUMENTS, DocumentTable, nan_as_null

MAX_DISTINCT = 5_000_000
MAX_DRAWN = 100_000  # different values of a column that a chart sums up
_LISTED_VALUES, _LISTED_NUMBERS, _RANGES = 200, 30, 20
_SAMPLED = 200_000  # about this many numbers decide where the ranges end
_TAIL = 0.005  # so much of the tokens may lie beyond each end of a histogram's scale
_COUNTS = ["documents", "tokens"]

_BARS = 30


class TooManyValues(TokenloomError):
    pass


def breakdown(node: Node, by: str | Sequence[str]) -> list[dict[str, Any]]:
    """Rows with "documents" and "tokens", and with "value", with "from" and "to", or with "other_values".

    With several columns, "of" holds the value or the range of each, by its name.
    """
    groupings = _groupings_of(node, by)
    totals = totals_of(groupings, MAX_DISTINCT)
    listed, rest = totals.slice(0, _LISTED_VALUES), totals.slice(_LISTED_VALUES)
    if len(groupings) > 1 or groupings[0].is_number:
        listed = listed.sort_by([(key, "ascending") for key in totals.column_names[: len(groupings)]])
    rows = []
    for *keys, documents, tokens in (row.values() for row in listed.to_pylist()):
        of = {each.column: each.described(key) for each, key in zip(groupings, keys, strict=True)}
        rows.append(
            ({"of": of} if len(of) > 1 else of[groupings[0].column]) | {"documents": documents, "tokens": tokens}
        )
    if len(rest):
        rows.append({"other_values": len(rest)} | {key: pc.sum(rest[key]).as_py() for key in _COUNTS})
    return rows


class Grouping:
    """A column's documents go by their values, or by ranges where it has many different numbers.

    Ranges hold about as many documents each, which suits the choice of a threshold. Those `for_chart` are equally
    wide instead, so that bars show the distribution's shape.
    """

    def __init__(self, table: DocumentTable, column: str, for_chart: bool) -> None:
        self.table, self.column, self._for_chart = table, column, for_chart
        self._type = kind = table.schema_of([column])[0].type
        if pa.types.is_nested(kind):
            raise TokenloomError(f'`by`: "{column}" is a {kind}. Name a column of numbers, text or booleans.')
        self.is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)

    def keys(self, block: pa.Table) -> pa.ChunkedArray:
        values = nan_as_null(block[self.column])
        if pa.types.is_dictionary(values.type) or pa.types.is_null(values.type):
            return values.cast(getattr(values.type, "value_type", pa.string()))
        if self._edges is None:
            return values
        numbers = as_numbers(values)
        # Compared as SQL does it, so that 0.7 in 32 bits is not below 0.7.
        edges = np.array(self._edges, np.float32 if numbers.dtype == np.float32 else None)
        places = as_arrow(edges.searchsorted(numbers, "right"))
        return pc.if_else(values.is_valid(), places, pa.nulls(len(places), places.type))

    def described(self, key: Any) -> dict[str, Any]:
        """A range holds its "from" and not its "to". The first has no lower end, and the last no upper."""
        if key is not None and self._edges is not None:
            bounds = [None, *self._edges, None]
            return {"from": bounds[key], "to": bounds[key + 1]}
        if key is not None and pa.types.is_float32(self._type):
            return {"value": float(str(np.float32(key)))}  # 0.7, and not 0.699999988079071
        return {"value": key if isinstance(key, str | int | float | None) else str(key)}

    def charted(self, tokens: Mapping[Any, int], most: int) -> list[Any]:
        """The keys that get a bar: numbers in order, with empty ranges; of others, the `most` with the most tokens."""
        if not self.is_number:
            return sorted(tokens, key=lambda key: -tokens[key])[:most]
        numbers = sorted(tokens.keys() - {None}) if self._edges is None else range(len(self._edges) + 1)
        return [*numbers, *([None] if None in tokens else [])]

    def documents_at(self, shares: Array) -> Int64s:
        """Documents with about these shares of the tokens below them in value; none if the column is all null."""
        documents, _, running = self._sample
        return documents[running.searchsorted(shares * running[-1])] if len(documents) else documents

    @lazy
    def _sample(self) -> tuple[Int64s, Array, Int64s]:
        """Documents from all over that have a number, by ascending number; the numbers; and their running tokens."""
        step, parts = min(self.table.num_documents // _SAMPLED + 1, BLOCK_DOCUMENTS), []
        for block in self.table.blocks(list(dict.fromkeys(["document", self.column, "num_tokens"]))):
            known = block.filter(nan_as_null(block[self.column]).is_valid())
            parts.append([as_numbers(known[name])[::step].copy() for name in ("document", self.column, "num_tokens")])
        documents, numbers, tokens = map(np.concatenate, zip(*parts or [[np.zeros(0, np.int64)] * 3], strict=True))
        order = np.argsort(numbers, kind="stable")
        return documents[order], numbers[order], np.cumsum(tokens[order])

    @lazy
    def _edges(self) -> list[float] | None:
        if not self.is_number or not self._has_many_numbers():
            return None
        _, numbers, running = self._sample
        is_finite = np.isfinite(numbers)
        if not is_finite.any():
            return []
        if self._for_chart:
            return _even_edges(numbers[is_finite], np.diff(running, prepend=0)[is_finite])
        return _quantile_edges(numbers[is_finite])

    def _has_many_numbers(self) -> bool:
        seen: set[float | None] = set()
        for block in self.table.blocks([self.column]):
            seen.update(nan_as_null(block[self.column]).unique()[: _LISTED_NUMBERS + 1].to_pylist())
            if len(seen) > _LISTED_NUMBERS:
                return True
        return False


def _groupings_of(node: Node, by: str | Sequence[str], for_chart: bool = False) -> list[Grouping]:
    table = DocumentTable(node)
    return [Grouping(table, column, for_chart) for column in column_names(table, by)]


def column_names(table: DocumentTable, given: str | Sequence[str]) -> list[str]:
    """From a list, or from one text with commas."""
    if isinstance(given, str):
        given = [given] if given in table.names else [name.strip() for name in given.split(",")]
    if not given:
        raise TokenloomError("Name at least one column.")
    return list(dict.fromkeys(given))


def totals_of(groupings: list[Grouping], limit: int) -> pa.Table:
    """A column for the key of each grouping, and then the counts. Rows with the most tokens come first."""
    keys, columns = [f"key {n}" for n in range(len(groupings))], [each.column for each in groupings]

    def summed(parts: list[pa.Table]) -> pa.Table:
        sums = pa.concat_tables(parts).group_by(keys, use_threads=False).aggregate([(each, "sum") for each in _COUNTS])
        if len(sums) > limit:
            raise TooManyValues(f'"{",".join(columns)}" has over {limit:,} different values. Name a coarser column.')
        return sums.select([*keys, "documents_sum", "tokens_sum"]).rename_columns([*keys, *_COUNTS])

    parts: list[pa.Table] = []
    for block in groupings[0].table.blocks(list(dict.fromkeys([*columns, "num_tokens"]))):
        arrays = [
            *(each.keys(block) for each in groupings),
            as_arrow(np.ones(len(block), np.int64)),
            block["num_tokens"],
        ]
        parts.append(pa.Table.from_arrays(arrays, [*keys, *_COUNTS]))
        if len(parts) == 1 or sum(map(len, parts)) >= 2 * len(parts[0]):  # so the work stays linear
            parts = [summed(parts)]
    totals = summed(parts) if parts else pa.schema(dict.fromkeys([*keys, *_COUNTS], pa.int64())).empty_table()
    return totals.sort_by([("tokens", "descending"), *((key, "ascending") for key in keys)])


def _quantile_edges(numbers: Array) -> list[float]:
    """Round numbers with about as many documents between each two."""
    cuts = np.unique(np.quantile(numbers, np.linspace(0, 1, _RANGES + 1), method="lower")).tolist()
    gaps = [high - low for low, high in itertools.pairwise(cuts)]
    nearest = map(min, itertools.pairwise(gaps))
    return sorted({round(cut, -math.floor(math.log10(gap))) for cut, gap in zip(cuts[1:], nearest, strict=False)})


def _even_edges(ascending: Array, tokens: Int64s) -> list[float]:
    """Round numbers at equal steps. For a long tail, as lengths and perplexities have, powers of two."""
    running = np.cumsum(tokens)
    low, middle, high = ascending[running.searchsorted(running[-1] * np.array([_TAIL, 0.5, 1 - _TAIL]))].tolist()
    if low == high:
        low, high = ascending[[0, -1]].tolist()
    if low >= 0 and high > 50 * max(low, 1) and middle < high / 4:
        first, last = int(math.log2(max(low, 1))) + 1, int(math.log2(high))
        return [2**power for power in range(first, last + 1, (last - first) // _RANGES + 1)]
    finest = max(1e-12 * max(-low, high), 1 if isinstance(low, int) else 1e-300)  # that the numbers can tell apart
    least_step = max(high / _RANGES - low / _RANGES, finest)
    digits = math.floor(math.log10(least_step))
    step = next(size * 10**digits for size in (1, 2, 5, 10) if size * 10**digits >= least_step)
    return sorted({round(count * step, -digits) for count in range(int(low // step) + 1, int(high // step) + 1)})


def breakdown_figure(node: Node, by: str | Sequence[str]) -> Any:
    """A bar of tokens for each value of the first column, coloured by the other columns."""
    first, *others = groupings = _groupings_of(node, by, for_chart=True)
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
