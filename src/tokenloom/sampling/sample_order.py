"""Sample i as a pure function of the data, the seed and i."""

import copy
import math
from fractions import Fraction

import numpy as np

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
