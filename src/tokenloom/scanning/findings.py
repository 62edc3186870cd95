"""What `find`, `duplicates` and `leaks` return, and how their reports speak of a document."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Int64s
from tokenloom.arrow_buffers import as_arrow, strings_of
from tokenloom.corpus.stream import Stream
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.errors import TokenloomError
from tokenloom.sampling.provenance import place_of
from tokenloom.spelling import option


class Findings(Dataset):
    """A `Dataset` of the documents that were found. `table()` has the evidence for each.

    Attributes:
        report: what the command prints, as plain JSON data: counts, and a few examples.
    """

    def __init__(self, found: Dataset) -> None:
        node = node_of(found)
        assert node.selection is not None
        super().__init__(node)
        self.report: dict[str, Any] = node.selection.notes["report"]


def described(stream: Stream, document: int) -> dict[str, Any]:
    """A document's number, source and place in the raw input, for an example in a report."""
    dataset = stream.labels_of(np.array([document]))[0]
    return {"document": document, "dataset": dataset, "place": place_of(stream, document)}


def evidence_of(columns: Mapping[str, Array | pa.Array]) -> pa.Table:
    return pa.table({name: as_arrow(each) if isinstance(each, np.ndarray) else each for name, each in columns.items()})


def named(names: list[str], chosen: Int64s) -> pa.Array:
    """A column of the names with these numbers."""
    return strings_of([name.encode(errors="backslashreplace") for name in names]).take(as_arrow(chosen))


def check_share(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise TokenloomError(f"{option(name)} must be above 0 and at most 1, such as 0.8; got {value!r}.")
    return float(value)
