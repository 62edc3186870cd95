"""The stages of a scan that must bring together rows from all over the data, and how rows pass between them.

A stage is a number of units. A unit sends each of its rows to a partition of an exchange, and unit k of a later stage
reads partition k. So no process holds more than a partition, and the result is the same wherever the units run.

All that a unit sends is one file (`spool.py`), and a reader fetches its own part of each sender's. With very many of
both that would be too many requests, so a stage of relays is put between them.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Int64s
from tokenloom.scanning.spool import Spool, read_partitions
from tokenloom.storage.waiting import CONCURRENT_READS, check_still_wanted

PARTITION_BYTES = 64 << 20
_RELAYED_FROM = 256  # senders, and as many partitions


class Exchange(NamedTuple):
    """Rows of one kind, which the units of one stage send."""

    name: str
    dtype: np.dtype[Any]
    partitions: int


class Stage(NamedTuple):
    units: int  # like the partitions of an exchange, it must follow from the plan alone
    run: Callable[["StageUnit"], None]  # must be able to be pickled
    sends: Sequence[Exchange]

    def first_partition(self, exchange: Exchange) -> int:
        """Where an exchange begins in a unit's file, which has the partitions of each exchange in turn."""
        return sum(each.partitions for each in self.sends[: self.sends.index(exchange)])


def as_one(*stages: Stage) -> Stage:
    """Stages that have as many units, and do not read what the others send."""
    runs = functools.partial(_run_each, [stage.run for stage in stages])
    return Stage(stages[0].units, runs, [exchange for stage in stages for exchange in stage.sends])


def _run_each(runs: Iterable[Callable[["StageUnit"], None]], unit: "StageUnit") -> None:
    for run in runs:
        run(unit)


def partitions_for(size: int) -> int:
    """How many partitions it takes to hold about so many bytes of rows."""
    return size // PARTITION_BYTES + 1


def partition_of(hashes: Array, partitions: int) -> Int64s:
    """Each hash's partition. It goes by the high bits, so the partitions of ascending hashes ascend too."""
    scaled: Array = hashes >> np.uint64(32)
    scaled *= np.uint64(partitions)
    scaled >>= np.uint64(32)
    return scaled.view(np.int64)


def joined_rows(pieces: Iterable[Any], dtype: np.dtype[Any]) -> Array:
    """One array of the rows in these pieces, which are arrays or their bytes."""
    rows = bytearray()
    for piece in pieces:
        rows += np.frombuffer(piece, np.uint8).data  # it grows in place, where joining arrays would hold all twice
    return np.frombuffer(rows, dtype)


