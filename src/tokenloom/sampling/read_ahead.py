"""Makes it cheap to ask for samples one at a time, or a few at a time, in order or at a stride.

Planning and reading cost about as much for a hundred rows as for one. So once the latest requests lie close together on
a grid, those that would follow on that grid are read with the one that was made. Threads that each take the next index
arrive slightly out of order, which is why this looks for a grid and not for equal steps.
"""

import itertools
import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.sampling.rows import Rows
from tokenloom.sampling.sample_order import Order

_FEWEST_REQUESTS, _REMEMBERED = 4, 8
_CLOSE = 64  # steps of the grid
_GROWTH = 4
_MOST_ROWS, _MOST_TOKENS = 2048, 1 << 21


class _Block(NamedTuple):
    """The rows of several requests, one request after another."""

    firsts: range  # each request's first index
    shape: tuple[int, ...]  # how far each of a request's indices is from its first
    rows: Rows


class _Memory:
    """Its tuples are replaced whole and never changed, so only reading ahead needs the lock."""

    def __init__(self) -> None:
        self.latest: tuple[int, ...] = ()  # the first index of each of the latest requests
        self.blocks: tuple[_Block, ...] = ()  # the newest first
        self.lock = threading.Lock()

    def find(self, first: int, shape: tuple[int, ...]) -> tuple[Rows, int] | None:
        for block in self.blocks:
            if first in block.firsts and shape == block.shape:
                return block.rows, block.firsts.index(first) * len(shape)
        return None


class ReadAhead(PicklesLightly):
    """Reads rows of an order whose run has `length` samples. Several threads may share one."""

    def __init__(self, order: Order, length: int, separate_documents: bool = False) -> None:
        self._order, self._length, self._separate_documents = order, length, separate_documents
        self._most_rows = min(_MOST_TOKENS // order.seq_len, _MOST_ROWS)

    def rows(self, indices: Sequence[int]) -> tuple[Rows, int]:
        """Rows that hold these samples one after another, and the first one's place there. Copy what you hand on.

        There must be at least one index, and each must be a plain int from 0 to below `length`.
        """
        memory, first = self._memory, indices[0]
        shape = tuple([index - first for index in indices])
        memory.latest = latest = (*memory.latest[1 - _REMEMBERED :], first)
        if found := memory.find(first, shape):
            return found
        if len(self._likely_firsts(latest, shape)) < 2:
            return self._order.rows(np.array(indices), self._separate_documents), 0
        with memory.lock:
            if found := memory.find(first, shape):
                return found
            firsts = self._likely_firsts(latest, shape)
            rows = self._order.rows(np.add.outer(firsts, shape).ravel(), self._separate_documents)
            _ = rows.tokens
            memory.blocks = (_Block(firsts, shape, rows), *memory.blocks[:1])
        return rows, firsts.index(first) * len(shape)

    def _likely_firsts(self, latest: tuple[int, ...], shape: tuple[int, ...]) -> range:
        """The first indices of the latest request and of those likely to follow it. Empty if there is no telling."""
        first, steps = latest[-1], {later - earlier for earlier, later in itertools.pairwise(latest)}
        stride = math.gcd(*steps)
        if len(latest) < _FEWEST_REQUESTS or not stride or max(latest) - min(latest) > _CLOSE * stride:
            return range(0)
        blocks = self._memory.blocks  # few at first, so that a short walk wastes little
        count = min(_GROWTH * (len(blocks[0].firsts) if blocks else 1), self._most_rows // len(shape))
        backwards = range(first, -min(shape) - 1, -stride)
        if steps == {-stride}:
            return backwards[:count]
        # Requests that come out of order may still be behind this one.
        start = first if steps == {stride} else backwards[: min(count // 2, _CLOSE) + 1][-1]
        return range(start, self._length - max(shape), stride)[:count]

    @lazy
    def _memory(self) -> _Memory:
        return _Memory()
