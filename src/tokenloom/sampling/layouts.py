"""How a source's tokens are laid out in rows: cut from the joined stream, or packed as whole documents.

All sources of a mix share one address space, their streams back to back, so that a batch is planned in a few NumPy
calls however many sources it draws on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Int64s, groups, offsets_of, ranges
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.order.packing import best_fit
from tokenloom.sampling.stream import Stream

# Answers for two rows of numbers, given the ascending run that each column belongs to.
LookUp = Callable[[Int64s, Int64s], Int64s]


class Runs(NamedTuple):
    """Tokens `[start, start + length)` go to `row` from `column` on."""

    row: Int64s
    column: Int64s
    start: Int64s
    length: Int64s

    def pick(self, places: Int64s) -> "Runs":
        return Runs(*(field[places] for field in self))

    @staticmethod
    def join(parts: list["Runs"]) -> "Runs":
        return Runs(*(np.concatenate([np.zeros(0, np.int64), *(part[n] for part in parts)]) for n in range(4)))

    def cut(self, part_at: LookUp, part_start: LookUp) -> tuple["Runs", Int64s, Int64s]:
        """Split the runs at the bounds of parts (segments, documents). Also returns each new run's part and old run."""
        end, old = self.start + self.length, np.arange(len(self.row))
        first, last = part_at(np.stack([self.start, end - 1]), old)
        counts = last - first + 1
        if (counts == 1).all():
            return self, first, old
        old, parts = np.repeat(old, counts), ranges(first, counts)
        low, high = part_start(np.stack([parts, parts + 1]), old)
        start = np.maximum(self.start[old], low)
        runs = Runs(
            self.row[old], self.column[old] + start - self.start[old], start, np.minimum(end[old], high) - start
        )
        filled = np.flatnonzero(runs.length > 0)
        return runs.pick(filled), parts[filled], old[filled]


@dataclass(frozen=True)
class Waste:
    """What a packing does to one epoch of a source."""

    rows: int
    padding_tokens: int
    cut_documents: int
    dropped_documents: int
    dropped_tokens: int


class Concat:
    """Windows of `seq_len + 1` tokens that overlap by one."""

    def __init__(self, streams: list[Stream], seq_len: int, keep_tail: bool = False) -> None:
        self._streams, self._seq_len, self._keep_tail = streams, seq_len, keep_tail
        self._sizes = np.array([stream.num_tokens for stream in streams], np.int64)
        self._bases = offsets_of(self._sizes)
        rounding_up = seq_len - 1 if keep_tail else 0
        self.rows_per_epoch = np.maximum(self._sizes - 1 + rounding_up, 0) // seq_len

    def runs(self, sources: Int64s, rows: Int64s, rotations: Int64s) -> Runs:
        sizes, bases = self._sizes[sources], self._bases[sources]
        start = (rotations % sizes + rows * self._seq_len) % sizes
        length = np.minimum(sizes - start, self._seq_len + 1)
        places = np.arange(len(rows))
        runs = Runs(places, np.zeros_like(places), bases + start, length)
        wrapped = np.flatnonzero(length <= self._seq_len)
        if self._keep_tail or not len(wrapped):
            return runs
        return Runs.join([runs, Runs(places, length, bases, self._seq_len + 1 - length).pick(wrapped)])

    def waste(self, source: int) -> Waste:
        bounds, rows = offsets_of(self._streams[source].document_lengths()), int(self.rows_per_epoch[source])
        cut = np.count_nonzero(bounds[:-1] // self._seq_len < (bounds[1:] - 1) // self._seq_len)
        return Waste(rows, 0, int(cut), 0, max(int(bounds[-1]) - 1 - rows * self._seq_len, 0))


class _Packed:
    """One source's documents in rows. Whole rows cut from long documents come first, then the best-fit rows."""

    def __init__(self, stream: Stream, seq_len: int, overlong: str) -> None:
        self._seq_len = seq_len
        # Where a document goes on, its next token is a target.
        self._longest_run = seq_len + 1 if overlong == "split" else seq_len
        lengths = stream.document_lengths()
        self._bounds = offsets_of(lengths)
        is_long = lengths > seq_len
        kept = lengths if overlong == "split" else np.where(is_long, seq_len if overlong == "truncate" else 0, lengths)
        whole_rows, rests = np.divmod(kept, seq_len)
        self._long = np.flatnonzero(whole_rows)
        self._whole_bounds = offsets_of(whole_rows[self._long])
        long, tokens, with_rest = int(is_long.sum()), int(kept.sum()), np.flatnonzero(rests)
        rests = rests[with_rest]
        del lengths, kept, whole_rows  # each is 8 bytes per document
        self._row_bounds, items = best_fit(rests, seq_len)
        self._documents = with_rest[items]
        rows = int(self._whole_bounds[-1]) + len(self._row_bounds) - 1
        cut, dropped = (0, long) if overlong == "drop" else (long, 0)
        self.waste = Waste(rows, rows * seq_len - tokens, cut, dropped, stream.num_tokens - tokens)

    def runs(self, places: Int64s, rows: Int64s, base: int) -> list[Runs]:
        is_whole = rows < self._whole_bounds[-1]
        which = np.searchsorted(self._whole_bounds, rows[is_whole], "right") - 1
        documents = self._long[which]
        start = self._bounds[documents] + (rows[is_whole] - self._whole_bounds[which]) * self._seq_len
        length = np.minimum(self._bounds[documents + 1] - start, self._longest_run)
        whole = Runs(places[is_whole], np.zeros_like(start), base + start, length)

        packed = rows[~is_whole] - self._whole_bounds[-1]
        counts = self._row_bounds[packed + 1] - self._row_bounds[packed]
        documents = self._documents[ranges(self._row_bounds[packed], counts)]
        end = self._bounds[documents + 1]
        length = (end - self._bounds[documents]) % self._seq_len
        running = offsets_of(length)
        column = running[:-1] - np.repeat(running[offsets_of(counts)[:-1]], counts)
        return [whole, Runs(np.repeat(places[~is_whole], counts), column, base + end - length, length)]


class BestFit(PicklesLightly):
    """Rows of whole documents. They are the same in every epoch; only their order changes."""

    def __init__(self, streams: list[Stream], seq_len: int, overlong: str) -> None:
        self._streams, self._seq_len, self._overlong = streams, seq_len, overlong
        self._bases = offsets_of([stream.num_tokens for stream in streams])
        self.rows_per_epoch = np.array([packed.waste.rows for packed in self._packed], np.int64)

    @lazy
    def _packed(self) -> list[_Packed]:
        return [_Packed(stream, self._seq_len, self._overlong) for stream in self._streams]

    def runs(self, sources: Int64s, rows: Int64s, rotations: Int64s) -> Runs:
        parts = (self._packed[each].runs(places, rows[places], self._bases[each]) for each, places in groups(sources))
        return Runs.join([runs for part in parts for runs in part])

    def waste(self, source: int) -> Waste:
        return self._packed[source].waste
