"""Rows as runs of tokens, and the arithmetic that cuts them up."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Int64s, ranges

LookUp = Callable[[Int64s], Int64s]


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

    def cut(self, part_at: LookUp, part_start: LookUp) -> tuple["Runs", Int64s]:
        """Split the runs at the bounds of parts (segments, documents). Also returns each new run's part."""
        end = self.start + self.length
        first, last = part_at(np.stack([self.start, end - 1]))
        counts = last - first + 1
        if (counts == 1).all():
            return self, first
        parts = ranges(first, counts)
        start = np.maximum(self.start.repeat(counts), part_start(parts))
        stop = np.roll(start, -1)  # where the next piece starts, but for each run's last
        stop[counts.cumsum()[counts > 0] - 1] = end[counts > 0]
        pieces = Runs(self.row.repeat(counts), (self.column - self.start).repeat(counts) + start, start, stop - start)
        filled = np.flatnonzero(pieces.length > 0)
        return (pieces, parts) if len(filled) == len(parts) else (pieces.pick(filled), parts[filled])

    def cut_at(self, bounds: Int64s) -> tuple["Runs", Int64s]:
        """`cut`, for parts whose ascending bounds are at hand."""
        return self.cut(lambda tokens: bounds.searchsorted(tokens, "right") - 1, lambda parts: bounds[parts])

    def cropped(self, first_columns: Int64s, width: int) -> "Runs":
        """What falls in `width` columns of each row, from the row's entry in `first_columns` on."""
        column = self.column - first_columns[self.row]
        low, high = np.maximum(column, 0), np.minimum(column + self.length, width)
        return Runs(self.row, low, self.start + low - column, high - low).pick(np.flatnonzero(low < high))


class Places(NamedTuple):
    """The way back from tokens to rows: a part of the `which`-th range asked for fills `[low, high)` of `row`."""

    which: Int64s
    row: Int64s
    low: Int64s
    high: Int64s

    def pick(self, places: Int64s) -> "Places":
        return Places(*(field[places] for field in self))

    @staticmethod
    def join(parts: list["Places"]) -> "Places":
        return Places(*(np.concatenate([np.zeros(0, np.int64), *(part[n] for part in parts)]) for n in range(4)))


def rounded_up(lengths: Int64s, multiple: int) -> Int64s:
    return lengths + -lengths % multiple


def windows_over(low: Int64s, high: Int64s, step: int, count: Int64s | int) -> Places:
    """Where each range `[low, high)` lies in `count` windows of `step + 1` tokens that overlap by one."""
    first, last = np.maximum((low - 1) // step, 0), np.minimum((high - 1) // step, count - 1)
    counts = np.where(low < high, np.maximum(last - first + 1, 0), 0)
    which, windows = np.repeat(np.arange(len(low)), counts), ranges(first, counts)
    before = windows * step
    return Places(which, windows, np.maximum(low[which] - before, 0), np.minimum(high[which] - before, step + 1))
