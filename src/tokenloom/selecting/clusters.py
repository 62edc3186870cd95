"""What `select` knows of pages, when it subtracts what `duplicates` found. A page is a document with all its copies.

The copies may have been found in another dataset that has the same shards. So a document goes by its address: its
number among all documents of the shards that were searched. What is known of each lies in files, to keep memory flat.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Int64s, numbers_in_blocks, offsets_of
from tokenloom.arrow_buffers import as_flags, as_numbers, in_one_chunk
from tokenloom.corpus.document_set import stand_ins
from tokenloom.corpus.stream import Stream
from tokenloom.deduplication.near_copies import mapped_zeros
from tokenloom.tree.node import Node, Selection
from tokenloom.tree.table import BLOCK_DOCUMENTS, DocumentTable

COPIES = "copies"
COUNTS_COPIES = "counts_copies"  # in the notes of a selection whose column of that name is ours
KEPT_BEST = "kept_best"  # in the notes of a selection that removed copies: the `best` of all its searches
_STAYING = "duplicate_of"
_LONGEST_CHAIN = 64  # of a copy of a copy, as several searches can give
_PASSED, _A_COPY_PASSED = 1, 2


def searched_for(copies: Node) -> Node | None:
    """The dataset in which `duplicates` found these documents. None if it did not."""
    search = _search_of(copies)
    return search.parent if search else None


def best_of(found: Sequence[Node]) -> str | None:
    """The `best` by which `duplicates` chose, if it is the same for all of these that it found."""
    bests = {search.notes.get("report", {}).get("best") for search in map(_search_of, found) if search}
    return bests.pop() if len(bests) == 1 else None


def _search_of(copies: Node) -> Selection | None:
    if copies.selection is None:
        return None
    evidence = copies.selection.evidence
    if copies.selection.command == "duplicates" and evidence and _STAYING in evidence.schema.names:
        return copies.selection
    return _search_of(copies.selection.parent)


def is_counted(node: Node) -> bool:
    """Whether it has our column `copies`, and not a user's."""
    return any(each.selection and each.selection.notes.get(COUNTS_COPIES) for each in node.selections())


class EarlierCopies:
    """How many documents each already stands for."""

    def __init__(self, node: Node) -> None:
        self._table = DocumentTable(node) if is_counted(node) else None

    def of(self, documents: Int64s) -> Int64s:
        if self._table is None or not len(documents):
            return np.ones_like(documents)
        counts = in_one_chunk(self._table.rows(documents, [COPIES])[0]).cast(pa.int64(), safe=False)
        return np.where(as_flags(counts.is_valid()), as_numbers(counts), 1)  # null in other members of a blend


class DroppedPages:
    """Counts the pages that a filter drops after their copies were removed, though a copy might have passed it."""

    def __init__(self, node: Node, where: str) -> None:
        self._stream, self._earlier = node.stream, EarlierCopies(node)
        notes = (each.selection.notes for each in node.selections() if each.selection)
        bests = [each.get(KEPT_BEST) for each in notes if each.get(COUNTS_COPIES)]
        self._may_lose = not all(best and _is_lower_bound(where, best) for best in bests)
        addresses = sum(shard.num_documents for shard in node.shards) if self._may_lose else 0
        self._is_dropped = np.zeros(addresses, np.bool_)

    def see(self, dropped: Int64s) -> None:
        if self._may_lose and len(pages := dropped[self._earlier.of(dropped) > 1]):
            self._is_dropped[self._stream.addresses(*self._stream.locate(pages))] = True

    def count(self) -> int:
        return int(np.count_nonzero(self._is_dropped))


def _is_lower_bound(where: str, best: str) -> bool:
    """Whether the filter only asks for a high value of `best`, so that no copy passes where the best one fails."""
    first = best.split(",")[0] if re.match(r"\s*\w+\s*,", best) else best  # the others only break ties
    value, condition = (re.sub(r"\s", "", text) for text in (first, where))
    return bool(re.fullmatch(rf"({re.escape(value)}|percentile\({re.escape(value)}\))>=?(-?[\d.]+|'[^']*')", condition))


