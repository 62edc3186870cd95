"""One source's documents, packed whole into rows."""

from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of, ranges
from tokenloom.lazy import lazy
from tokenloom.order.draws import Epochs
from tokenloom.order.packing import Trades, best_fit, compact_offsets
from tokenloom.order.runs import Places, Runs, windows_over
from tokenloom.sampling.stream import Stream


@dataclass(frozen=True)
class Waste:
    """What a packing does to one epoch of a source."""

    rows: int
    padding_tokens: int
    cut_documents: int
    dropped_documents: int
    dropped_tokens: int


class Packed:
    """Whole rows cut from long documents come first, then the best-fit rows of short documents and of the rests.

    Only numbers of documents are held. Where each lies is looked up in the stream when its row is read.
    """

    def __init__(self, stream: Stream, seq_len: int, overlong: str, shuffle_documents: bool) -> None:
        self._stream, self._seq_len, self._overlong = stream, seq_len, overlong
        lengths = stream.compact_lengths()
        lengths = lengths.astype(np.promote_types(lengths.dtype, np.min_scalar_type(seq_len)), copy=False)
        long = int(np.count_nonzero(lengths > seq_len))
        lengths = self._kept(lengths)
        tokens = int(lengths.sum(dtype=np.int64))
        self._whole_bounds = compact_offsets(lengths // seq_len)  # the running count of each document's whole rows
        self._whole_rows = int(self._whole_bounds[-1])
        rests = (lengths % seq_len).astype(np.min_scalar_type(seq_len))
        del lengths
        self._row_bounds, self._documents = best_fit(rests, seq_len)
        self._trades = Trades(rests) if shuffle_documents else None
        rows = self._whole_rows + len(self._row_bounds) - 1
        cut, dropped = (0, long) if overlong == "drop" else (long, 0)
        self.waste = Waste(rows, rows * seq_len - tokens, cut, dropped, stream.num_tokens - tokens)

    def runs(self, epochs: Epochs, rows: Int64s) -> Runs:
        """The runs of these rows, which are numbered by their place in `rows`."""
        whole, packed = np.flatnonzero(rows < self._whole_rows), np.flatnonzero(rows >= self._whole_rows)
        documents = _interval_of(self._whole_bounds, rows[whole])
        begin, end = self._extents(documents)
        start = begin + (rows[whole] - self._whole_bounds[documents].astype(np.int64)) * self._seq_len
        # Where a document goes on, its next token is a target.
        longest = self._seq_len + 1 if self._overlong == "split" else self._seq_len
        whole_runs = Runs(whole, np.zeros_like(start), start, np.minimum(end - start, longest))

        runs, slots = self._rests_in(rows[packed] - self._whole_rows)
        runs = runs._replace(row=packed[runs.row])
        if self._trades:
            documents = self._traded(self._documents[slots].astype(np.int64), runs.length, epochs.pick(runs.row))
            runs = runs._replace(start=self._stream.offsets(documents + 1) - runs.length)
        return Runs.join([whole_runs, runs])

    def places(self, epochs: Epochs, documents: Int64s, begins: Int64s, ends: Int64s) -> Places:
        """Where tokens `[begin, end)` of each document lie in its epoch."""
        kept = self._kept(self._stream.lengths_of(documents))
        ends, (whole_rows, rests) = np.minimum(ends, kept), np.divmod(kept, self._seq_len)
        whole = windows_over(begins, ends, self._seq_len, whole_rows)
        whole = whole._replace(row=whole.row + self._whole_bounds[documents[whole.which]].astype(np.int64))

        low, high = np.maximum(begins - (kept - rests), 0), ends - (kept - rests)
        which = np.flatnonzero(low < high)
        slots = self._slot_of[self._traded(documents[which], rests[which], epochs.pick(which), backwards=True)]
        rows = _interval_of(self._row_bounds, slots)
        runs, their_slots = self._rests_in(np.unique(rows))
        columns = runs.column[np.searchsorted(their_slots, slots)]
        return Places.join([whole, Places(which, self._whole_rows + rows, columns + low[which], columns + high[which])])

    def _kept(self, lengths: Array) -> Array:
        if self._overlong == "split":
            return lengths
        kept = lengths.copy()
        kept[lengths > self._seq_len] = self._seq_len if self._overlong == "truncate" else 0
        return kept

    def _rests_in(self, rows: Int64s) -> tuple[Runs, Int64s]:
        """The runs of best-fit rows before any trade, and each one's place in `_documents`."""
        first, end = self._row_bounds[np.stack([rows, rows + 1])].astype(np.int64)
        owners, slots = np.repeat(np.arange(len(rows)), end - first), ranges(first, end - first)
        begins, ends = self._extents(self._documents[slots].astype(np.int64))
        lengths = (ends - begins) % self._seq_len
        running = offsets_of(lengths)
        columns = running[:-1] - running[offsets_of(end - first)[owners]]
        return Runs(owners, columns, ends - lengths, lengths), slots

    def _traded(self, documents: Int64s, rests: Int64s, epochs: Epochs, backwards: bool = False) -> Int64s:
        if not self._trades:
            return documents
        return np.where(epochs.is_shuffled, self._trades.partners(documents, rests, epochs.key, backwards), documents)

    def _extents(self, documents: Int64s) -> Int64s:
        return self._stream.offsets(np.stack([documents, documents + 1]))

    @lazy
    def _slot_of(self) -> Array:
        """The inverse of `_documents`. Training never needs it."""
        slots = np.zeros(self._stream.num_documents, self._documents.dtype)
        slots[self._documents] = np.arange(len(self._documents), dtype=slots.dtype)
        return slots


def _interval_of(bounds: Array, numbers: Array) -> Int64s:
    # With numbers of a wider type, NumPy would convert all the bounds at each call.
    return bounds.searchsorted(numbers.astype(bounds.dtype), "right") - 1
