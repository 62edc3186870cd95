"""`tl.Samples`: the public face of an order, and the reading ahead that makes it quick to walk."""

import itertools
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.order.interleaving import MAX_SAMPLES
from tokenloom.sampling.provenance import Piece
from tokenloom.sampling.rows import Rows
from tokenloom.sampling.sample_order import Order

_ITERATION_TOKENS = 1 << 20
_ROWS_AT_ONCE = 1 << 14  # planning takes memory for each row, however short it is

_FEWEST_REQUESTS, _REMEMBERED = 4, 8
_CLOSE = 64  # steps of the grid
_GROWTH = 4
_MOST_ROWS, _MOST_TOKENS = 2048, 1 << 21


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
        self._num_samples = None if num_samples is None else check_integer("num_samples", num_samples, 1)
        self._fewest = self._num_samples or order.fewest_in_one_pass  # so many are served without working out `len`
        if self._fewest > MAX_SAMPLES:
            raise TokenloomError(f"`num_samples` is {self._fewest:,}; the limit is 2^52.")
        self._read_ahead = ReadAhead(order, MAX_SAMPLES if order.drawing.grouped else self._fewest)

    @property
    def _length(self) -> int:
        return self._num_samples or self._order.one_pass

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
        if type(index) is not int or not 0 <= index < self._fewest:  # the full check takes longer than a row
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
        _, found = self._order.indices_of(documents, self._length, np.array([begin]), np.array([end]))
        indices: list[int] = found.tolist()
        return indices

    def to_dataset(
        self, *, max_length: int | None = 1024, train_sampling_strategy: str = "random", allow_shuffle: bool = False
    ) -> Any:
        """These samples as a plain `datasets.Dataset` for TRL's `SFTTrainer`: `input_ids`, `labels` and `seq_lengths`.

        Args:
            max_length, train_sampling_strategy: those in the trainer's config, with its defaults. It is an error if
                they would cut the rows, or undo stages or an unshuffled order. `check_trainer` compares them.
            allow_shuffle: let the trainer undo those.
        """
        from tokenloom.sampling.hf_datasets import samples_as_dataset  # it loads `datasets`

        order, at_risk = self._order, None
        if has_stages(self):
            at_risk = "the stages of their blend"
        elif not order.shuffle:
            at_risk = "`shuffle=False`"
        elif any(source.first_shuffled_epoch for source in order.sources):
            at_risk = "the order that their config's sampling asks for"
        is_in_order = train_sampling_strategy == "sequential"
        return samples_as_dataset(order, self._length, max_length, is_in_order, None if allow_shuffle else at_risk)

    def __repr__(self) -> str:
        return f"<Samples: {self._length:,} of seq_len {self.seq_len}, seed {self._order.seed}>"


def order_of(samples: Samples) -> Order:
    """How the rest of the package plans and reads rows."""
    return samples._order


def is_one_pass(samples: Samples) -> bool:
    """Whether `num_samples` was left out."""
    return samples._num_samples is None


def has_stages(samples: Samples) -> bool:
    """Whether the weights or the exclusions change within these samples, so that their order matters."""
    order = order_of(samples)
    starts = [start * order.window for start, _ in order.stages] + [start for start, _ in order.exclusions]
    return any(0 < start < len(samples) * order.seq_len for start in starts)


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
    """Makes it cheap to ask for samples one at a time, or a few at a time, in order or at a stride.

    Planning and reading cost about as much for a hundred rows as for one. So once the latest requests lie close
    together on a grid, those that would follow on that grid are read with the one that was made. Threads that each take
    the next index arrive slightly out of order, which is why this looks for a grid and not for equal steps.

    The order's run has `length` samples. Several threads may share one of these.
    """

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

    @property
    def _memory(self) -> _Memory:
        return self._memories[self._order.pack_in_groups]

    @lazy
    def _memories(self) -> dict[bool, _Memory]:
        """What was read ahead is of no use once the order stops packing in groups."""
        return {True: _Memory(), False: _Memory()}
