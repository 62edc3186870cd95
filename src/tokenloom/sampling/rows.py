"""Read planned rows from their shards: the tokens, and when asked, the loss mask and the document bounds."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, ranges
from tokenloom.corpus.address_space import AddressSpace, Gather
from tokenloom.lazy import lazy
from tokenloom.order.runs import Runs, rounded_up
from tokenloom.sampling.packed import chosen_lengths

IGNORED = -100  # the target that PyTorch's and Hugging Face's losses leave out

# Whether a document of the address space is shut out of a row, for each row and document given.
ExclusionTest = Callable[[Int64s, Int64s], Bools]


class Pairs(NamedTuple):
    """Preference pairs: the row of each, and the columns where its two halves begin and end."""

    row: Int64s
    chosen_begin: Int64s
    chosen_end: Int64s
    rejected_begin: Int64s
    rejected_end: Int64s


class Rows:
    """Rows of `seq_len + 1` tokens. What no run covers is padding, and so is an excluded document.

    All arithmetic is done for the runs at once. What is left to do for each shard is one look-up or gather.

    In a row that `is_packed`, each run lies within one document, and no loss is taken across them. With a `multiple`
    above 1, a gap of padding follows each run up to the next multiple.
    """

    def __init__(
        self,
        space: AddressSpace,
        runs: Runs,
        sources: Int64s,
        seq_len: int,
        *,
        is_packed: Bools,
        separate_documents: bool,
        multiple: int,
        is_shuffled: bool,
        is_excluded: ExclusionTest | None,
    ) -> None:
        self.space, self._runs, self._count, self._width = space, runs, len(sources), seq_len + 1
        self.sources = sources  # each row's place in `Mix.sources`; -1 for a row of padding
        self._separate_documents, self._all_packed = is_packed | separate_documents, is_packed.all()
        self._is_shuffled, self._is_excluded = is_shuffled, is_excluded
        self._multiple, self._gaps = multiple, _gaps_after(runs, multiple, seq_len)
        self._num_tokens = np.bincount(runs.row, runs.length, self._count).astype(np.int64)
        self._filled = self._num_tokens + np.bincount(self._gaps.row, self._gaps.length, self._count).astype(np.int64)

    @lazy
    def tokens(self) -> Array:
        """In the narrowest type that holds them."""
        rows = np.empty((self._count, self._width), self.space.dtype)
        rows[self._num_tokens < self._width] = self.space.pad_id
        gather, _ = self._gathers
        if self._is_shuffled:
            gather.announce()
        gather.tokens_into(rows)
        self._blank_excluded(rows, self.space.pad_id)
        return rows

    @lazy
    def inputs_and_targets(self) -> Array:
        """A view of `tokens`, of shape (2, rows, seq_len): each row less its last token, and less its first."""
        tokens, shape = self.tokens, (2, self._count, self._width - 1)
        return np.ndarray(shape, tokens.dtype, tokens, strides=(tokens.itemsize, *tokens.strides))

    @lazy
    def untrained(self) -> Bools | None:
        """True for each token that is no one's target; None if all are."""
        padded, separates = (self._num_tokens < self._width).any(), self._separate_documents.any()
        if not (padded or self.space.has_loss_mask or separates or len(self._excluded)):
            return None
        untrained = np.zeros((self._count, self._width), np.bool_)
        if padded:
            untrained |= np.arange(self._width) >= self._filled[:, None]
            np.put(untrained, ranges(self._gaps.row * self._width + self._gaps.column, self._gaps.length), True)
        if self.space.has_loss_mask:
            _, gather = self._gathers
            gather.untrained_into(untrained, self.space.masked_shards)
        if separates:
            rows, columns = self._fresh_starts
            untrained[rows, columns] |= self._separate_documents[rows]
        self._blank_excluded(untrained, True)
        return untrained

    @lazy
    def sequence_starts(self) -> Int64s:
        """Where attention must start afresh, as ascending places in the flattened inputs."""
        rows, columns = self._fresh_starts
        seq_len = self._width - 1
        return np.sort((rows * seq_len + columns)[columns < seq_len])

    def gaps_before(self, places: Int64s) -> Int64s:
        """How much padding that rounds sequences up to a multiple lies before each place in the flattened inputs."""
        starts, totals = self._running_gaps
        return totals[starts.searchsorted(places)]

    @lazy
    def attention_costs(self) -> Int64s:
        """For each row, the sum of the squares of its sequences' lengths."""
        starts, seq_len = self.sequence_starts, self._width - 1
        lengths = np.diff(starts, append=self._count * seq_len)
        return np.add.reduceat(lengths * lengths, starts.searchsorted(np.arange(self._count) * seq_len))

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
            return Pairs(*np.zeros((5, 0), np.int64))
        runs, documents = self.pieces
        stream = self.space.stream
        begins, ends = stream.offsets(np.stack([documents, documents + 1]))
        order = np.lexsort((runs.column, runs.row))
        order = order[(self.space.pair_shards[stream.locate(documents)[0]] & (runs.start == begins))[order]]
        chosen = chosen_lengths(stream, documents[order])
        first, second = runs.column[order], runs.column[order] + rounded_up(chosen, self._multiple)
        return Pairs(runs.row[order], first, first + chosen, second, second + (ends - begins)[order] - chosen)

    @lazy
    def _running_gaps(self) -> tuple[Int64s, Int64s]:
        starts = self._gaps.row * (self._width - 1) + self._gaps.column
        order = np.argsort(starts)
        return starts[order], offsets_of(self._gaps.length[order])

    @lazy
    def _gathers(self) -> tuple[Gather, Gather]:
        return self.space.gathers(self._runs)

    @lazy
    def _by_document(self) -> tuple[Runs, Int64s]:
        return self.space.by_document(self._runs.pick(np.argsort(self._runs.start)))  # a search in order is quicker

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
        pieces, pairs = self._runs if self._all_packed else self._by_document[0], self.pairs
        padded = np.flatnonzero(self._filled < self._width)
        rows, columns = [pieces.row, padded], [pieces.column, self._filled[padded]]
        if self._multiple == 1:  # or else the halves are pieces of their own
            rows, columns = [*rows, pairs.row], [*columns, pairs.rejected_begin]
        return np.concatenate(rows), np.concatenate(columns)

    def _blank_excluded(self, rows: Array, value: int) -> None:
        if len(self._excluded):
            for row, column, _, length in np.stack(self._by_document[0].pick(self._excluded), 1).tolist():
                rows[row, column : column + length] = value


def _gaps_after(runs: Runs, multiple: int, seq_len: int) -> Runs:
    """The padding from the end of each run to the next multiple. Their `start` means nothing."""
    if multiple == 1:
        return Runs.join([])
    ends = runs.column + runs.length
    return Runs(runs.row, ends, ends, -ends % multiple).pick(np.flatnonzero((ends % multiple > 0) & (ends < seq_len)))
