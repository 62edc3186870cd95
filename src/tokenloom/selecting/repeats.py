"""How often each document is in a selection.

Every draw is a hash of the seed, the source and the document's number in it. So no library's upgrade changes a
selection, and neither does the size of the blocks.
"""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.order.permutation import Keys, subkeys
from tokenloom.storage.files import naming_failures

_COPIES_AT_ONCE = 1 << 18
_BIN_BITS = 16
_REPEAT_DRAW = 0  # a document's later draws rank its copies for a subset


class Chosen(NamedTuple):
    """Ascending documents of one source."""

    source: int
    documents: Int64s  # numbered as in the whole dataset
    lengths: Int64s
    copies: Int64s
    keys: Keys  # from which each document's draws follow

    def with_copies(self, copies: Int64s) -> "Chosen":
        """Those that have none are left out."""
        kept = np.flatnonzero(copies)
        return Chosen(self.source, self.documents[kept], self.lengths[kept], copies[kept], self.keys[kept])

    def each_copy(self) -> Iterator[tuple[Int64s, Int64s]]:
        """For each copy, its document's place here and its number among the copies. A bounded number at a time."""
        bounds = offsets_of(self.copies)
        for first in range(0, bounds[-1], _COPIES_AT_ONCE):
            numbers = np.arange(first, min(first + _COPIES_AT_ONCE, bounds[-1]))
            places = numbers if bounds[-1] == len(self.copies) else bounds.searchsorted(numbers, "right") - 1
            yield places, numbers - bounds[places]

    def ranks(self) -> Iterator[tuple[Int64s, Keys]]:
        """For each copy, its document's place here and a uniform number."""
        for places, numbers in self.each_copy():
            yield places, subkeys(self.keys[places], _REPEAT_DRAW + 1 + numbers)


def whole_copies(repeats: Array, keys: Keys) -> Int64s:
    """2.25 is 3 for a quarter of the documents, and 2 for the others."""
    uniform = (subkeys(keys, _REPEAT_DRAW) >> np.uint64(11)) / 2.0**53
    copies: Int64s = (np.floor(repeats) + (uniform < repeats % 1)).astype(np.int64)
    return copies


class Spool:
    """Keeps blocks in a temporary file, to be gone through more than once."""

    def __init__(self, file: IO[bytes], blocks: Iterable[Chosen]) -> None:
        self._file = file
        self._sources: list[int] = []
        self.documents: Counter[int] = Counter()  # by source
        self.has_copies = False
        for block in blocks:
            with naming_failures(tempfile.gettempdir()):
                for array in block[1:]:
                    np.save(file, array)
            self._sources.append(block.source)
            self.documents[block.source] += len(block.documents)
            self.has_copies |= bool((block.copies > 1).any())

    def __iter__(self) -> Iterator[Chosen]:
        self._file.seek(0)
        for source in self._sources:
            yield Chosen(source, *(np.load(self._file) for _ in Chosen._fields[1:]))


def subset(blocks: Spool, tokens: int) -> Iterator[tuple[Chosen, Int64s]]:
    """Each block, with how many copies of each document stay: those of lowest rank that together reach `tokens`."""
    last = np.uint64(_last_rank(blocks, tokens))
    for block in blocks:
        copies = np.zeros_like(block.copies)
        for places, ranks in block.ranks():
            np.add.at(copies, places[ranks <= last], 1)
        yield block, copies


def _last_rank(blocks: Spool, tokens: int) -> int:
    """One pass sums the tokens in bins of ranks. A second sorts only the bin in which the sum reaches `tokens`."""
    shift, binned = np.uint64(64 - _BIN_BITS), np.zeros(1 << _BIN_BITS, np.int64)
    for block in blocks:
        for places, ranks in block.ranks():
            np.add.at(binned, ranks >> shift, block.lengths[places])
    totals = offsets_of(binned)
    if tokens >= int(totals[-1]):
        return 2**64 - 1
    last_bin = int(totals.searchsorted(tokens)) - 1
    found = [
        (ranks[inside], block.lengths[places[inside]])
        for block in blocks
        for places, ranks in block.ranks()
        for inside in [np.flatnonzero(ranks >> shift == last_bin)]
    ]
    ranks, lengths = map(np.concatenate, zip(*found, strict=True))
    order = np.argsort(ranks)
    return int(ranks[order][np.cumsum(lengths[order]).searchsorted(tokens - totals[last_bin])])
