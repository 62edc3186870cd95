"""The order of a selection's documents where it is not the parent's: by `order_by`, in groups, copies spread out."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import as_arrow, as_numbers
from tokenloom.queries import join as table_join
from tokenloom.queries.expression import Expression, SortKey
from tokenloom.queries.sql import store
from tokenloom.selecting.repeats import Spool


class Listed(NamedTuple):
    """Copies of documents, in their final order."""

    documents: Int64s
    lengths: Int64s  # in tokens. The first of a group has that of the whole group, and the others have `IN_GROUP`
    joined: pa.Table | None = None  # their columns from `join`, if those have been read


IN_GROUP = -1


def ordered(
    blocks: Spool, connection: Any, keys: Sequence[SortKey], group: Expression | None, is_joined: bool
) -> Iterator[Listed]:
    """Each source is sorted by itself, spilling to disk. A group stands where its first document would."""
    if not blocks.documents.total():
        return
    store(connection, "copies", _copies(blocks, keys, group))
    by_keys = "".join(f"copies.key_{number} {key.direction}, " for number, key in enumerate(keys))
    order = f"copies.source, {by_keys}copies.place, copies.document"
    if group:
        _gather_groups(connection, order, f"{by_keys}copies.document")
        order = "copies.place, copies.part"
    wanted = (
        f"{table_join.TABLE}.* FROM copies JOIN {table_join.TABLE} USING (document)"
        if is_joined
        else "document FROM copies"
    )
    for batch in pa.RecordBatchReader.from_stream(connection.sql(f"SELECT copies.length, {wanted} ORDER BY {order}")):
        rows = pa.Table.from_batches([batch]).remove_column(0)
        yield Listed(
            as_numbers(rows["document"]), as_numbers(batch[0]), rows.drop_columns("document") if is_joined else None
        )


def _gather_groups(connection: Any, order: str, order_in_group: str) -> None:
    """Give each copy the "place" of its group and its own number as a "part" of it.

    The second copies of a group's documents make a second group, and so on. A null key makes a group of one.
    """
    group = "PARTITION BY source, copy, group_key, CASE WHEN group_key IS NULL THEN document END"
    # Each sort has a query of its own: in one, they would compete for memory.
    connection.execute(
        f"CREATE TABLE placed AS SELECT * REPLACE (row_number() OVER (ORDER BY {order}) AS place) FROM copies;"
        "DROP TABLE copies;"
        "CREATE TABLE copies AS SELECT document, row_number() OVER parts AS part, min(place) OVER parts AS place, "
        f"CASE WHEN part = 1 THEN sum(length) OVER parts ELSE {IN_GROUP} END::BIGINT AS length FROM placed copies "
        f"WINDOW parts AS ({group} ORDER BY {order_in_group} ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING);"
        "DROP TABLE placed"
    )


def _as_one_key(values: pa.Array) -> pa.Array:
    """Several keys come as a struct, which must be null if any of them is."""
    if not pa.types.is_struct(values.type):
        return values
    keys = values.flatten()
    has_a_null = functools.reduce(pc.or_, (key.is_null() for key in keys))
    return pa.StructArray.from_arrays(keys, [str(number) for number in range(len(keys))], mask=has_a_null)


def _copies(blocks: Spool, keys: Sequence[SortKey], group: Expression | None) -> Iterator[pa.Table]:
    """The "place" of a copy breaks ties, and keeps a document's copies as far apart as they can be.

    The n documents of a source stand round a circle, and one with c copies comes again every n / c places.
    """
    before: Counter[int] = Counter()
    for block in blocks:
        count = blocks.documents[block.source]
        values = {f"key_{number}": key.evaluate(block.documents) for number, key in enumerate(keys)}
        if group:
            values["group_key"] = _as_one_key(group.evaluate(block.documents))
        for places, numbers in block.each_copy():
            on_circle = (before[block.source] + places + numbers * count / block.copies[places]) % count
            columns = {
                "source": as_arrow(np.full(len(places), block.source, np.int32)),
                "place": as_arrow(on_circle),
                "document": as_arrow(block.documents[places]),
                "length": as_arrow(block.lengths[places]),
            }
            if group:
                columns["copy"] = as_arrow(numbers)
            columns |= {name: each.take(as_arrow(places)) for name, each in values.items()}
            yield pa.Table.from_arrays(list(columns.values()), list(columns))
        before[block.source] += len(block.documents)
