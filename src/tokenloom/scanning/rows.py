"""What a scan's kernel gives for some documents, and how such rows are picked and joined."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Int64s, ranges
from tokenloom.arrow_buffers import as_arrow, as_numbers
from tokenloom.errors import TokenloomError

# A structured array or an Arrow table, whose field "document" ascends. A table without one has a row for each document.
Rows: TypeAlias = Array | pa.Table


def rows_with(dtype: np.dtype[Any], *columns: Any) -> Array:
    """A structured array from a column for each field. Any but the first may be one value for all."""
    rows = np.empty(len(columns[0]), dtype)
    for name, column in zip(dtype.names or (), columns, strict=True):
        rows[name] = column
    return rows


class NumberedRows(NamedTuple):
    """Rows, each with its document."""

    rows: Rows
    documents: Int64s  # ascending

    @classmethod
    def among(cls, rows: Rows, documents: Int64s) -> "NumberedRows":
        """Rows that have their documents' numbers, or else one for each of these `documents`."""
        if isinstance(rows, np.ndarray):
            return cls(rows, rows["document"].copy())
        return cls(rows, as_numbers(rows["document"]) if "document" in rows.column_names else documents)

    def of(self, documents: Int64s, renumbered: Int64s) -> "NumberedRows":
        """The rows of these documents, under new numbers."""
        firsts = self.documents.searchsorted(documents)
        counts = self.documents.searchsorted(documents, "right") - firsts
        rows, numbers = _taken(self.rows, ranges(firsts, counts)), np.repeat(renumbered, counts)
        if isinstance(rows, np.ndarray):
            rows["document"] = numbers
        elif "document" in rows.column_names:
            rows = rows.set_column(rows.column_names.index("document"), "document", as_arrow(numbers))
        return NumberedRows(rows, numbers)


def joined(parts: Sequence[NumberedRows]) -> NumberedRows:
    """In the order of their documents, each of which has its rows in one part."""
    documents, each = np.concatenate([part.documents for part in parts]), [part.rows for part in parts]
    rows = np.concatenate(each) if isinstance(each[0], np.ndarray) else joined_tables(each).combine_chunks()
    if (documents[1:] >= documents[:-1]).all():
        return NumberedRows(rows, documents)
    order = np.argsort(documents, kind="stable")
    return NumberedRows(_taken(rows, order), documents[order])


def joined_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """A column may be whole numbers, or all null, in one table and fractions in the next."""
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise TokenloomError(f"The values of a column must be of one type: {error}.") from error


def _taken(rows: Rows, indices: Int64s) -> Rows:
    return rows.take(indices if isinstance(rows, np.ndarray) else as_arrow(indices))
