"""Read planned rows from their shards: the tokens, and when asked, the loss mask and the document bounds."""

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, groups
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.sampling.layouts import Runs
from tokenloom.sampling.stream import Segment, Stream
from tokenloom.shards.base import Shard
from tokenloom.storage.random_access import overlapped


class AddressSpace(PicklesLightly):
    """The streams of a mix, back to back."""

    def __init__(self, streams: list[Stream]) -> None:
        self.stream = Stream([segment for stream in streams for segment in stream.segments])
        shards = [segment.shard for segment in self.stream.segments]
        dtype = np.result_type(np.uint8, *{shard.tokens.dtype for shard in shards})
        self.dtype = dtype if dtype.kind in "iu" else np.dtype(np.int64)
        self.has_loss_mask = any(shard.has_loss_mask for shard in shards)
        tokenizers = (shard.description.tokenizer for shard in shards if shard.description)
        self.pad_id: int = next((each["eos_id"] for each in tokenizers if each and each["eos_id"] is not None), 0)

    @lazy
    def _shifts(self) -> Int64s:
        firsts: Int64s = np.array([each.first_token for each in self.stream.segments])
        return firsts - self.stream.token_bounds[:-1]

    def by_segment(self, runs: Runs) -> list[tuple[Segment, Runs]]:
        """The same runs, each within one segment and counted in its shard's tokens."""
        bounds = self.stream.token_bounds
        runs, segments = runs.cut(lambda positions: np.searchsorted(bounds, positions, "right") - 1, bounds.__getitem__)
        runs = runs._replace(start=runs.start + self._shifts[segments])
        return [(self.stream.segments[number], runs.pick(places)) for number, places in groups(segments)]


class Rows:
    """`count` rows of `seq_len + 1` tokens. What no run covers is padding."""

    def __init__(self, space: AddressSpace, runs: Runs, count: int, seq_len: int, separate_documents: bool) -> None:
        self._space, self._count, self._width = space, count, seq_len + 1
        self._separate_documents = separate_documents
        self._parts = space.by_segment(runs)
        self._filled = np.bincount(runs.row, runs.length, count).astype(np.int64)

    @lazy
    def tokens(self) -> Array:
        """In the narrowest type that holds them."""
        if len(self._parts) == 1 and len((runs := self._parts[0][1]).row) == self._count:
            in_place = (runs.length == self._width).all() and (runs.row == np.arange(self._count)).all()
            if in_place and (rows := self._parts[0][0].shard.tokens.windows(runs.start, self._width)) is not None:
                return rows
        rows = np.empty((self._count, self._width), self._space.dtype)
        rows[self._filled < self._width] = self._space.pad_id
        singly: list[tuple[Shard, int, int, int, int]] = []
        for segment, runs in self._parts:
            whole = runs.length == self._width
            windows = segment.shard.tokens.windows(runs.start[whole], self._width) if whole.any() else None
            if windows is not None:
                rows[runs.row[whole]] = windows
                if len(windows) == len(whole):
                    continue
                runs = runs.pick(np.flatnonzero(~whole))
            singly += _one_by_one(segment.shard, runs)

        def read(run: tuple[Shard, int, int, int, int]) -> None:
            shard, row, column, start, length = run
            rows[row, column : column + length] = shard.tokens.slice(start, start + length)

        overlapped(read, singly, self._space.stream.is_remote)
        return rows

    @lazy
    def pieces(self) -> list[tuple[Segment, Runs, Int64s]]:
        """The runs cut at document bounds, with the number of each one's document in its shard."""

        def cut(part: tuple[Segment, Runs]) -> tuple[Segment, Runs, Int64s]:
            segment, runs = part
            return segment, *runs.cut(segment.shard.document_at, segment.shard.offsets)

        return overlapped(cut, self._parts, self._space.stream.is_remote)

    @lazy
    def _piece_starts(self) -> tuple[Int64s, Int64s]:
        """The row and column where each piece of a document begins, and where each row's padding does."""
        pieces = Runs.join([runs for _, runs, _ in self.pieces])
        padded = np.flatnonzero(self._filled < self._width)
        return np.concatenate([pieces.row, padded]), np.concatenate([pieces.column, self._filled[padded]])

    @lazy
    def sequence_starts(self) -> Int64s:
        """Where attention must start afresh, as ascending places in the flattened inputs."""
        rows, columns = self._piece_starts
        seq_len = self._width - 1
        return np.sort((rows * seq_len + columns)[columns < seq_len])

    @lazy
    def untrained(self) -> Bools | None:
        """True for each token that is no one's target; None if all are."""
        padded = (self._filled < self._width).any()
        if not (padded or self._space.has_loss_mask or self._separate_documents):
            return None
        untrained = np.zeros((self._count, self._width), np.bool_)
        if padded:
            untrained |= np.arange(self._width) >= self._filled[:, None]

        def read(run: tuple[Shard, int, int, int, int]) -> None:
            shard, row, column, start, length = run
            untrained[row, column : column + length] = ~shard.loss_mask(start, start + length)

        masked = [(segment.shard, runs) for segment, runs in self._parts if segment.shard.has_loss_mask]
        overlapped(read, [run for part in masked for run in _one_by_one(*part)], self._space.stream.is_remote)
        if self._separate_documents:
            untrained[self._piece_starts] = True
        return untrained


def _one_by_one(shard: Shard, runs: Runs) -> list[tuple[Shard, int, int, int, int]]:
    return [(shard, row, column, start, length) for row, column, start, length in np.stack(runs, 1).tolist()]
