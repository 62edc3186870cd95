"""Which source gives sample n of a blend, and how many has it given before? Computed directly, for any n.

The sources are the leaves of a Huffman tree of their weights. Each node sends `round(n * left / total)` of its first
n samples to the left, so every source's draws count 0, 1, 2, ... with no gap and no repeat. Each rounding is off by
at most a half, and weights up a Huffman tree grow at least as Fibonacci's numbers do, so in every prefix each source
is within (1 + 1 + 1/2 + 1/3 + 1/5 + ...) / 2 < 1.7 samples of its share.
"""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from tokenloom.arrays import Int64s, groups

MAX_SAMPLES = 1 << 52
_MAX_DENOMINATOR = 1 << 59  # leaves room for the remainder in `_divide`; a finer ratio is rounded to this


class Interleaving:
    def __init__(self, weights: Sequence[Fraction]) -> None:
        self._sources = len(weights)
        scale = math.lcm(*(weight.denominator for weight in weights))
        heap = [(int(weight * scale), number) for number, weight in enumerate(weights) if weight]
        heapq.heapify(heap)
        nodes: list[tuple[int, int, int, int]] = []  # numbered after the sources
        while len(heap) > 1:
            (left_weight, left), (right_weight, right) = heapq.heappop(heap), heapq.heappop(heap)
            share = Fraction(left_weight, left_weight + right_weight).limit_denominator(_MAX_DENOMINATOR)
            heapq.heappush(heap, (left_weight + right_weight, self._sources + len(nodes)))
            nodes.append((left, right, share.numerator, share.denominator))
        self._root = heap[0][1]
        self._nodes = np.array(nodes, np.int64).reshape(-1, 4)

    def locate(self, indices: Int64s) -> tuple[Int64s, Int64s]:
        """Each sample's source, and its number among that source's draws."""
        at, draws = np.full(len(indices), self._root), indices.copy()
        pending = np.flatnonzero(at >= self._sources)
        while len(pending):
            left, right, part, total = self._nodes[at[pending] - self._sources].T
            sent_left, remainder = _divide(draws[pending], part, total // 2, total)
            goes_left = remainder + part >= total
            at[pending] = np.where(goes_left, left, right)
            draws[pending] = np.where(goes_left, sent_left, draws[pending] - sent_left)
            pending = pending[at[pending] >= self._sources]
        return at, draws

    def indices_of(self, source: int, draws: Int64s) -> Int64s:
        """The inverse of `locate`: the sample that is each of these draws of a source, whose weight is not 0."""
        at, indices = source, draws
        while at != self._root:
            node, side = np.argwhere(self._nodes[:, :2] == at)[0].tolist()
            part, total = self._nodes[node, 2:]
            # The first sample after which the node has sent more than `indices` to this side.
            if side == 0:
                indices = _divide(indices, total, total - total // 2 - 1, part)[0]
            else:
                indices = _divide(indices, total, total // 2, total - part)[0]
            at = self._sources + node
        return indices

    def counts(self, length: int) -> Int64s:
        """How many of the first `length` samples each source gives."""
        counts = [0] * (self._sources + len(self._nodes))
        counts[self._root] = length
        for number, (left, right, part, total) in reversed(list(enumerate(self._nodes.tolist(), self._sources))):
            counts[left] = (counts[number] * part + total // 2) // total
            counts[right] = counts[number] - counts[left]
        return np.array(counts[: self._sources], np.int64)


def _divide(count: Int64s, part: Int64s, extra: Int64s, total: Int64s) -> tuple[Int64s, Int64s]:
    """`divmod(count * part + extra, total)`, exactly, though the product needs more than 64 bits.

    A float gets the quotient nearly right. The remainder of that estimate is small, so it survives the wrap-round
    of 64-bit products, and corrects it.
    """
    estimate = (count * (part / total)).astype(np.int64)
    correction, remainder = np.divmod(count * part + extra - estimate * total, total)
    return estimate + correction, remainder


class Schedule:
    """Interleavings one after another. In each, every source goes on from where it stopped."""

    def __init__(self, stages: Sequence[tuple[int, Sequence[Fraction]]]) -> None:
        """`stages` holds each one's first sample, ascending from 0, and its weights."""
        self._starts = np.array([start for start, _ in stages], np.int64)
        self._mixes = [Interleaving(weights) for _, weights in stages]
        self._drawn = [np.zeros(len(stages[0][1]), np.int64)]
        for mix, length in zip(self._mixes, np.diff(self._starts).tolist(), strict=False):
            self._drawn.append(self._drawn[-1] + mix.counts(length))

    def locate(self, indices: Int64s) -> tuple[Int64s, Int64s]:
        sources, draws = np.empty_like(indices), np.empty_like(indices)
        for stage, places in groups(np.searchsorted(self._starts, indices, "right") - 1):
            sources[places], within = self._mixes[stage].locate(indices[places] - self._starts[stage])
            draws[places] = self._drawn[stage][sources[places]] + within
        return sources, draws

    def indices_of(self, source: int, draws: Int64s) -> Int64s:
        """The inverse of `locate`, for draws that the source does give within `MAX_SAMPLES`."""
        before = np.array([drawn[source] for drawn in self._drawn])
        indices = np.empty_like(draws)
        for stage, places in groups(np.searchsorted(before, draws, "right") - 1):
            indices[places] = self._starts[stage] + self._mixes[stage].indices_of(source, draws[places] - before[stage])
        return indices

    def counts(self, length: int) -> Int64s:
        stage = int(np.searchsorted(self._starts, length, "right")) - 1
        return self._drawn[stage] + self._mixes[stage].counts(length - int(self._starts[stage]))
