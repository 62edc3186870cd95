"""The order of a selection's documents where it is not the parent's: by `order_by`, and with copies spread out."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrow_buffers import as_arrow
from tokenloom.queries import join as table_join
from tokenloom.queries.expression import SortKey
from tokenloom.queries.sql import store
from tokenloom.selecting.repeats import Spool


def ordered(blocks: Spool, connection: Any, keys: Sequence[SortKey], is_joined: bool) -> Iterator[pa.Table]:
    """A row for each copy: "document", and the joined columns. Each source is sorted by itself, spilling to disk."""
    if not blocks.documents.total():
        return
    store(connection, "copies", _copies(blocks, keys))
    wanted = (
        f"{table_join.TABLE}.* FROM copies JOIN {table_join.TABLE} USING (document)"
        if is_joined
        else "document FROM copies"
    )
    by_keys = "".join(f"copies.key_{number} {key.direction}, " for number, key in enumerate(keys))
    query = connection.sql(f"SELECT {wanted} ORDER BY copies.source, {by_keys}copies.place, copies.document")
    for batch in pa.RecordBatchReader.from_stream(query):
        yield pa.Table.from_batches([batch])


def _copies(blocks: Spool, keys: Sequence[SortKey]) -> Iterator[pa.Table]:
    """The "place" of a copy breaks ties, and keeps a document's copies as far apart as they can be.

    The n documents of a source stand round a circle, and one with c copies comes again every n / c places.
    """
    before: Counter[int] = Counter()
    for block in blocks:
        count = blocks.documents[block.source]
        values = {f"key_{number}": key.evaluate(block.documents) for number, key in enumerate(keys)}
        for places, numbers in block.each_copy():
            on_circle = (before[block.source] + places + numbers * count / block.copies[places]) % count
            columns = {
                "source": as_arrow(np.full(len(places), block.source, np.int32)),
                "place": as_arrow(on_circle),
                "document": as_arrow(block.documents[places]),
            }
            columns |= {name: each.take(as_arrow(places)) for name, each in values.items()}
            yield pa.Table.from_arrays(list(columns.values()), list(columns))
        before[block.source] += len(block.documents)
