"""`info --by`: documents and tokens for each value of a column, or each range of its numbers."""

import itertools
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Array
from tokenloom.arrow_buffers import as_flags
from tokenloom.datasets.node import Node
from tokenloom.datasets.table import BLOCK_DOCUMENTS, DocumentTable, as_numbers, nan_as_null
from tokenloom.errors import TokenloomError

MAX_DISTINCT = 5_000_000
_LISTED_VALUES, _LISTED_NUMBERS, _RANGES = 200, 30, 20
_SAMPLED = 200_000  # about this many numbers decide where the ranges end


def breakdown(node: Node, column: str) -> list[dict[str, Any]]:
    """Rows with "documents" and "tokens", and with "value", with "from" and "to", or with "other_values"."""
    table = DocumentTable(node)
    kind = table.schema_of([column])[0].type
    if pa.types.is_nested(kind):
        raise TokenloomError(f'--by: "{column}" is a {kind}. Name a column of numbers, text or booleans.')
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind)
    totals = _totals(table, column, _LISTED_NUMBERS if is_number else MAX_DISTINCT)
    if totals is None and is_number:
        return _by_range(table, column, _edges(table, column, node.num_documents))
    if totals is None:
        raise TokenloomError(f'--by: "{column}" has over {MAX_DISTINCT:,} different values. Name a coarser column.')
    totals = totals.sort_by("value" if is_number else [("tokens", "descending"), ("value", "ascending")])
    rows, rest = totals.slice(0, _LISTED_VALUES).to_pylist(), totals.slice(_LISTED_VALUES)
    for row in rows:
        row["value"] = row["value"] if isinstance(row["value"], str | int | float | None) else str(row["value"])
    if len(rest):
        rows.append({"other_values": len(rest)} | {key: pc.sum(rest[key]).as_py() for key in ("documents", "tokens")})
    return [*rows]


def _values_and_lengths(table: DocumentTable, column: str) -> Any:
    for block in table.blocks(list(dict.fromkeys([column, "num_tokens"]))):
        values = nan_as_null(block[column])
        if pa.types.is_dictionary(values.type) or pa.types.is_null(values.type):
            values = values.cast(getattr(values.type, "value_type", pa.string()))
        yield values, block["num_tokens"]


def _totals(table: DocumentTable, column: str, limit: int) -> pa.Table | None:
    """None as soon as there are more than `limit` different values."""

    def summed(parts: list[pa.Table]) -> pa.Table:
        sums = (
            pa.concat_tables(parts)
            .group_by("value", use_threads=False)
            .aggregate([("documents", "sum"), ("tokens", "sum")])
        )
        return sums.select(["value", "documents_sum", "tokens_sum"]).rename_columns(["value", "documents", "tokens"])

    parts: list[pa.Table] = []
    for values, lengths in _values_and_lengths(table, column):
        parts.append(pa.table({"value": values, "documents": np.ones(len(values), np.int64), "tokens": lengths}))
        if sum(map(len, parts)) >= 2 * len(parts[0]):  # so the work stays linear however many values there are
            parts = [summed(parts)]
            if len(parts[0]) > limit:
                return None
    totals = summed(
        parts
        or [
            pa.table(
                {"value": pa.nulls(0, pa.int8()), "documents": np.zeros(0, np.int64), "tokens": np.zeros(0, np.int64)}
            )
        ]
    )
    return totals if len(totals) <= limit else None


def _edges(table: DocumentTable, column: str, count: int) -> list[float]:
    """Round numbers with about as many documents between each two."""
    step = min(count // _SAMPLED + 1, BLOCK_DOCUMENTS)
    sample = np.concatenate(
        [as_numbers(values.drop_null())[::step] for values, _ in _values_and_lengths(table, column)]
    )
    finite = sample[np.isfinite(sample)]
    cuts = (
        np.unique(np.quantile(finite, np.linspace(0, 1, _RANGES + 1), method="lower")).tolist() if len(finite) else []
    )
    gaps = [high - low for low, high in itertools.pairwise(cuts)]
    nearest = map(min, itertools.pairwise(gaps))
    return sorted({round(cut, -math.floor(math.log10(gap))) for cut, gap in zip(cuts[1:], nearest, strict=False)})


def _by_range(table: DocumentTable, column: str, edges: list[float]) -> list[dict[str, Any]]:
    """A range holds its "from" and not its "to". The first has no lower end, and the last no upper."""
    documents, tokens = np.zeros((2, len(edges) + 2), np.int64)  # the last is for null
    for values, lengths in _values_and_lengths(table, column):
        places: Array = np.searchsorted(edges, as_numbers(values), "right")
        places[~as_flags(values.is_valid().combine_chunks())] = len(edges) + 1
        np.add.at(documents, places, 1)
        np.add.at(tokens, places, as_numbers(lengths))
    ranges: list[dict[str, Any]] = [{"from": low, "to": high} for low, high in itertools.pairwise([None, *edges, None])]
    counted = zip([*ranges, {"value": None}], documents.tolist(), tokens.tolist(), strict=True)
    return [row | {"documents": count, "tokens": total} for row, count, total in counted if count]
