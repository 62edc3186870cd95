"""Read planned rows from their shards: the tokens, and when asked, the loss mask and the document bounds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, groups
from tokenloom.lazy import lazy
from tokenloom.order.runs import Runs
from tokenloom.sampling.address_space import AddressSpace
from tokenloom.sampling.gather import Gather

# Whether a document of the address space is shut out of a row, for each row and document given.
ExclusionTest = Callable[[Int64s, Int64s], Bools]


class Pairs(NamedTuple):
    """Preference pairs. In `row`, columns `[begin, middle)` hold the chosen half and `[middle, end)` the rejected."""

    row: Int64s
    begin: Int64s
    middle: Int64s
    end: Int64s


class Rows:
    """Rows of `seq_len + 1` tokens. What no run covers is padding, and so is an excluded document.

    All arithmetic is done for the runs at once. What is left to do for each shard is one look-up or gather.
    """

    def __init__(
        self,
        space: AddressSpace,
        runs: Runs,
        sources: Int64s,
        seq_len: int,
        *,
        separate_documents: bool,
        is_shuffled: bool,
        is_excluded: ExclusionTest | None,
    ) -> None:
        self.space, self._runs, self._count, self._width = space, runs, len(sources), seq_len + 1
        self.sources = sources  # each row's place in `Mix.sources`; -1 for a row of padding
        self._separate_documents, self._is_shuffled, self._is_excluded = separate_documents, is_shuffled, is_excluded
        self._filled = np.bincount(runs.row, runs.length, self._count).astype(np.int64)

    @lazy
    def tokens(self) -> Array:
        """In the narrowest type that holds them."""
        rows = np.empty((self._count, self._width), self.space.dtype)
        rows[self._filled < self._width] = self.space.pad_id
        if self._is_shuffled:
            self._gather.announce()
        self._gather.tokens_into(rows)
        self._blank_excluded(rows, self.space.pad_id)
        return rows

    @lazy
    def untrained(self) -> Bools | None:
        """True for each token that is no one's target; None if all are."""
        padded = (self._filled < self._width).any()
        if not (padded or self.space.has_loss_mask or self._separate_documents or len(self._excluded)):
            return None
        untrained = np.zeros((self._count, self._width), np.bool_)
        if padded:
            untrained |= np.arange(self._width) >= self._filled[:, None]
        if self.space.has_loss_mask:
            masked = np.flatnonzero(self.space.masked_shards[self._gather.places])
            self._gather.each_into(untrained, masked, lambda shard, begin, end: ~shard.loss_mask(begin, end))
        if self._separate_documents:
            untrained[self._fresh_starts] = True
        self._blank_excluded(untrained, True)
        return untrained

    @lazy
    def sequence_starts(self) -> Int64s:
        """Where attention must start afresh, as ascending places in the flattened inputs."""
        rows, columns = self._fresh_starts
        seq_len = self._width - 1
        return np.sort((rows * seq_len + columns)[columns < seq_len])

    @property
    def has_sequence_starts(self) -> bool:
        """Whether anyone has asked for them."""
        return "sequence_starts" in vars(self)

    @lazy
    def pieces(self) -> tuple[Runs, Int64s]:
        """The runs cut at document bounds, with each one's document in the address space. None is excluded."""
        runs, documents = self._by_document
        kept = np.delete(np.arange(len(documents)), self._excluded)
        return runs.pick(kept), documents[kept]

    @lazy
    def pairs(self) -> Pairs:
        """In the order of rows and columns."""
        if not self.space.holds_pairs:
            return Pairs(*np.zeros((4, 0), np.int64))
        runs, documents = self.pieces
        places, numbers = self.space.stream.locate(documents)
        chosen_lengths = np.zeros_like(numbers)
        for place, at in groups(places):
            if self.space.pair_shards[place]:
                chosen_lengths[at] = self.space.stream.shards[place].pair_bounds(numbers[at])
        order = np.lexsort((runs.column, runs.row))
        order = order[self.space.pair_shards[places[order]]]
        row, begin, _, length = runs.pick(order)
        return Pairs(row, begin, begin + chosen_lengths[order], begin + length)

    @lazy
    def _gather(self) -> Gather:
        return Gather(self.space.stream, *self.space.by_shard(self._runs))

    @lazy
    def _by_document(self) -> tuple[Runs, Int64s]:
        return self.space.by_document(self._runs)

    @lazy
    def _excluded(self) -> Int64s:
        """Places in `_by_document`."""
        if self._is_excluded is None:
            return np.zeros(0, np.int64)
        runs, documents = self._by_document
        return np.flatnonzero(self._is_excluded(runs.row, documents))

    @lazy
    def _fresh_starts(self) -> tuple[Int64s, Int64s]:
        """The row and column where each piece of a document, each rejected half and each row's padding begins."""
        pieces, pairs = self._by_document[0], self.pairs
        padded = np.flatnonzero(self._filled < self._width)
        rows, columns = [pieces.row, pairs.row, padded], [pieces.column, pairs.middle, self._filled[padded]]
        return np.concatenate(rows), np.concatenate(columns)

    def _blank_excluded(self, rows: Array, value: int) -> None:
        if len(self._excluded):
            for row, column, _, length in np.stack(self._by_document[0].pick(self._excluded), 1).tolist():
                rows[row, column : column + length] = value
