"""Read planned rows from their shards: the tokens, and when asked, the loss mask and the document bounds."""

import itertools
from collections.abc import Callable

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.sampling.layouts import LookUp, Runs
from tokenloom.sampling.stream import Stream
from tokenloom.shards.base import Shard
from tokenloom.storage import overlapped


class AddressSpace(PicklesLightly):
    """The streams of a mix, back to back."""

    def __init__(self, streams: list[Stream]) -> None:
        self.stream = Stream([segment for stream in streams for segment in stream.segments])
        shards = [segment.shard for segment in self.stream.segments]
        dtype = np.result_type(np.uint8, *{shard.tokens.dtype for shard in shards})
        self.dtype = dtype if dtype.kind in "iu" else np.dtype(np.int64)
        self.masked_segments = np.array([shard.has_loss_mask for shard in shards])
        self.has_loss_mask = bool(self.masked_segments.any())
        tokenizers = (shard.description.tokenizer for shard in shards if shard.description)
        self.pad_id: int = next((each["eos_id"] for each in tokenizers if each and each["eos_id"] is not None), 0)

    @lazy
    def _shifts(self) -> Int64s:
        firsts: Int64s = np.array([each.first_token for each in self.stream.segments])
        return firsts - self.stream.token_bounds[:-1]

    def by_segment(self, runs: Runs) -> tuple[Runs, Int64s]:
        """The same runs, each within one segment and counted in its shard's tokens, and their ascending segments."""
        bounds = self.stream.token_bounds
        runs, segments, _ = runs.cut(lambda at, _: bounds.searchsorted(at, "right") - 1, lambda at, _: bounds[at])
        order = np.argsort(segments, kind="stable")
        return runs._replace(start=runs.start + self._shifts[segments]).pick(order), segments[order]

    def shards_of(self, segments: Int64s) -> list[tuple[Shard, slice]]:
        """Each stretch of equal numbers in `segments`, with its shard."""
        edges = np.flatnonzero(np.diff(segments, prepend=-1, append=-1))
        stretches = zip(segments[edges[:-1]].tolist(), itertools.pairwise(edges.tolist()), strict=True)
        return [(self.stream.segments[number].shard, slice(*stretch)) for number, stretch in stretches]


class Rows:
    """`count` rows of `seq_len + 1` tokens. What no run covers is padding.

    All arithmetic is done for the runs at once. What is left to do for each shard is one look-up or gather.
    """

    def __init__(self, space: AddressSpace, runs: Runs, count: int, seq_len: int, separate_documents: bool) -> None:
        self.space, self._count, self._width = space, count, seq_len + 1
        self._separate_documents = separate_documents
        self._runs, self._segments = space.by_segment(runs)
        self._filled = np.bincount(runs.row, runs.length, count).astype(np.int64)

    @lazy
    def tokens(self) -> Array:
        """In the narrowest type that holds them."""
        rows = np.empty((self._count, self._width), self.space.dtype)
        rows[self._filled < self._width] = self.space.pad_id
        unread = np.ones(len(self._segments), np.bool_)
        whole = np.flatnonzero(self._runs.length == self._width)
        runs = self._runs.pick(whole)
        for shard, stretch in self.space.shards_of(self._segments[whole]):
            if (windows := shard.tokens.windows(runs.start[stretch], self._width)) is not None:
                rows[runs.row[stretch]], unread[whole[stretch]] = windows, False
        self._fill(rows, np.flatnonzero(unread), lambda shard, begin, end: shard.tokens.slice(begin, end))
        return rows

    def _fill(self, rows: Array, which: Int64s, read: Callable[[Shard, int, int], Array]) -> None:
        """Read the runs at `which` into `rows`, one at a time: the way for files that are not mapped."""
        stream = self.space.stream

        def fill(run: list[int]) -> None:
            row, column, start, length, segment = run
            rows[row, column : column + length] = read(stream.segments[segment].shard, start, start + length)

        overlapped(fill, np.stack([*self._runs.pick(which), self._segments[which]], 1).tolist(), stream.is_remote)

    @lazy
    def pieces(self) -> tuple[Runs, Int64s, Int64s]:
        """The runs cut at document bounds, with each one's segment and its document's number in the shard."""

        def asking(ask: Callable[[Shard, Int64s], Int64s]) -> LookUp:
            def look_up(numbers: Int64s, owners: Int64s) -> Int64s:
                shards, is_remote = self.space.shards_of(self._segments[owners]), self.space.stream.is_remote
                answers = overlapped(lambda each: ask(each[0], numbers[:, each[1]]), shards, is_remote)
                return np.concatenate([numbers[:, :0], *answers], axis=1)

            return look_up

        runs, documents, old = self._runs.cut(asking(Shard.document_at), asking(Shard.offsets))
        return runs, self._segments[old], documents

    @lazy
    def _piece_starts(self) -> tuple[Int64s, Int64s]:
        """The row and column where each piece of a document begins, and where each row's padding does."""
        pieces = self.pieces[0]
        padded = np.flatnonzero(self._filled < self._width)
        return np.concatenate([pieces.row, padded]), np.concatenate([pieces.column, self._filled[padded]])

    @lazy
    def sequence_starts(self) -> Int64s:
        """Where attention must start afresh, as ascending places in the flattened inputs."""
        rows, columns = self._piece_starts
        seq_len = self._width - 1
        return np.sort((rows * seq_len + columns)[columns < seq_len])

    @property
    def has_sequence_starts(self) -> bool:
        """Whether anyone has asked for them."""
        return "sequence_starts" in vars(self)

    @lazy
    def untrained(self) -> Bools | None:
        """True for each token that is no one's target; None if all are."""
        padded = (self._filled < self._width).any()
        if not (padded or self.space.has_loss_mask or self._separate_documents):
            return None
        untrained = np.zeros((self._count, self._width), np.bool_)
        if padded:
            untrained |= np.arange(self._width) >= self._filled[:, None]
        if self.space.has_loss_mask:
            masked = np.flatnonzero(self.space.masked_segments[self._segments])
            self._fill(untrained, masked, lambda shard, begin, end: ~shard.loss_mask(begin, end))
        if self._separate_documents:
            untrained[self._piece_starts] = True
        return untrained
