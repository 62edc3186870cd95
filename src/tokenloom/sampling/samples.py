"""`tl.Samples`: the public face of an order."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.order.interleaving import MAX_SAMPLES
from tokenloom.sampling.provenance import Piece
from tokenloom.sampling.sample_order import Order

_ITERATION_TOKENS = 1 << 20


class OutOfRange(TokenloomError, IndexError):
    pass


def checked_indices(indices: npt.ArrayLike, length: int, what: str) -> Int64s:
    """As in a list, negative indices count from the end."""
    array = np.asarray(indices)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TokenloomError(f"{what} are picked by whole numbers below {length:,}; got {indices!r:.80}.")
    outside = (array >= length) | (array < -length)
    if outside.any():
        raise OutOfRange(f"Index {array[outside][0]} is out of range: there are {length:,} {what}.")
    array = array.astype(np.int64)
    return np.where(array < 0, array + length, array)


class Samples:
    """A sequence of samples, each `seq_len + 1` token ids. Made by `Dataset.samples`."""

    def __init__(self, order: Order, num_samples: int | None) -> None:
        self._order = order
        self._is_one_pass = num_samples is None
        self._length = order.one_pass if num_samples is None else check_integer("num_samples", num_samples, 1)
        if self._length > MAX_SAMPLES:
            raise TokenloomError(f"num_samples is {self._length:,}; the limit is 2^52.")

    @property
    def seq_len(self) -> int:
        return self._order.seq_len

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Int64s:
        if isinstance(index, slice):
            return self.take(np.arange(*index.indices(self._length)))
        row: Int64s = self.take([index])[0]
        return row

    def __iter__(self) -> Iterator[Int64s]:
        step = _ITERATION_TOKENS // self.seq_len + 1
        for first in range(0, self._length, step):
            yield from self[first : first + step]

    def take(self, indices: npt.ArrayLike) -> Int64s:
        """A row for each index. Far quicker per row than indexing one at a time."""
        return self._order.rows(checked_indices(indices, self._length, "samples")).tokens.astype(np.int64)

    def locate(self, index: int) -> list[Piece]:
        """The pieces of a sample, in order: for each, its dataset, document, source file and row."""
        return self._order.pieces(checked_indices([index], self._length, "samples"))[0]

    def __repr__(self) -> str:
        return f"<Samples: {self._length:,} of seq_len {self.seq_len}, seed {self._order.seed}>"


def order_of(samples: Samples) -> Order:
    """How the rest of the package plans and reads rows."""
    return samples._order


def is_one_pass(samples: Samples) -> bool:
    """Whether `num_samples` was left out."""
    return samples._is_one_pass
