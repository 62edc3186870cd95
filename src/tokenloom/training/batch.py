"""One rank's share of a training step."""

from typing import Any

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Int64s, ranges
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.lazy import lazy
from tokenloom.sampling.rows import Rows

IGNORED = -100  # what PyTorch's and Hugging Face's losses leave out
_LONG_SEQUENCE = 128


class Batch:
    """NumPy arrays of shape (rows, seq_len), unless said otherwise. Made by `Loader`."""

    input_ids: Int64s
    targets: Int64s  # already shifted; -100 where no loss is taken
    indices: Int64s  # each row's sample, for `samples.locate`; -1 for a row of padding
    step: int

    def __init__(self, rows: Rows, first: int, indices: Int64s, step: int) -> None:
        self._rows, self._first = rows, first
        self.indices, self.step = indices, step
        tokens = rows.tokens[first : first + len(indices)]
        self.input_ids = tokens[:, :-1].astype(np.int64)
        self.targets = tokens[:, 1:].astype(np.int64)
        if rows.untrained is not None:
            np.copyto(self.targets, IGNORED, where=rows.untrained[first : first + len(indices), 1:])

    def __len__(self) -> int:
        return len(self.indices)

    @lazy
    def cu_seqlens(self) -> npt.NDArray[np.int32]:
        """FlashAttention's layout: the bounds of the documents in the flattened rows. Padding is a sequence too."""
        begin, size = self._first * self.input_ids.shape[1], self.input_ids.size
        starts = self._rows.sequence_starts
        low, high = np.searchsorted(starts, (begin, begin + size))
        bounds = np.full(high - low + 1, size, np.int32)
        bounds[:-1] = starts[low:high] - begin
        return bounds

    @property
    def max_seqlen(self) -> int:
        return int(np.diff(self.cu_seqlens).max())

    @lazy
    def position_ids(self) -> Int64s:
        """From 0 at the start of each row and of each document."""
        lengths = np.diff(self.cu_seqlens).astype(np.int64)
        if len(lengths) * _LONG_SEQUENCE > self.input_ids.size:
            return ranges(np.zeros_like(lengths), lengths).reshape(self.input_ids.shape)
        counting = np.arange(self.input_ids.shape[1])  # a few large copies beat arithmetic on every token
        return np.concatenate([counting[:length] for length in lengths.tolist()]).reshape(self.input_ids.shape)

    def micro_batches(self, size: int) -> list["Batch"]:
        """Consecutive batches of `size` rows, for gradient accumulation."""
        if len(self) % check_integer("size", size, 1):
            raise TokenloomError(f"This rank's {len(self)} rows do not divide into micro-batches of {size}.")
        starts = range(0, len(self), size)
        return [Batch(self._rows, self._first + n, self.indices[n : n + size], self.step) for n in starts]

    def __getstate__(self) -> dict[str, Any]:
        raise TokenloomError("A Batch refers to open shards and cannot be pickled. Send its arrays instead.")

    def __repr__(self) -> str:
        return f"<Batch: step {self.step}, shape {self.input_ids.shape}>"
