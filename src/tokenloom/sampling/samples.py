"""Sample i as a pure function of the data, the seed and i."""

import copy
import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Int64s, offsets_of
from tokenloom.errors import TokenloomError, check_choice, check_integer
from tokenloom.order.interleaving import MAX_SAMPLES, Schedule
from tokenloom.order.permutation import key_of, permute, subkeys
from tokenloom.sampling.layouts import BestFit, Concat
from tokenloom.sampling.provenance import Piece, pieces_of
from tokenloom.sampling.rows import AddressSpace, Rows
from tokenloom.sampling.stream import Mix, Source

PACKINGS = ("concat", "best_fit")
MAX_TOKENS_AT_ONCE = 1 << 31  # `cu_seqlens` is int32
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


class Order:
    """The machinery behind `Samples`, which the loader and the planner also use."""

    def __init__(self, mix: Mix, seq_len: int, seed: int, shuffle: bool, packing: str, overlong: str) -> None:
        check_choice("packing", packing, PACKINGS)
        check_choice("overlong", overlong, ("split", "truncate", "drop"))
        if overlong != "split" and packing == "concat":
            raise TokenloomError(f'overlong="{overlong}" applies to whole documents. Pass packing="best_fit" too.')
        self.seq_len, self.seed = check_integer("seq_len", seq_len, 1), check_integer("seed", seed)
        if self.seq_len >= MAX_TOKENS_AT_ONCE:
            raise TokenloomError(f"seq_len is {seq_len:,}; the limit is 2^31.")
        self.shuffle, self.packing, self.overlong = bool(shuffle), packing, overlong
        drawn = [n for n in range(len(mix.sources)) if any(weights[n] for _, weights in mix.stages)]
        self.sources = [mix.sources[n] for n in drawn]
        # Of stages that begin within one sample, the last holds.
        by_start = {
            min(-(-tokens // self.seq_len), MAX_SAMPLES): [weights[n] for n in drawn] for tokens, weights in mix.stages
        }
        self.stages: list[tuple[int, list[Fraction]]] = list(by_start.items())
        self.schedule = Schedule(self.stages)
        streams = [source.stream for source in self.sources]
        self.layout = Concat(streams, self.seq_len) if packing == "concat" else BestFit(streams, self.seq_len, overlong)
        for source, rows in zip(self.sources, self.layout.rows_per_epoch, strict=True):
            if not rows:
                raise self._too_short(source)
        self.space = AddressSpace(streams)
        seeds = [self.seed if source.seed is None else source.seed for source in self.sources]
        self.keys = np.array(
            [key_of(n, stream.fingerprint) for n, stream in zip(seeds, streams, strict=True)], np.uint64
        )
        overrides, default = [source.first_shuffled_epoch for source in self.sources], 0 if shuffle else math.inf
        self.first_shuffled = np.array([default if each is None else each for each in overrides], np.float64)
        self._in_turn = False

    @property
    def one_pass(self) -> int:
        return int(self.layout.rows_per_epoch.sum())

    def for_evaluation(self) -> "Order":
        """Every source once, in order and to its last token, whatever its weight."""
        order = copy.copy(self)
        order._in_turn = True
        if self.packing == "concat":
            order.layout = Concat([source.stream for source in self.sources], self.seq_len, keep_tail=True)
        return order

    def rows(self, indices: Int64s, separate_documents: bool = False) -> Rows:
        """Planned, but not yet read. Index -1 gives a row of padding."""
        real = np.flatnonzero(indices >= 0)
        runs = self.layout.runs(*self._draw(indices[real]))
        separate_documents |= self.packing == "best_fit"
        return Rows(self.space, runs._replace(row=real[runs.row]), len(indices), self.seq_len, separate_documents)

    def pieces(self, indices: Int64s) -> list[list[Piece]]:
        return pieces_of(self.rows(indices), [self.sources[n].name for n in self._draw(indices)[0]])

    def _draw(self, indices: Int64s) -> tuple[Int64s, Int64s, Int64s]:
        """Each sample's source, its row in that source, and how far the source's stream is rotated."""
        if self._in_turn:
            bounds = offsets_of(self.layout.rows_per_epoch)
            sources = np.searchsorted(bounds, indices, "right") - 1
            return sources, indices - bounds[sources], np.zeros_like(indices)
        sources, draws = self.schedule.locate(indices)
        sizes = self.layout.rows_per_epoch[sources]
        epochs, rows = np.divmod(draws, sizes)
        keys = subkeys(self.keys[sources], epochs)
        shuffled = epochs >= self.first_shuffled[sources]
        rows[shuffled] = permute(rows[shuffled], sizes[shuffled], keys[shuffled])
        return sources, rows, np.where(shuffled & (epochs > 0), (keys >> 1).astype(np.int64), 0)

    def _too_short(self, source: Source) -> TokenloomError:
        tokens = source.stream.num_tokens
        if self.packing == "concat":
            fault = f"has {tokens:,} tokens, and one sample of seq_len {self.seq_len:,} needs {self.seq_len + 1:,}"
        else:
            fault = f"has {tokens:,} tokens, and no document that fits seq_len {self.seq_len:,}"
        return TokenloomError(f'"{source.name}" {fault}. Change seq_len, add data, or give it weight 0.')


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
