"""Rows dealt into partitions, and the file that holds them: an index with an entry for each, and then their rows."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.errors import TokenloomError
from tokenloom.jobs.ledger import MAKE_IT_ANEW
from tokenloom.storage.files import naming_failures, store

_HELD_BYTES = 80 << 20
# The place has a checksum of its own, since a damaged size could ask for any amount of memory.
_ENTRY = np.dtype([("offset", "<u8"), ("size", "<u8"), ("of_place", "<u8"), ("of_rows", "<u8")])


class Spool:
    """What outgrows a bound waits in `$TMPDIR`. Close it when done."""

    def __init__(self, partitions: int) -> None:
        self._partitions, self._size = partitions, 0
        self._file = tempfile.SpooledTemporaryFile(_HELD_BYTES, prefix="tokenloom-")  # noqa: SIM115
        self._places: dict[int, list[tuple[int, int]]] = defaultdict(list)

    def add(self, rows: Array, to: Int64s) -> None:
        """`to` is the partition of each row. Those of a partition keep their order."""
        if not len(rows):
            return
        lowest, highest = int(to.min()), int(to.max())
        assert 0 <= lowest <= highest < self._partitions
        counts = np.array([len(rows)])
        if lowest < highest:
            counts, narrow = np.bincount(to)[lowest:], to.astype(np.min_scalar_type(highest))
            rows = rows.take(np.argsort(narrow, kind="stable"))  # narrow numbers are sorted by radix
        bounds = (self._size + rows.itemsize * offsets_of(counts)).tolist()
        for partition, (first, end) in enumerate(itertools.pairwise(bounds), lowest):
            if first < end:
                self._places[partition].append((first, end - first))
        with naming_failures(tempfile.gettempdir()):
            self._file.seek(self._size)
            self._size += self._file.write(np.ascontiguousarray(rows).view(np.uint8).data)

    def pieces(self, partition: int) -> Iterator[bytes]:
        for offset, size in self._places.get(partition, ()):
            with naming_failures(tempfile.gettempdir()):
                self._file.seek(offset)
                piece = self._file.read(size)
            yield piece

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
        for partition in sorted(self._places):
            for piece in self.pieces(partition):
                file.write(piece)

    def close(self) -> None:
        self._file.close()


def read_partitions(path: str, partitions: range) -> list[Any]:
    """The bytes of each, from a file that a spool wrote. It takes two requests."""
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
