"""The stages of a scan that must bring together rows from all over the data, and how rows pass between them.

A stage is a number of units. A unit sends each of its rows to a partition of an exchange, and unit k of a later stage
reads partition k. So no process holds more than a partition, and the result is the same wherever the units run.

All that a unit sends is one file: an index with an entry for each partition, and then their rows. A reader fetches its
own entry and its own rows from each sender's file.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.errors import TokenloomError
from tokenloom.jobs.ledger import MAKE_IT_ANEW
from tokenloom.storage.files import naming_failures, store
from tokenloom.storage.waiting import CONCURRENT_READS

PARTITION_BYTES = 64 << 20
_ENTRY = np.dtype([("offset", "<u8"), ("size", "<u8"), ("checksum", "<u8")])


class Exchange(NamedTuple):
    """Rows of one kind, which the units of one stage send."""

    name: str
    dtype: np.dtype[Any]
    partitions: int


class Stage(NamedTuple):
    units: int  # like the partitions of an exchange, it must follow from the plan alone
    run: Callable[["Step"], None]  # must be able to be pickled
    sends: Sequence[Exchange]


def partitions_for(size: int) -> int:
    """How many it takes to hold about so many bytes of rows."""
    return size // PARTITION_BYTES + 1


def partition_of(hashes: Array, partitions: int) -> Int64s:
    """By their high bits, so that the partitions of ascending hashes ascend too."""
    return ((hashes >> np.uint64(32)) * np.uint64(partitions) >> np.uint64(32)).view(np.int64)


@dataclass(frozen=True)
class Exchanges:
    """The files that a scan's units have sent. Units are numbered on from stage to stage."""

    prefix: str
    stages: Sequence[Stage]

    @property
    def firsts(self) -> list[int]:
        """The number of each stage's first unit, and the count of all."""
        return [0, *itertools.accumulate(stage.units for stage in self.stages)]

    def path_of(self, unit: int) -> str:
        return f"{self.prefix}-{unit}.sent"

    def pieces(self, exchange: Exchange, partition: int = 0) -> Iterator[Array]:
        """The rows of a partition, one sender's at a time. They are read-only."""
        (place,) = (place for place, stage in enumerate(self.stages) if exchange in stage.sends)
        sends = self.stages[place].sends
        entry = sum(each.partitions for each in sends[: sends.index(exchange)]) + partition
        senders, is_remote = range(*self.firsts[place : place + 2]), storage.is_url(self.prefix)
        # A lone partition is all the rows that there are, which may be too many to fetch ahead.
        at_once = CONCURRENT_READS if is_remote and exchange.partitions > 1 else 1
        for first in range(0, len(senders), at_once):
            paths = map(self.path_of, senders[first : first + at_once])
            for data in storage.overlapped(lambda path: _read_piece(path, entry), paths, is_remote):
                yield np.frombuffer(data, exchange.dtype)


def _read_piece(path: str, entry: int) -> bytes:
    with naming_failures(path):
        stored = store(path).read(path, entry * _ENTRY.itemsize, _ENTRY.itemsize)
        if len(stored) == _ENTRY.itemsize:
            offset, size, checksum = np.frombuffer(stored, _ENTRY)[0].tolist()
            # The index is checked first, as a damaged size could ask for any amount of memory.
            if checksum >> 32 == _checksum_of_place(offset, size):
                data = store(path).read(path, offset, size) if size else b""
                if _checksum(offset, data) == checksum:
                    return data
    raise TokenloomError(f"{path}: damaged (its checksum is wrong). {MAKE_IT_ANEW}")


def _checksum_of_place(offset: int, size: int) -> int:
    return xxhash.xxh32_intdigest(b"%d %d" % (offset, size))


def _checksum(offset: int, data: Any) -> int:
    return _checksum_of_place(offset, len(data)) << 32 | xxhash.xxh3_64_intdigest(data) >> 32


class Step:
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
        self.number, self.rows = number, rows
        self._exchanges, self._bounds = exchanges, bounds
        self._sent: dict[Exchange, list[list[Array]]] = {
            exchange: [[] for _ in range(exchange.partitions)] for exchange in stage.sends
        }

    @property
    def documents(self) -> range:
        """Those that `rows` are of."""
        return range(*self._bounds[self.number : self.number + 2].tolist())

    def unit_of(self, documents: Int64s) -> Int64s:
        """Where to send rows, so that those of a document meet with its own."""
        return self._bounds.searchsorted(documents, "right") - 1

    def pieces(self, exchange: Exchange) -> Iterator[Array]:
        return self._exchanges.pieces(exchange, self.number)

    def read(self, exchange: Exchange) -> Array:
        """This unit's partition, in the order of the senders, and of each sender's in the order of sending."""
        rows = bytearray()
        for piece in self.pieces(exchange):
            rows += piece.view(np.uint8).data  # it grows in place, where joining arrays would hold all twice
        return np.frombuffer(rows, exchange.dtype)

    def send(self, exchange: Exchange, rows: Array, to: Int64s | int = 0) -> None:
        """`to` is the partition of each row, or of all."""
        assert rows.dtype == exchange.dtype
        partitions = self._sent[exchange]
        if isinstance(to, int) or len(partitions) == 1:
            partitions[to if isinstance(to, int) else 0].append(np.ascontiguousarray(rows))
            return
        # Narrow numbers are sorted by radix.
        rows = rows.take(np.argsort(to.astype(np.min_scalar_type(len(partitions))), kind="stable"))
        bounds = offsets_of(np.bincount(to, minlength=len(partitions))).tolist()
        for pieces, (first, end) in zip(partitions, itertools.pairwise(bounds), strict=True):
            pieces.append(rows[first:end])

    def write(self, file: storage.NewFile) -> None:
        partitions = [pieces for each in self._sent.values() for pieces in each]

        def joined(pieces: list[Array]) -> Any:
            return pieces[0].view(np.uint8).data if len(pieces) == 1 else b"".join(each.tobytes() for each in pieces)

        index, offset = np.zeros(len(partitions), _ENTRY), len(partitions) * _ENTRY.itemsize
        for entry, data in enumerate(map(joined, partitions)):
            index[entry] = offset, len(data), _checksum(offset, data)
            offset += len(data)
        for data in itertools.chain([index.tobytes()], map(joined, partitions)):
            file.write(data)
