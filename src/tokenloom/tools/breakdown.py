"""`info --by`: documents and tokens for each value of some columns, or each range of their numbers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrow_buffers import as_arrow
from tokenloom.datasets.node import Node
from tokenloom.datasets.table import BLOCK_DOCUMENTS, DocumentTable, as_numbers, nan_as_null
from tokenloom.errors import TokenloomError

MAX_DISTINCT = 5_000_000
_LISTED_VALUES, _LISTED_NUMBERS, _RANGES = 200, 30, 20
_SAMPLED = 200_000  # about this many numbers decide where the ranges end
_COUNTS = ["documents", "tokens"]


def breakdown(node: Node, by: str | Sequence[str]) -> list[dict[str, Any]]:
    """Rows with "documents" and "tokens", and with "value", with "from" and "to", or with "other_values".

    With several columns, "of" holds the value or the range of each, by its name.
    """
    table = DocumentTable(node)
    if isinstance(by, str):
        by = [by] if by in table.names else [name.strip() for name in by.split(",")]
    if not by:
        raise TokenloomError("by needs a column.")
    groupings = [_Grouping(table, column, node.num_documents) for column in dict.fromkeys(by)]
    totals = _totals(table, groupings)
    in_order = [(key, "ascending") for key in totals.column_names[: len(groupings)]]
    totals = totals.sort_by([("tokens", "descending"), *in_order])
    listed, rest = totals.slice(0, _LISTED_VALUES), totals.slice(_LISTED_VALUES)
    if len(groupings) > 1 or groupings[0].is_number:
        listed = listed.sort_by(in_order)
    rows = []
    for *keys, documents, tokens in (row.values() for row in listed.to_pylist()):
        of = {each.column: each.described(key) for each, key in zip(groupings, keys, strict=True)}
        rows.append(
            ({"of": of} if len(of) > 1 else of[groupings[0].column]) | {"documents": documents, "tokens": tokens}
        )
    if len(rest):
        rows.append({"other_values": len(rest)} | {key: pc.sum(rest[key]).as_py() for key in _COUNTS})
    return rows


class _Grouping:
    """A column's documents go by their values, or by ranges where it has many different numbers."""

    def __init__(self, table: DocumentTable, column: str, num_documents: int) -> None:
        self.column, kind = column, table.schema_of([column])[0].type
        if pa.types.is_nested(kind):
            raise TokenloomError(f'--by: "{column}" is a {kind}. Name a column of numbers, text or booleans.')
        self.is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
        self._edges = _edges(table, column, num_documents) if self.is_number and _has_many(table, column) else None

    def keys(self, block: pa.Table) -> pa.ChunkedArray:
        values = nan_as_null(block[self.column])
        if pa.types.is_dictionary(values.type) or pa.types.is_null(values.type):
            return values.cast(getattr(values.type, "value_type", pa.string()))
        if self._edges is None:
            return values
        places = as_arrow(np.searchsorted(self._edges, as_numbers(values), "right"))
        return pc.if_else(values.is_valid(), places, pa.nulls(len(places), places.type))

    def described(self, key: Any) -> dict[str, Any]:
        """A range holds its "from" and not its "to". The first has no lower end, and the last no upper."""
        if self._edges is None or key is None:
            return {"value": key if isinstance(key, str | int | float | None) else str(key)}
        bounds = [None, *self._edges, None]
        return {"from": bounds[key], "to": bounds[key + 1]}


def _totals(table: DocumentTable, groupings: list[_Grouping]) -> pa.Table:
    """A column for the key of each grouping, and then the counts."""
    keys, columns = [f"key {n}" for n in range(len(groupings))], [each.column for each in groupings]

    def summed(parts: list[pa.Table]) -> pa.Table:
        sums = pa.concat_tables(parts).group_by(keys, use_threads=False).aggregate([(each, "sum") for each in _COUNTS])
        if len(sums) > MAX_DISTINCT:
            named = ",".join(columns)
            raise TokenloomError(f'--by: "{named}" has over {MAX_DISTINCT:,} different values. Name a coarser column.')
        return sums.select([*keys, "documents_sum", "tokens_sum"]).rename_columns([*keys, *_COUNTS])

    parts: list[pa.Table] = []
    for block in table.blocks(list(dict.fromkeys([*columns, "num_tokens"]))):
        arrays = [
            *(each.keys(block) for each in groupings),
            as_arrow(np.ones(len(block), np.int64)),
            block["num_tokens"],
        ]
        parts.append(pa.Table.from_arrays(arrays, [*keys, *_COUNTS]))
        if sum(map(len, parts)) >= 2 * len(parts[0]):  # so the work stays linear however many values there are
            parts = [summed(parts)]
    return summed(parts) if parts else pa.schema(dict.fromkeys([*keys, *_COUNTS], pa.int64())).empty_table()


def _numbers(table: DocumentTable, column: str) -> Iterator[pa.ChunkedArray]:
    return (nan_as_null(block[column]) for block in table.blocks([column]))


def _has_many(table: DocumentTable, column: str) -> bool:
    seen: set[float | None] = set()
    for values in _numbers(table, column):
        seen.update(values.unique()[: _LISTED_NUMBERS + 1].to_pylist())
        if len(seen) > _LISTED_NUMBERS:
            return True
    return False


def _edges(table: DocumentTable, column: str, count: int) -> list[float]:
    """Round numbers with about as many documents between each two."""
    step = min(count // _SAMPLED + 1, BLOCK_DOCUMENTS)
    sample = np.concatenate([as_numbers(values.drop_null())[::step] for values in _numbers(table, column)])
    finite = sample[np.isfinite(sample)]
    cuts = (
        np.unique(np.quantile(finite, np.linspace(0, 1, _RANGES + 1), method="lower")).tolist() if len(finite) else []
    )
    gaps = [high - low for low, high in itertools.pairwise(cuts)]
    nearest = map(min, itertools.pairwise(gaps))
    return sorted({round(cut, -math.floor(math.log10(gap))) for cut, gap in zip(cuts[1:], nearest, strict=False)})