class _Relays(NamedTuple):
    """A stage between an exchange's senders and its readers, which gathers many small pieces into a few large ones.

    Each relay takes a range of the partitions from a group of the senders, which is about one partition's bytes.
    With n senders and n partitions, that makes 2 n √n fetches in place of n².
    """

    exchange: Exchange
    senders: int

    @property
    def width(self) -> int:
        """The partitions in a range, and also the number of groups."""
        return math.isqrt(self.senders)

    @property
    def stage(self) -> Stage:
        units = self.width * math.ceil(self.exchange.partitions / self.width)
        return Stage(units, self._run, [Exchange(f"{self.exchange.name}, relayed", self.exchange.dtype, self.width)])

    def _run(self, unit: "StageUnit") -> None:
        (number, group), (relayed,) = divmod(unit.number, self.width), self.stage.sends
        partitions = range(self.exchange.partitions)[number * self.width :][: self.width]
        senders = slice(self.senders * group // self.width, self.senders * (group + 1) // self.width)
        for pieces in unit.exchanges.fetch(self.exchange, senders, partitions):
            counts = [len(piece) // relayed.dtype.itemsize for piece in pieces]
            unit.send(relayed, np.frombuffer(b"".join(pieces), relayed.dtype), np.arange(len(pieces)).repeat(counts))


class Exchanges:
    """The files that a scan's units have sent. Units are numbered on from stage to stage."""

    def __init__(self, prefix: str, stages: Sequence[Stage]) -> None:
        self._prefix, self._relays = prefix, dict[Exchange, _Relays]()
        self.stages: list[Stage] = []
        for stage in stages:
            self.stages.append(stage)
            for exchange in stage.sends:
                if min(stage.units, exchange.partitions) >= _RELAYED_FROM:
                    self._relays[exchange] = _Relays(exchange, stage.units)
                    self.stages.append(self._relays[exchange].stage)
        self.firsts = [0, *itertools.accumulate(stage.units for stage in self.stages)]  # and the count of all units

    def path_of(self, unit: int) -> str:
        return f"{self._prefix}-{unit}.sent"

    def pieces(self, exchange: Exchange, partition: int = 0) -> Iterator[Array]:
        """The rows of a partition, some senders' at a time. They are read-only."""
        senders = slice(None)
        if relays := self._relays.get(exchange):
            (exchange,), (number, partition) = relays.stage.sends, divmod(partition, relays.width)
            senders = slice(number * relays.width, (number + 1) * relays.width)
        for (piece,) in self.fetch(exchange, senders, range(partition, partition + 1)):
            yield np.frombuffer(piece, exchange.dtype)

    def fetch(self, exchange: Exchange, senders: slice, partitions: range) -> Iterator[list[Any]]:
        """For each of these senders, the bytes of each partition."""
        (place,) = (place for place, stage in enumerate(self.stages) if exchange in stage.sends)
        units, shift = range(*self.firsts[place : place + 2])[senders], self.stages[place].first_partition(exchange)
        read = functools.partial(read_partitions, partitions=range(shift + partitions.start, shift + partitions.stop))
        # A lone partition is all the rows that there are, which may be too many to fetch ahead.
        at_once = CONCURRENT_READS if storage.is_url(self._prefix) and exchange.partitions > 1 else 1
        for first in range(0, len(units), at_once):
            yield from storage.overlapped(read, map(self.path_of, units[first : first + at_once]), wanted=True)


class StageUnit:
    """What one unit of a stage works with."""

    def __init__(
        self, exchanges: Exchanges, stage: Stage, number: int, bounds: Int64s, rows: Callable[[], Any]
    ) -> None:
        """
        Args:
            number: of the unit within its stage, and so of the partitions that it reads.
            bounds: the first document of each unit of the scan, and the count of all.
            rows: gives the kernel's rows, in a stage that has a unit for each of the scan's.
        """
        self.exchanges, self.number, self.rows = exchanges, number, functools.cache(rows)
        self._stage, self._bounds = stage, bounds
        self._sent = Spool(sum(each.partitions for each in stage.sends))

    @property
    def documents(self) -> range:
        """The documents of the scan's unit that has the same number."""
        return range(*self._bounds[self.number : self.number + 2].tolist())

    def unit_of(self, documents: Int64s) -> Int64s:
        """The unit that scanned each document. Rows sent to that partition meet the kernel's rows for it."""
        return self._bounds.searchsorted(documents, "right") - 1

    def pieces(self, exchange: Exchange) -> Iterator[Array]:
        """This unit's partition, or the only one. Rows are in the order of their senders, and then of sending."""
        return self.exchanges.pieces(exchange, self.number if exchange.partitions > 1 else 0)

    def read(self, exchange: Exchange) -> Array:
        return joined_rows(self.pieces(exchange), exchange.dtype)

    def read_own(self, exchange: Exchange) -> Array:
        """What the unit with this number put by in an earlier stage, in an exchange of one partition."""
        (pieces,) = self.exchanges.fetch(exchange, slice(self.number, self.number + 1), range(1))
        return joined_rows(pieces, exchange.dtype)

    def send(self, exchange: Exchange, rows: Array, to: Int64s | int = 0) -> None:
        """`to` is the partition of each row, or of all."""
        check_still_wanted()  # one unit may rank all documents, or compare a very large family
        assert rows.dtype == exchange.dtype
        self._sent.add(rows, np.atleast_1d(to), self._stage.first_partition(exchange))

    def run(self, path: str) -> int:
        """Run the stage's function, and write all that it has sent to `path`. Returns that file's size."""
        with contextlib.closing(self._sent):
            self._stage.run(self)
            with storage.NewFile(path) as file:
                self._sent.write(file)
        return file.size
