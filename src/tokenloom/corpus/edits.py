"""What the documents of an edited selection are made of. docs/formats.md describes the file.

Its tokens, from the first document to the last, are a list of runs. A run is a stretch of the parent's tokens, or of
the seams: the few tokens that were encoded anew round each edit. Either kind may be marked as taking no loss.
Where documents were joined, a second list says which stored document each part of them came from.
"""

import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, offsets_of
from tokenloom.errors import TokenloomError
from tokenloom.lazy import lazy
from tokenloom.order.runs import Runs
from tokenloom.shards.base import INT64, Shard, bisected
from tokenloom.storage.files import naming_failures
from tokenloom.storage.random_access import Access, StoredArray, StoredFile

UNTRAINED, IN_SEAMS = 1, 2  # the bits of a run's kind
_KIND_BITS = 2
_MAGIC = b"TLEDITS\0"
_HEADER = struct.Struct("<8s8s5q")  # magic, the seams' type, counts of runs, parts and seam tokens, and two flags
_COPIED_BYTES = 1 << 22


class Tiling(NamedTuple):
    """Stretches of tokens, back to back, and a number for each that says where it comes from."""

    bounds: StoredArray
    sources: StoredArray

    def cut(self, runs: Runs) -> tuple[Runs, Int64s]:
        """The runs, cut at the bounds and counted from the start of their stretch, and each one's source."""
        runs, stretches = runs.cut(self._stretch_at, self.bounds.take)
        return runs._replace(start=runs.start - self.bounds.take(stretches)), self.sources.take(stretches)

    def _stretch_at(self, positions: Int64s) -> Int64s:
        return interval_at(self.bounds, positions)


def interval_at(bounds: Any, positions: Int64s) -> Int64s:
    """Between which two of the ascending `bounds`, a `StoredArray` or its like, each position lies."""
    if bounds.view is not None and bounds.view.flags.aligned:  # NumPy would copy all of a misaligned array
        found: Int64s = np.clip(bounds.view.searchsorted(positions, "right") - 1, 0, bounds.count - 2)
        return found
    return bisected(lambda places: bounds.take(places.ravel()).reshape(places.shape), bounds.count - 1, positions)


class Edits:
    """One file serves all the lists of a selection, whose tokens it counts back to back.

    Attributes:
        parts: has no stretch unless documents were joined. A source counts the documents of the parent's shards.
        changes_text: False if tokens were only masked.
    """

    def __init__(self, file: StoredFile, checksum: str) -> None:
        self.file, self.checksum = file, checksum
        head = file.read(0, min(_HEADER.size, file.size)).ljust(_HEADER.size)
        magic, dtype, runs, parts, seam_tokens, has_masks, changes_text = _HEADER.unpack(head)
        name = dtype.rstrip(b"\0").decode(errors="replace")
        if magic != _MAGIC or name not in np.sctypeDict or min(runs, parts, seam_tokens) < 0:
            raise self.damaged("it does not start as a file of edits does")
        self.has_masks, self.changes_text, self.has_parts = bool(has_masks), bool(changes_text), parts > 0
        counts = [runs + 1, runs, parts + 1, parts]
        *starts, seams_at = (_HEADER.size + INT64.itemsize * offsets_of(counts)).tolist()
        if seams_at + seam_tokens * np.dtype(name).itemsize != file.size:
            raise self.damaged("its size is not what its header says")
        arrays = [StoredArray(file, start, INT64, count) for start, count in zip(starts, counts, strict=True)]
        self._runs, self.parts = Tiling(*arrays[:2]), Tiling(*arrays[2:])
        self.seams = _Seams(StoredArray(file, seams_at, np.dtype(name), seam_tokens))

    def resolved(self, runs: Runs) -> tuple[Runs, Int64s]:
        """Runs of the selection's tokens as runs of a parent's tokens or of the seams, and each one's kind."""
        runs, sources = self._runs.cut(runs)
        return runs._replace(start=runs.start + (sources >> _KIND_BITS)), sources & (UNTRAINED | IN_SEAMS)

    def write_to(self, file: storage.NewFile) -> None:
        _copy(self.file, file)

    def in_memory(self) -> "Edits":
        content = self.file.read(0, self.file.size)
        return Edits(_FileInMemory("A selection in memory", len(content), Access(), content=content), self.checksum)

    def damaged(self, what: str) -> TokenloomError:
        return TokenloomError(f"{self.file.path}: damaged ({what}). Copy the selection again, or make it again.")


@dataclass(eq=False)
class _FileInMemory(StoredFile):
    content: bytes = field(default=b"", repr=False)

    @lazy
    def mapped(self) -> Any:
        return self.content

    def fetch(self, offset: int, length: int) -> bytes:
        return self.content[offset : offset + length]


