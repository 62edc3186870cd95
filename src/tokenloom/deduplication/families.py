"""Join links between documents into families, with only one range of the documents in memory.

A sweep from the last range to the first joins what is linked within a range. Each group that it forms points to the
lowest document that it is linked to, and hands its other links to earlier ranges on to that one. A sweep back then
follows those pointers. All that waits for another range lies in a spool.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np

from tokenloom.arrays import Array, Int64s, numbers_in_blocks
from tokenloom.scanning.rows import rows_with
from tokenloom.scanning.spool import Spool

LINK = np.dtype([("document", "<i8"), ("earlier", "<i8")])

_RANGE = 1 << 23  # documents
_BLOCK = 1 << 16


def families(links: Iterable[Array], num_documents: int) -> Iterator[Array]:
    """Blocks of links from each document to the lowest of its family, if that is another."""
    ranges = [range(first, min(first + _RANGE, num_documents)) for first in range(0, num_documents, _RANGE)]
    with (
        closing(_Links(len(ranges), "document")) as unjoined,
        closing(_Links(len(ranges), "earlier")) as pointers,
        closing(_Links(len(ranges), "document")) as final,
    ):
        for block in links:
            unjoined.put(block["document"], block["earlier"])
        for documents in reversed(ranges):
            for later, lowest in _joined(documents, unjoined):
                is_final = lowest >= documents.start
                final.put(later[is_final], lowest[is_final])
                pointers.put(later[~is_final], lowest[~is_final])
        for documents in ranges:
            heads = np.arange(documents.start, documents.stop)
            for own, head in final.of(documents):
                heads[own - documents.start] = head
                yield rows_with(LINK, own, head)
            for later, own in pointers.of(documents):
                final.put(later, heads[own - documents.start])


class _Links(Spool):
    """Links, filed under the range that one of their ends lies in."""

    def __init__(self, ranges: int, end: str) -> None:
        super().__init__(ranges)
        self._end = end

    def put(self, documents: Int64s, earlier: Int64s) -> None:
        links = rows_with(LINK, documents, earlier)
        self.add(links, links[self._end] // _RANGE)

    def of(self, documents: range) -> Iterator[tuple[Int64s, Int64s]]:
        for piece in self.pieces(documents.start // _RANGE):
            links = np.frombuffer(piece, LINK)
            for first in range(0, len(links), _BLOCK):
                yield links["document"][first : first + _BLOCK], links["earlier"][first : first + _BLOCK]


def _joined(documents: range, links: _Links) -> Iterator[tuple[Int64s, Int64s]]:
    """Blocks of these documents, each with the lowest that its group is linked to, if that is another."""
    first, parents = documents.start, np.arange(len(documents))  # a forest: each has a lower place than its children

    def roots_of(places: Int64s) -> Int64s:
        while not np.array_equal(roots := parents[places], above := parents[roots]):
            parents[places] = above
        return roots

    for own, earlier in links.of(documents):
        ends = np.stack([own, earlier])[:, earlier >= first] - first
        while ends.size:
            ends = roots_of(ends)
            ends = ends[:, ends[0] != ends[1]]
            np.minimum.at(parents, ends.max(axis=0), ends.min(axis=0))
    for places in numbers_in_blocks(len(documents), _BLOCK):
        roots_of(places)  # from here on, each one's parent is its root
    lowest = np.arange(first, documents.stop)
    for own, earlier in links.of(documents):
        np.minimum.at(lowest, parents[own - first], earlier)
    for own, earlier in links.of(documents):
        heirs = lowest[parents[own - first]]
        is_handed_on = (heirs < earlier) & (earlier < first)
        links.put(earlier[is_handed_on], heirs[is_handed_on])
    for places in numbers_in_blocks(len(documents), _BLOCK):
        places = places[lowest[parents[places]] < first + places]
        yield first + places, lowest[parents[places]]
