"""Rows dealt into partitions, and the file that holds them: an index with an entry for each, and then their rows."""

import contextlib
import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Array, Int64s, firsts_in
from tokenloom.errors import TokenloomError
from tokenloom.jobs.ledger import MAKE_IT_ANEW
from tokenloom.storage.files import naming_failures, store

_HELD_BYTES = 80 << 20
# The last two are checksums. Offset and size have one of their own,
# since a damaged size could ask for any amount of memory.
_ENTRY = np.dtype([("offset", "<u8"), ("size", "<u8"), ("of_place", "<u8"), ("of_rows", "<u8")])


class Spool:
    """Gathers rows by partition: in memory, and past a bound in a file in `$TMPDIR`. Close it when done."""

    def __init__(self, partitions: int) -> None:
        self._partitions, self._held_bytes = partitions, 0
        self._held: dict[int, list[Array]] = defaultdict(list)
        self._spilled: dict[int, list[tuple[int, int]]] = defaultdict(list)  # offsets and sizes
        self._file: IO[bytes] | None = None

    def add(self, rows: Array, to: Int64s, first: int = 0) -> None:
        """`to` is the partition of each row, or of all, counted from `first`. Those of a partition keep their order."""
        if not len(rows):
            return
        if (to[1:] >= to[:-1]).all():
            rows = rows.copy()
        else:
            assert to.min() >= 0
            to = to.astype(np.min_scalar_type(to.max()))  # narrow numbers are sorted by radix
            order = np.argsort(to, kind="stable")
            rows, to = rows.take(order), to.take(order)
        assert to[0] >= 0 and first + int(to[-1]) < self._partitions
        begins = np.flatnonzero(firsts_in(to))
        for partition, piece in zip(to[begins].tolist(), np.split(rows, begins[1:]), strict=True):
            self._held[first + partition].append(piece)
        self._held_bytes += rows.nbytes
        if self._held_bytes > _HELD_BYTES:
            self._spill()

    def _spill(self) -> None:
        with naming_failures(tempfile.gettempdir()):
            self._file = self._file or tempfile.TemporaryFile(prefix="tokenloom-")  # noqa: SIM115
            self._file.seek(0, os.SEEK_END)
            for partition, pieces in self._held.items():
                offset = self._file.tell()
                self._file.writelines(piece.view(np.uint8).data for piece in pieces)
                self._spilled[partition].append((offset, self._file.tell() - offset))
            self._file.flush()
        self._held.clear()
        self._held_bytes = 0

    def pieces(self, partition: int) -> Iterator[bytes | memoryview]:
        for offset, size in self._spilled.get(partition, ()):
            assert self._file
            with naming_failures(tempfile.gettempdir()):
                self._file.seek(offset)
                piece = self._file.read(size)
            yield piece
        yield from (rows.view(np.uint8).data for rows in self._held.get(partition, ()))

    def write(self, file: storage.NewFile) -> None:
        index, offset = np.zeros(self._partitions, _ENTRY), self._partitions * _ENTRY.itemsize
        for partition in range(self._partitions):
            checksum, size = xxhash.xxh3_64(), 0
            for piece in self.pieces(partition):
                checksum.update(piece)
                size += len(piece)
            index[partition] = offset, size, _checksum_of_place(offset, size), checksum.intdigest()
            offset += size
        file.write(index.tobytes())
        for partition in range(self._partitions):
            for piece in self.pieces(partition):
                file.write(piece)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # a failed write has been reported
                self._file.close()


def read_partitions(path: str, partitions: range) -> list[Any]:
    """The bytes of each of these partitions, from a file that a spool wrote. It takes two requests."""
    damaged = TokenloomError(f"{path}: damaged (its checksum is wrong). {MAKE_IT_ANEW}")
    with naming_failures(path):
        index = store(path).read(path, partitions.start * _ENTRY.itemsize, len(partitions) * _ENTRY.itemsize)
        if len(index) < len(partitions) * _ENTRY.itemsize:
            raise damaged
        offsets, sizes, of_places, of_rows = (
            np.frombuffer(index, _ENTRY)[name].tolist() for name in _ENTRY.names or ()
        )
        if list(map(_checksum_of_place, offsets, sizes)) != of_places:
            raise damaged
        data = memoryview(store(path).read(path, offsets[0], sum(sizes)))
    pieces = [data[first:end] for first, end in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    if list(map(xxhash.xxh3_64_intdigest, pieces)) != of_rows:
        raise damaged
    return pieces


def _checksum_of_place(offset: int, size: int) -> int:
    return xxhash.xxh3_64_intdigest(b"%d %d" % (offset, size))