class Clusters:
    """Which documents are copies of which. `found` are results of `duplicates`, each with the dataset it searched."""

    def __init__(self, node: Node, found: Sequence[tuple[Node, Node]], scratch: str) -> None:
        files = {storage.file_id(shard.tokens.file.path): shard for _, each in found for shard in each.shards}
        self._shards, self._stream, self._earlier = list(files.values()), node.stream, EarlierCopies(node)
        self._bounds = offsets_of([shard.num_documents for shard in self._shards])
        self._starts = self._starts_of(node.stream)
        # One more, which stands for every document that was not searched.
        self._count = int(self._bounds[-1]) + 1
        self._stays_as = mapped_zeros(f"{scratch}/stays-as", (self._count,))  # an address plus one, or 0 for no copy
        self._sizes = mapped_zeros(f"{scratch}/sizes", (self._count,))
        self._marks = mapped_zeros(f"{scratch}/marks", (self._count,), np.uint8)
        for selection, searched in found:
            self._link(selection, searched)
        for block in self._blocks():
            copies = block[self._stays_as[block] > 0]
            roots = self._ends_of_chains(copies)
            self._stays_as[copies] = roots + 1
            np.add.at(self._sizes, roots[roots != copies], self._sizes[copies[roots != copies]])

    def sizes(self, documents: Int64s) -> Int64s:
        """For each document, how many its page has, itself included."""
        return np.maximum(self._sizes[self._next(self._own_addresses(documents))], self._earlier.of(documents))

    def see_passing(self, documents: Int64s) -> None:
        """Be told of documents that the filter has passed."""
        addresses = self._own_addresses(documents)
        is_copy = self._stays_as[addresses] > 0
        self._marks[addresses[~is_copy]] |= _PASSED
        self._marks[self._next(addresses[is_copy])] |= _A_COPY_PASSED

    def count_lost(self) -> int:
        """How many pages go because only copies passed the filter. One that stays in another dataset is not lost."""
        is_ours = np.isin(self._bounds[:-1], self._starts)
        lost = (block[self._marks[block] == _A_COPY_PASSED] for block in self._blocks())
        return sum(int(is_ours[self._bounds.searchsorted(each, "right") - 1].sum()) for each in lost)

    def _link(self, copies: Node, searched: Node) -> None:
        table, earlier, starts = DocumentTable(copies), EarlierCopies(searched), self._starts_of(searched.stream)
        of_copies = EarlierCopies(copies) if is_counted(searched) else earlier
        own_starts = self._starts_of(copies.stream)
        for rows in table.blocks(["document", _STAYING]):
            numbers, staying = as_numbers(rows[0]), as_numbers(rows[1])
            ours = self._addresses(copies.stream, own_starts, numbers)
            theirs = self._addresses(searched.stream, starts, staying)
            self._sizes[ours] = np.maximum(self._sizes[ours], of_copies.of(numbers))
            self._sizes[theirs] = np.maximum(self._sizes[theirs], earlier.of(staying))
            is_new = self._stays_as[ours] == 0
            self._stays_as[ours[is_new]] = theirs[is_new] + 1

    def _ends_of_chains(self, addresses: Int64s) -> Int64s:
        """Follow each copy to the document that stays. A circle, from two searches, ends at its least address."""
        for _ in range(_LONGEST_CHAIN):
            addresses, before = self._next(addresses), addresses
            if np.array_equal(addresses, before):
                return addresses
        least = addresses
        for _ in range(_LONGEST_CHAIN):
            least = np.minimum(least, addresses := self._next(addresses))
        return least

    def _next(self, addresses: Int64s) -> Int64s:
        stays_as = self._stays_as[addresses]
        return np.where(stays_as > 0, stays_as - 1, addresses)

    def _blocks(self) -> Iterator[Int64s]:
        return numbers_in_blocks(self._count, BLOCK_DOCUMENTS)

    def _starts_of(self, stream: Stream) -> Int64s:
        """The first address of each of its shards, or -1."""
        return np.array([self._bounds[twins[0]] if twins else -1 for twins in stand_ins(stream.shards, self._shards)])

    def _own_addresses(self, documents: Int64s) -> Int64s:
        return self._addresses(self._stream, self._starts, documents)

    def _addresses(self, stream: Stream, starts: Int64s, documents: Int64s) -> Int64s:
        places, numbers = stream.locate(documents)
        return np.where(starts[places] < 0, self._count - 1, starts[places] + numbers)
