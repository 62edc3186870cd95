"""What `duplicates` takes from a dataset's columns: the key that makes copies, and the value by which one stays."""

from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrow_buffers import as_arrow
from tokenloom.errors import TokenloomError
from tokenloom.queries.expression import Expression
from tokenloom.queries.sql import ArrowRows, connect
from tokenloom.tree.node import Node
from tokenloom.tree.table import BLOCK_DOCUMENTS, DocumentTable


class CopyRules:
    """Each is SQL or None, and may be several values with commas between them."""

    def __init__(self, node: Node, key: str | None, best: str | None) -> None:
        self.key, self.best, self.table, self._count = key, best, DocumentTable(node), node.num_documents

    def check(self) -> None:
        """So that a slip is reported before the scan, which may take hours."""
        for name, text in (("key", self.key), ("best", self.best)):
            if text is not None:
                with connect() as sql:
                    values = Expression(sql, self.table, name, text).evaluate(np.zeros(0, np.int64))
                if name == "best" and any(pa.types.is_nested(each.type) for each in _parts(values)):
                    raise TokenloomError(f"`best` {text}: it gives {values.type}. Write single values, as in: a, b")

    def create_keyed(self, sql: Any, table: str) -> list[str]:
        """A table of the documents that have all parts of a key. Returns the columns of those."""
        assert self.key is not None
        columns = self._create(sql, "all_keys", "key", self.key)
        has_key = " AND ".join(f"{column} IS NOT NULL" for column in columns)
        sql.execute(f"CREATE TEMP TABLE {table} AS FROM all_keys WHERE {has_key}; DROP TABLE all_keys")
        return columns

    def create_ranked(self, sql: Any, table: str, source: str) -> None:
        """`source` with a "rank" for each document, from 0. Of copies, the one with the lowest stays."""
        if self.best is None:
            sql.execute(f"CREATE TEMP VIEW {table} AS SELECT *, document AS rank FROM {source}")
            return
        order = "".join(f"{each} DESC NULLS LAST, " for each in self._create(sql, "all_values", "best", self.best))
        ranks = f"SELECT document, row_number() OVER (ORDER BY {order}document) - 1 AS rank FROM all_values"
        sql.execute(f"CREATE TEMP TABLE ranks AS {ranks}; DROP TABLE all_values")
        sql.execute(f"CREATE TEMP TABLE {table} AS FROM {source} JOIN ranks USING (document)")
        sql.execute(f"DROP TABLE {source}; DROP TABLE ranks")

    def _create(self, sql: Any, table: str, name: str, text: str) -> list[str]:
        expression = Expression(sql, self.table, name, text)
        for first in range(0, self._count or 1, BLOCK_DOCUMENTS):
            documents = np.arange(first, min(first + BLOCK_DOCUMENTS, self._count))
            parts = _parts(expression.evaluate(documents))
            columns = [f"part_{number}" for number in range(len(parts))]
            rows = sql.from_arrow(
                ArrowRows(pa.Table.from_arrays([as_arrow(documents), *parts], ["document", *columns]))
            )
            (rows.insert_into if first else rows.create)(table)
        return columns


def _parts(values: pa.Array) -> list[pa.Array]:
    """Inside a struct, SQL would take null for equal to null, and for higher than any value."""
    return [part for each in values.flatten() for part in _parts(each)] if pa.types.is_struct(values.type) else [values]
