"""`tl.Samples`: the public face of an order."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.order.interleaving import MAX_SAMPLES
from tokenloom.sampling.provenance import Piece
from tokenloom.sampling.read_ahead import ReadAhead
from tokenloom.sampling.sample_order import Order

_ITERATION_TOKENS = 1 << 20
_ROWS_AT_ONCE = 1 << 14  # planning takes memory for each row, however short it is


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
            raise TokenloomError(f"`num_samples` is {self._length:,}; the limit is 2^52.")
        self._read_ahead = ReadAhead(order, self._length)

    @property
    def seq_len(self) -> int:
        """The inputs in a sample, which has one more token for the last target."""
        return self._order.seq_len

    @property
    def source_names(self) -> list[str]:
        """The name of each source, in the order of the config. `Batch.sources` holds places in this list."""
        return [source.name for source in self._order.mix.sources]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int | slice) -> Int64s:
        if isinstance(index, slice):
            return self.take(np.arange(*index.indices(self._length)))
        if type(index) is not int or not 0 <= index < self._length:  # the full check takes longer than a row
            index = int(checked_indices([index], self._length, "samples")[0])
        rows, place = self._read_ahead.rows([index])
        row: Int64s = rows.tokens[place].astype(np.int64)
        return row

    def __iter__(self) -> Iterator[Int64s]:
        step = _ITERATION_TOKENS // self.seq_len + 1
        for first in range(0, self._length, step):
            yield from self[first : first + step]

    def take(self, indices: npt.ArrayLike) -> Int64s:
        """A row for each index. Far quicker per row than asking for scattered samples one at a time.

        Args:
            indices: of samples, in any order. Negative ones count from the end.
        """
        checked = checked_indices(indices, self._length, "samples")
        rows = np.empty((len(checked), self.seq_len + 1), np.int64)
        for first in range(0, len(checked), _ROWS_AT_ONCE):
            rows[first : first + _ROWS_AT_ONCE] = self._order.rows(checked[first : first + _ROWS_AT_ONCE]).tokens
        return rows

    def locate(self, index: int) -> list[Piece]:
        """The pieces of a sample, in order: for each, its dataset, document, source file and row.

        Args:
            index: of the sample, such as one of `Batch.indices`.
        """
        return self._order.pieces(checked_indices([index], self._length, "samples"))[0]

    def indices_of(self, document: int, begin: int = 0, end: int | None = None) -> list[int]:
        """The samples that hold a part of a document, ascending: the inverse of `locate`. It never walks the run.

        Args:
            document: its number in the dataset, from 0, such as a `Piece.index`.
            begin, end: look only for tokens `[begin, end)` of the document; all of it by default.
        """
        documents = checked_indices([document], self._order.mix.documents.num_documents, "documents")
        begin = min(check_integer("begin", begin, 0), sys.maxsize)
        end = sys.maxsize if end is None else min(check_integer("end", end, begin), sys.maxsize)
        indices: list[int] = self._order.indices_of(documents, self._length, np.array([begin]), np.array([end]))[
            1
        ].tolist()
        return indices

    def to_dataset(
        self, *, max_length: int | None = 1024, train_sampling_strategy: str = "random", allow_shuffle: bool = False
    ) -> Any:
        """These samples as a plain `datasets.Dataset` for TRL's `SFTTrainer`: `input_ids`, `labels` and `seq_lengths`.

        Args:
            max_length, train_sampling_strategy: those in the trainer's config, with its defaults. It is an error if
                they would cut the rows, or undo stages or `shuffle=False`.
            allow_shuffle: let the trainer undo those.
        """
        from tokenloom.sampling.hf_datasets import samples_as_dataset  # it loads `datasets`

        ordered_by = (
            "the stages of their blend" if has_stages(self) else None if self._order.shuffle else "`shuffle=False`"
        )
        is_safe = allow_shuffle or train_sampling_strategy == "sequential"
        return samples_as_dataset(self._order, self._length, max_length, None if is_safe else ordered_by)

    def __repr__(self) -> str:
        return f"<Samples: {self._length:,} of seq_len {self.seq_len}, seed {self._order.seed}>"


def order_of(samples: Samples) -> Order:
    """How the rest of the package plans and reads rows."""
    return samples._order


def is_one_pass(samples: Samples) -> bool:
    """Whether `num_samples` was left out."""
    return samples._is_one_pass


def has_stages(samples: Samples) -> bool:
    """Whether the weights or the exclusions change within these samples, so that their order matters."""
    order = order_of(samples)
    starts = [start * order.window for start, _ in order.stages] + [start for start, _ in order.exclusions]
    return any(0 < start < len(samples) * order.seq_len for start in starts)
