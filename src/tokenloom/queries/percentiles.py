"""`percentile(x, group)` in a user's SQL: the one thing in an expression that looks at all documents."""

import uuid
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_arrow
from tokenloom.lazy import lazy
from tokenloom.queries.sql import ArrowRows
from tokenloom.tree.table import DocumentTable, as_numbers


class Percentiles:
    """For each document, the share of its group's tokens whose value is lower. Tokens without a value do not count.

    `arguments` give the value for some documents, and then whatever makes up the group. All documents are ranked at
    first use, in the database, which spills to disk what outgrows its memory.
    """

    def __init__(self, connection: Any, table: DocumentTable, arguments: Sequence[Callable[[Int64s], pa.Array]]):
        self._connection, self._table, self._arguments = connection, table, arguments

    def of(self, documents: Int64s) -> pa.ChunkedArray:
        """For ascending documents."""
        if not len(documents):
            return pa.chunked_array([], pa.float64())
        first, last = int(documents[0]), int(documents[-1])
        query = f"SELECT share FROM {self._ranked} WHERE document BETWEEN {first} AND {last} ORDER BY document"
        between = pa.RecordBatchReader.from_stream(self._connection.sql(query)).read_all()
        return between[0].take(as_arrow(documents - first))

    @lazy
    def _ranked(self) -> str:
        """The name of a table with a row for each document, in order."""
        values, shares, ranked = (f"{name}_{uuid.uuid4().hex}" for name in ("values", "shares", "ranked"))
        groups = [f"group_{number}" for number in range(1, len(self._arguments))]
        for number, block in enumerate(self._table.blocks(["document", "num_tokens"])):
            found = [argument(as_numbers(block["document"])) for argument in self._arguments]
            rows = pa.Table.from_arrays([*block.columns, *found], ["document", "tokens", "x", *groups])
            relation = self._connection.from_arrow(ArrowRows(rows))
            (relation.insert_into if number else relation.create)(values)
        # From the highest value down, a running sum takes in a document's ties. What it has not reached is lower.
        # Nulls come last, and count for nothing.
        group = f"PARTITION BY {', '.join(groups)}" if groups else ""
        counted = "sum(CASE WHEN x IS NULL THEN 0 ELSE tokens END)"
        self._connection.execute(
            f"CREATE TABLE {shares} AS "
            "SELECT document, CASE WHEN x IS NOT NULL AND whole > 0 THEN (whole - not_lower) / whole END AS share "
            f"FROM (SELECT document, x, {counted} OVER ({group}) AS whole, "
            f"{counted} OVER ({group} ORDER BY x DESC NULLS LAST) AS not_lower FROM {values}); DROP TABLE {values}"
        )
        # Sorted in a query of its own: in one, the two sorts would compete for memory.
        self._connection.execute(f"CREATE TABLE {ranked} AS FROM {shares} ORDER BY document; DROP TABLE {shares}")
        return ranked