class _Seams(Shard):
    """Only runs point into it. No document is said to come from it."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # those in memory have no path to tell them apart

    def __init__(self, tokens: StoredArray) -> None:
        self.path, self.tokens = tokens.file.path, tokens

    def expect(self, starts: Int64s, lengths: Int64s) -> None:
        """It is small, so whatever the disk reads ahead will be wanted."""

    def _read_offsets(self, documents: Int64s) -> Int64s:
        raise NotImplementedError


class Untrained(Shard):
    """The tokens of another shard, of which none takes loss."""

    has_loss_mask = True

    def __init__(self, shard: Shard) -> None:
        self.path, self.tokens, self.shard = shard.path, shard.tokens, shard

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Untrained) and other.shard == self.shard

    def __hash__(self) -> int:
        return ~hash(self.shard)

    def loss_mask(self, begin: int, end: int) -> Bools:
        return np.zeros(end - begin, np.bool_)

    def expect(self, starts: Int64s, lengths: Int64s) -> None:
        self.shard.expect(starts, lengths)

    def _read_offsets(self, documents: Int64s) -> Int64s:
        raise NotImplementedError


def untrained(shard: Shard) -> Shard:
    return shard if isinstance(shard, Untrained) else Untrained(shard)


class GrowingArray:
    """Numbers that are appended to a local file, so that memory stays flat, and then read at random."""

    def __init__(self, path: str, dtype: np.dtype[Any] = INT64) -> None:
        self._path, self.dtype, self.count = path, dtype, 0
        self.append(np.zeros(0, dtype))

    def append(self, numbers: Array) -> None:
        with naming_failures(self._path), open(self._path, "ab") as file:
            file.write(np.ascontiguousarray(numbers, self.dtype).data)
        self.count += len(numbers)

    def opened(self) -> StoredArray:
        return StoredArray(StoredFile.open(self._path, Access()), 0, self.dtype, self.count)


class _TilingWriter:
    def __init__(self, stem: str) -> None:
        self.bounds, self.sources, self._end = GrowingArray(f"{stem}-bounds"), GrowingArray(f"{stem}-sources"), 0
        self.bounds.append(np.zeros(1, np.int64))

    def add(self, lengths: Int64s, sources: Int64s) -> None:
        self.bounds.append(self._end + np.cumsum(lengths))
        self.sources.append(sources)
        self._end += int(lengths.sum())


class EditsWriter:
    """Takes a selection's tokens in their final order. `path` is in a local folder that is cleared up afterwards."""

    def __init__(self, path: str, dtype: np.dtype[Any]) -> None:
        self._path, self._has_masks = path, False
        self._runs, self._parts = _TilingWriter(f"{path}-run"), _TilingWriter(f"{path}-part")
        self._seams = GrowingArray(f"{path}-seams", dtype)

    def add_runs(self, starts: Int64s, lengths: Int64s, kinds: Int64s, seams: Array) -> None:
        """Runs of one source. Those that are `IN_SEAMS` need no start: they are the tokens `seams`, back to back."""
        is_filled = lengths > 0
        starts, lengths, kinds = starts[is_filled], lengths[is_filled], kinds[is_filled]
        in_seams = kinds & IN_SEAMS > 0
        starts[in_seams] = self._seams.count + offsets_of(lengths[in_seams])[:-1]
        is_first = np.ones(len(starts), np.bool_)
        is_first[1:] = (kinds[1:] != kinds[:-1]) | (starts[1:] != (starts + lengths)[:-1])
        firsts = np.flatnonzero(is_first)
        self._runs.add(np.add.reduceat(lengths, firsts), starts[firsts] << _KIND_BITS | kinds[firsts])
        self._seams.append(seams)
        self._has_masks |= bool((kinds & UNTRAINED).any())

    def add_parts(self, lengths: Int64s, sources: Int64s) -> None:
        self._parts.add(lengths[lengths > 0], sources[lengths > 0])

    def finish(self, changes_text: bool) -> Edits:
        runs, parts, seams = self._runs, self._parts, self._seams
        counts = runs.sources.count, parts.sources.count, seams.count
        with storage.NewFile(self._path) as file:
            file.write(_HEADER.pack(_MAGIC, seams.dtype.name.encode(), *counts, self._has_masks, changes_text))
            for array in map(GrowingArray.opened, (runs.bounds, runs.sources, parts.bounds, parts.sources, seams)):
                _copy(array.file, file)
        return Edits(StoredFile.open(self._path, Access()), file.checksum)


def _copy(source: StoredFile, into: storage.NewFile) -> None:
    for offset in range(0, source.size, _COPIED_BYTES):
        into.write(source.read(offset, min(_COPIED_BYTES, source.size - offset)))
