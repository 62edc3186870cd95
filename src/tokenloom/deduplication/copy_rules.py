"""What `duplicates` takes from a dataset's columns: the key that makes copies, and the ranks by which one stays."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Int64s, numbers_in_blocks
from tokenloom.arrow_buffers import as_arrow, as_numbers
from tokenloom.corpus.document_set import overlap_test
from tokenloom.errors import TokenloomError
from tokenloom.queries.expression import Expression
from tokenloom.queries.sql import ArrowRows, connect, store
from tokenloom.tree.names import splits_in
from tokenloom.tree.node import Node
from tokenloom.tree.table import BLOCK_DOCUMENTS, DocumentTable

TIERS = 4  # excluded or not, and held out or not
_MEMORY_LIMIT = "400MB"


@dataclass(frozen=True)
class CopyRules:
    """`key` and `best` are SQL or None, and may be several values with commas between them."""

    node: Node
    key: str | None
    best: str | None
    spares_held_out: bool  # whether a held-out copy stays in place of one that is trained on

    def check(self) -> bool:
        """So that a slip is reported before the scan, which may take hours. Returns whether they read the origins."""
        table = DocumentTable(self.node)
        for name, text in (("key", self.key), ("best", self.best)):
            if text is not None:
                with connect() as sql:
                    values = Expression(sql, table, name, text).evaluate(np.zeros(0, np.int64))
                if name == "best" and any(pa.types.is_nested(each.type) for each in _parts(values)):
                    raise TokenloomError(f"`best` {text}: it gives {values.type}. Write single values, as in: a, b")
        return table.has_read_origins

    @property
    def first_stays(self) -> bool:
        """Whether a document's rank is just its number."""
        return self.best is None and not self.node.exclusions and not self.spares_held_out

    def hashed_keys(self, documents: Int64s) -> tuple[Int64s, Array]:
        """Those of the documents that have all parts of a key, and 128 bits for each, in two columns.

        Keys with equal hashes are not compared, so the hash is one for which nobody can make a collision.
        """
        assert self.key is not None
        with connect(memory_limit=_MEMORY_LIMIT) as sql:
            rows = _with_values(Expression(sql, DocumentTable(self.node), "key", self.key), documents)
            parts = rows.column_names[1:]
            # Values of any type are equal just if their sort keys are.
            key = "create_sort_key(" + ", ".join(f"{part}, 'ASC NULLS LAST'" for part in parts) + ")"
            keyed = sql.from_arrow(ArrowRows(rows)).filter(" AND ".join(f"{part} IS NOT NULL" for part in parts))
            found = pa.RecordBatchReader.from_stream(keyed.project(f"document, {key}").order("document")).read_all()
        digests = b"".join(hashlib.blake2b(each, digest_size=16).digest() for each in found[1].to_pylist())
        return as_numbers(found[0]), np.frombuffer(digests, "<u8").reshape(-1, 2)

    def ranks(self) -> Iterator[tuple[Int64s, Int64s]]:
        """Blocks of all documents in order, with ranks below `TIERS` times their count. Of copies the lowest stays."""
        tests = [overlap_test(self.node.stream, excluded.stream) for _, excluded in self.node.exclusions]
        comes_later = np.zeros(len(self.node.shards), np.bool_)
        if self.spares_held_out:
            comes_later[:] = [splits_in([shard]) <= {"train"} for shard in self.node.shards]
        for documents, ranks in self._ranks_by_best():
            # If an excluded document stayed, its page would be lost. So those come after all others.
            is_excluded = np.any([matches(documents) for matches in tests], axis=0)
            tiers = 2 * is_excluded + comes_later[self.node.stream.locate(documents)[0]]
            yield documents, ranks + tiers * self.node.num_documents

    def _ranks_by_best(self) -> Iterator[Any]:
        blocks = numbers_in_blocks(self.node.num_documents, BLOCK_DOCUMENTS)
        if self.best is None or not self.node.num_documents:
            yield from ((documents, documents) for documents in blocks)
            return
        with connect(memory_limit=_MEMORY_LIMIT) as sql:
            expression = Expression(sql, DocumentTable(self.node), "best", self.best)
            store(sql, "best", (_with_values(expression, documents) for documents in blocks))
            order = "".join(f"{part} DESC NULLS LAST, " for part in sql.table("best").columns[1:])
            ranks = f"SELECT document, row_number() OVER (ORDER BY {order}document) - 1 FROM best"
            # Sorted back in a query of its own: in one, the two sorts would compete for memory.
            sql.execute(f"CREATE TEMP TABLE ranks AS {ranks}; DROP TABLE best")
            for batch in pa.RecordBatchReader.from_stream(sql.sql("FROM ranks ORDER BY document")):
                yield tuple(map(as_numbers, batch.columns))


def _with_values(expression: Expression, documents: Int64s) -> pa.Table:
    parts = _parts(expression.evaluate(documents))
    return pa.Table.from_arrays([as_arrow(documents), *parts], ["document", *(f"part_{n}" for n in range(len(parts)))])


def _parts(values: pa.Array) -> list[pa.Array]:
    """Inside a struct, SQL would take null for equal to null, and for higher than any value."""
    return [part for each in values.flatten() for part in _parts(each)] if pa.types.is_struct(values.type) else [values]
