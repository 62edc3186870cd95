"""The streams of a mix back to back, the way from their tokens to those of shards, and copying those into rows."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of
from tokenloom.corpus.edits import Untrained
from tokenloom.corpus.stream import Stream
from tokenloom.lazy import PicklesLightly
from tokenloom.order.runs import Runs
from tokenloom.shards.base import Shard
from tokenloom.storage import overlapped
from tokenloom.storage.random_access import reads_reach_the_disk

# A gather makes a copy on the way. More would fall out of the processor's cache, and less means more waits for the GIL.
_BYTES_AT_ONCE = 1 << 20


class AddressSpace(PicklesLightly):
    def __init__(self, streams: list[Stream]) -> None:
        self.stream = Stream.join(streams)
        self.first_documents = offsets_of([stream.num_documents for stream in streams])  # of each source
        shards, dtype = self.stream.run_shards, self.stream.dtype
        self.dtype = dtype if dtype.kind in "iu" else np.dtype(np.int64)
        self.masked_shards: Bools = np.array([shard.has_loss_mask for shard in shards])
        self.has_loss_mask = bool(self.masked_shards.any())
        # For each shard, the first with the same tokens: a view of masked text has those of another.
        stored = [shard.shard if isinstance(shard, Untrained) else shard for shard in shards]
        firsts: dict[Shard, int] = {}
        self._token_places = np.array([firsts.setdefault(shard, place) for place, shard in enumerate(stored)])
        self.pair_shards: Bools = np.array([shard.holds_pairs for shard in self.stream.shards])
        self.holds_pairs = bool(self.pair_shards.any())
        tokenizers = (shard.description.tokenizer for shard in shards if shard.description)
        self.pad_id: int = next((each["eos_id"] for each in tokenizers if each and each["eos_id"] is not None), 0)

    def by_document(self, runs: Runs) -> tuple[Runs, Int64s]:
        """The same runs, each within one document, and their documents."""
        return runs.cut(self.stream.document_at, self.stream.offsets)

    def gathers(self, runs: Runs) -> tuple["Gather", "Gather"]:
        """The same runs, each within one shard: as their tokens are copied, and as their masks are."""
        pieces, places = self.stream.in_shards(runs.pick(np.argsort(runs.start)))  # a search in order is quicker
        narrow = places.astype(np.min_scalar_type(len(self.stream.run_shards)))  # narrow keys get a radix sort
        order = np.argsort(narrow, kind="stable")
        cut = Gather(self.stream, pieces.pick(order), places[order])
        if len(places) <= len(runs.row):
            return cut, cut
        return Gather(self.stream, *_rejoined(cut.runs, self._token_places[cut.places])), cut


def _rejoined(runs: Runs, places: Int64s) -> tuple[Runs, Int64s]:
    """In the order of their places, and with those made one that follow each other both in a row and in a shard.

    Selections cut runs at each document and each mask, and a copy costs more by the run than by the token.
    """
    width = int((runs.column + runs.length).max()) + 1
    targets = (places * (runs.row.max() + 1) + runs.row) * width + runs.column
    order = np.argsort(targets)
    runs, targets = runs.pick(order), targets[order]
    goes_on = (np.diff(targets) == runs.length[:-1]) & (np.diff(runs.start) == runs.length[:-1])
    firsts = np.flatnonzero(np.append(True, ~goes_on))
    return runs.pick(firsts)._replace(length=np.add.reduceat(runs.length, firsts)), places[order[firsts]]


@dataclass(frozen=True)
class Gather:
    """Copies runs of shards into rows."""

    stream: Stream
    runs: Runs  # counted in the tokens of their shards
    places: Int64s  # of those shards in the stream's `run_shards`, ascending

    def announce(self) -> None:
        """Say what is about to be read. A cold disk would otherwise read far ahead of each run, in vain."""
        if reads_reach_the_disk():
            for shard, low, high in self._by_shard(np.arange(len(self.places))):
                shard.expect(self.runs.start[low:high], self.runs.length[low:high])

    def tokens_into(self, rows: Array) -> None:
        is_whole = self.runs.length == rows.shape[1]
        unread = [
            self._whole_rows_into(rows, np.flatnonzero(is_whole)),
            self._parts_into(rows, np.flatnonzero(~is_whole)),
        ]
        self._each_into(rows, np.concatenate(unread), lambda shard, begin, end: shard.tokens.slice(begin, end))

    def untrained_into(self, rows: Bools, masked_shards: Bools) -> None:
        """Flag the tokens that take no loss. Text that an edit masked has no mask to read: all of it is flagged."""
        masked, to_read = np.flatnonzero(masked_shards[self.places]), [self.places[:0]]
        into, flags = rows.reshape(-1).data, np.ones(rows.shape[1], np.bool_).data  # quicker to slice than arrays
        for shard, low, high in self._by_shard(masked):
            if not isinstance(shard, Untrained):
                to_read.append(masked[low:high])
                continue
            runs = self.runs.pick(masked[low:high])
            begins = runs.row * rows.shape[1] + runs.column
            for begin, length in zip(begins.tolist(), runs.length.tolist(), strict=True):
                into[begin : begin + length] = flags[:length]
        self._each_into(rows, np.concatenate(to_read), lambda shard, begin, end: ~shard.loss_mask(begin, end))

    def _each_into(self, rows: Array, which: Int64s, read: Callable[[Shard, int, int], Array]) -> None:
        """Read the runs at `which` one at a time: the way for masks, and for files that are not mapped."""

        def fill(run: list[int]) -> None:
            row, column, start, length, place = run
            rows[row, column : column + length] = read(self.stream.run_shards[place], start, start + length)

        overlapped(fill, np.stack([*self.runs.pick(which), self.places[which]], 1).tolist(), self.stream.is_remote)

    def _whole_rows_into(self, rows: Array, which: Int64s) -> Int64s:
        """Copy runs that fill a row, many in one NumPy call. Returns those that it had to leave."""
        starts, targets, is_unread = self.runs.start[which], self.runs.row[which], np.zeros(len(which), np.bool_)
        step = max(_BYTES_AT_ONCE // rows.strides[0], 1)
        for shard, low, high in self._by_shard(which):
            if shard.tokens.view is None:
                is_unread[low:high] = True
                continue
            for first in range(low, high, step):
                some = slice(first, min(first + step, high))
                rows[targets[some]] = shard.tokens.windows(starts[some], rows.shape[1])
        return which[is_unread]

    def _parts_into(self, rows: Array, which: Int64s) -> Int64s:
        """Copy shorter runs as bytes, which costs less per run than NumPy does. Returns those that it had to leave."""
        runs, width, is_unread = self.runs.pick(which), rows.itemsize, np.zeros(len(which), np.bool_)
        into = rows.reshape(-1).view(np.uint8).data
        origins, sizes = (runs.start * width).tolist(), (runs.length * width).tolist()
        targets = ((runs.row * rows.shape[1] + runs.column) * width).tolist()
        for shard, low, high in self._by_shard(which):
            if shard.tokens.view is None or shard.tokens.dtype != rows.dtype:
                is_unread[low:high] = True
                continue
            data = shard.tokens.view.view(np.uint8).data
            for origin, target, size in zip(origins[low:high], targets[low:high], sizes[low:high], strict=True):
                into[target : target + size] = data[origin : origin + size]
        return which[is_unread]

    def _by_shard(self, which: Int64s) -> list[tuple[Shard, int, int]]:
        """Each shard of the runs at `which`, with the stretch of `which` that lies in it."""
        places = self.places[which]
        edges = np.flatnonzero(np.diff(places, prepend=-1, append=-1))
        stretches = zip(places[edges[:-1]].tolist(), itertools.pairwise(edges.tolist()), strict=True)
        return [(self.stream.run_shards[place], low, high) for place, (low, high) in stretches]
