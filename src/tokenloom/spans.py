"""The `spans` column: for each document, `[begin, end)` pairs in characters of `Dataset.texts`, as Python slices."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Bools, Int64s, offsets_of, ranges
from tokenloom.arrow_buffers import as_arrow, as_flags, as_numbers, in_one_chunk
from tokenloom.errors import TokenloomError

SPANS = "spans"
SPANS_TYPE = pa.list_(pa.list_(pa.int64()))

Describe = Callable[[int], str]  # names the document of a row, for an error


@dataclass(frozen=True, eq=False)
class Spans:
    """Row k, a document, has `[begins[i], ends[i])` for i in `range(offsets[k], offsets[k + 1])`.

    They count from the start of their document: in characters, unless they are said to be in bytes or tokens.
    """

    begins: Int64s
    ends: Int64s
    offsets: Int64s

    @classmethod
    def of(cls, rows: Int64s, begins: Int64s, ends: Int64s, count: int) -> Self:
        """Spans in any order, each with its row, of which there are `count`."""
        order = np.argsort(rows, kind="stable")
        return cls(begins[order], ends[order], offsets_of(np.bincount(rows, minlength=count)))

    @classmethod
    def none(cls, count: int) -> Self:
        return cls(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(count + 1, np.int64))

    @classmethod
    def within(cls, bounds: Int64s, begins: Int64s, size: int) -> "Spans":
        """Spans of one size, at ascending places in rows that lie end to end. One that leaves its row is dropped."""
        spans = cls(begins, begins + size, begins.searchsorted(bounds))
        return spans.where(spans.ends <= bounds[spans.rows + 1]).moved(-bounds[:-1])

    @classmethod
    def from_arrow(cls, column: pa.Array | pa.ChunkedArray, describe: Describe) -> Self:
        """From lists of pairs of whole numbers, of any width. A null row has no spans."""
        try:
            column = in_one_chunk(column).cast(SPANS_TYPE)
        except pa.ArrowException as error:
            raise TokenloomError(
                f"The column {SPANS!r} is of type {column.type}, but must hold a list of [begin, end] pairs of whole "
                "numbers for each document, such as [[0, 5], [9, 12]]."
            ) from error
        offsets, pairs = offsets_of(_lengths_of(column)), column.flatten()
        is_wrong, numbers = _lengths_of(pairs) != 2, pairs.flatten()
        if not is_wrong.any() and numbers.null_count:
            is_wrong = as_flags(numbers.is_null()).reshape(-1, 2).any(axis=1)
        if is_wrong.any():
            wrong = int(is_wrong.argmax())
            row = int(offsets.searchsorted(wrong, "right")) - 1
            raise TokenloomError(f"{describe(row)}: the span {pairs[wrong].as_py()!r:.80} is not a pair [begin, end].")
        begins, ends = as_numbers(numbers).reshape(-1, 2).T
        return cls(begins, ends, offsets)

    def to_arrow(self) -> pa.Array:
        numbers = np.stack([self.begins, self.ends], axis=1, dtype=np.int64).ravel()
        pairs = pa.ListArray.from_arrays(as_arrow(np.arange(0, len(numbers) + 1, 2, dtype=np.int32)), as_arrow(numbers))
        return pa.ListArray.from_arrays(as_arrow(self.offsets.astype(np.int32)), pairs)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> list[tuple[int, int]]:
        own = slice(self.offsets[row], self.offsets[row + 1])
        return list(zip(self.begins[own].tolist(), self.ends[own].tolist(), strict=True))

    @property
    def counts(self) -> Int64s:
        return np.diff(self.offsets)

    @cached_property
    def rows(self) -> Int64s:
        """The row of each span."""
        return np.repeat(np.arange(len(self)), self.counts)

    def take(self, rows: Int64s) -> "Spans":
        counts = self.offsets[rows + 1] - self.offsets[rows]
        chosen = ranges(self.offsets[rows], counts)
        return Spans(self.begins[chosen], self.ends[chosen], offsets_of(counts))

    def where(self, is_kept: Bools) -> "Spans":
        """The same rows, with only some of the spans."""
        return Spans(self.begins[is_kept], self.ends[is_kept], offsets_of(is_kept)[self.offsets])

    def moved(self, by: int | Int64s) -> "Spans":
        """By one distance, or by one for each row."""
        steps = by[self.rows] if isinstance(by, np.ndarray) else by
        return Spans(self.begins + steps, self.ends + steps, self.offsets)

    def merged(self, touching: bool = False) -> "Spans":
        """Ascending, without empty spans, and with those that overlap made one; with `touching`, those that meet too.

        No span may begin below 0.
        """
        filled = self.where(self.ends > self.begins)
        if not len(filled.begins):
            return filled
        # With the rows laid end to end, one sort and one running maximum serve them all.
        shifts = filled.rows * (int(filled.ends.max()) + 1)
        order = np.argsort(filled.begins + shifts, kind="stable")
        begins, reached = filled.begins[order] + shifts, np.maximum.accumulate(filled.ends[order] + shifts)
        is_first = np.append(True, begins[1:] >= reached[:-1] + touching)
        ends = (reached - shifts)[np.append(is_first[1:], True)]
        return Spans((begins - shifts)[is_first], ends, offsets_of(is_first)[filled.offsets])

    def check_within(self, lengths: Int64s, describe: Describe) -> None:
        """Refuse a span that does not lie in its document. `lengths` are those of the texts, in characters."""
        is_wrong = (self.begins < 0) | (self.ends < self.begins) | (self.ends > lengths[self.rows])
        if is_wrong.any():
            wrong = int(is_wrong.argmax())
            row, begin, end = int(self.rows[wrong]), self.begins[wrong], self.ends[wrong]
            fault = "ends before it begins" if end < begin else f"lies outside its {lengths[row]:,} characters"
            raise TokenloomError(
                f"{describe(row)}: the span [{begin}, {end}] {fault}. A span is [begin, end] in the characters of "
                "`dataset.texts()`, as in a Python slice: not in bytes or tokens, and not a start and a length."
            )


def _lengths_of(lists: pa.Array) -> Int64s:
    bounds: Int64s = as_numbers(lists.offsets).astype(np.int64) if len(lists) else np.zeros(1, np.int64)
    lengths = bounds[1:] - bounds[:-1]
    return np.where(as_flags(lists.is_null()), 0, lengths) if lists.null_count else lengths
