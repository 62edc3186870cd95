"""Arrays inside files, read at random: through a memory map where possible, by plain or range reads otherwise.

A map holds a file descriptor, so only as many files are mapped as the process can spare. The rest are opened for
each read, which is why any number of shards works under a low `ulimit -n`.

On a miss in a map, the kernel reads a wide window round the page. That suits a pass in order, and is mostly wasted on
a shuffled row. So a reader of shuffled rows first asks for just their pages, which then come side by side. Asking
costs as much as copying a row that is in memory, so it is done only while the disk is being read.
"""

import functools
import mmap
import os
import resource
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import xxhash

from tokenloom.arrays import Array, Int64s, groups
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.storage import files
from tokenloom.storage.files import edition_of
from tokenloom.storage.page_cache import PageCache
from tokenloom.storage.paths import Edition, Replaced, is_url
from tokenloom.storage.waiting import overlapped

PAGE_BYTES = 256 << 10
_HASHED_BYTES = 1 << 20
_QUIET_SECONDS = 0.5  # after so long without a read from the disk, the data is taken to be in memory


@dataclass(frozen=True)
class Access:
    """How shard files are to be read."""

    mmap: bool = True
    cache: PageCache | None = None


class Allowance:
    """A process-wide budget, handed out first come, first served, and given back when its holder is collected."""

    def __init__(self, total: Callable[[], int]) -> None:
        self._total, self._used = total, 0

    def claim(self, holder: object, amount: int) -> bool:
        if self._used + amount > self._total():
            return False
        self._add(amount)
        weakref.finalize(holder, self._add, -amount)
        return True

    def _add(self, amount: int) -> None:
        self._used += amount


def _spare_descriptors() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 16_384 if limit == resource.RLIM_INFINITY else min(limit // 4, 16_384)


_MAPS = Allowance(_spare_descriptors)


@dataclass(eq=False)
class StoredFile(PicklesLightly):
    """Once opened, a file gives the bytes that it had then, or an error, even if another takes its place."""

    path: str
    size: int
    access: Access
    edition: Edition | None = None  # None where only the length of each read is to be checked
    checksum: str | None = None  # the XXH3 of the whole, where it is on record

    @classmethod
    def open(cls, path: str, access: Access) -> Self:
        edition = files.measure(path)
        file = cls(path, edition.size, access, edition)
        if file.size < files.LFS_POINTER_BYTES:
            files.refuse_lfs_pointer(path, file.fetch(0, file.size))
        return file

    @lazy
    def mapped(self) -> mmap.mmap | None:
        if not self.access.mmap or is_url(self.path) or not self.size or not _MAPS.claim(self, 1):
            return None
        with files.naming_failures(self.path), open(self.path, "rb") as file:
            found = edition_of(os.fstat(file.fileno()))
            if found.size != self.size or (self.edition and found != self.edition and not self._adopt(found)):
                raise Replaced
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read(self, offset: int, length: int) -> bytes:
        if not length or not self.access.cache or not is_url(self.path):
            return self.fetch(offset, length)
        first, skip = divmod(offset, PAGE_BYTES)
        pages = range(first, (offset + length - 1) // PAGE_BYTES + 1)
        return b"".join(map(self.page, pages))[skip : skip + length]

    def read_each(self, offsets: list[int], lengths: list[int]) -> bytes:
        """Several ranges, back to back. To open a local file costs several times as much as a short read."""
        if len(offsets) > 1 and not is_url(self.path):
            with files.naming_failures(self.path), open(self.path, "rb", buffering=0) as file:
                data = b"".join(map(functools.partial(os.pread, file.fileno()), lengths, offsets))
                if len(data) == sum(lengths) and self.edition in (None, edition_of(os.fstat(file.fileno()))):
                    return data
        return b"".join(map(self.read, offsets, lengths))  # which also deals with a file that has changed

    def page(self, number: int) -> bytes:
        offset = number * PAGE_BYTES
        length = min(PAGE_BYTES, self.size - offset)
        cache = self.access.cache
        if not cache or not is_url(self.path):
            return self.fetch(offset, length)
        key = f"{self.path} {self._tag} {self.size} {number}"
        page = cache.get(key)
        if page is None:
            cache.put(key, page := self.fetch(offset, length))
        return page

    @lazy
    def _tag(self) -> str:
        return (self.edition or files.measure(self.path)).tag

    def fetch(self, offset: int, length: int) -> bytes:
        """`read`, past the cache of pages."""
        store = files.store(self.path)
        try:
            try:
                data = store.read(self.path, offset, length, self.edition)
            except Replaced:
                if is_url(self.path) or not self._adopt(store.measure(self.path)):
                    raise
                data = store.read(self.path, offset, length, self.edition)
            if len(data) != length:
                raise Replaced
        except OSError as error:
            raise files.failure(self.path, error) from error
        return data

    def _adopt(self, found: Edition) -> bool:
        """Go on with another edition if its bytes are the same, as after a `touch` that keeps a purge away."""
        if self.checksum is None or found.size != self.size:
            return False
        content = xxhash.xxh3_64()
        for offset in range(0, self.size, _HASHED_BYTES):
            content.update(files.store(self.path).read(self.path, offset, _HASHED_BYTES, found))
        if content.hexdigest() != self.checksum:
            return False
        self.edition = found
        return True


@dataclass(eq=False)
class StoredArray(PicklesLightly):
    """`count` numbers at `offset` in a file. Nothing that it returns but `view` is a part of the map."""

    file: StoredFile
    offset: int
    dtype: np.dtype[Any]
    count: int

    @lazy
    def view(self) -> Array | None:
        """The mapped array, if there is one. It may be misaligned: index it, as `np.take` would copy all of it."""
        mapped = self.file.mapped
        return None if mapped is None else np.frombuffer(mapped, self.dtype, self.count, self.offset)

    def slice(self, begin: int, end: int) -> Array:
        if self.view is not None:
            return self.view[begin:end].copy()
        return self.read(begin, end).copy()

    def read(self, begin: int, end: int) -> Array:
        """`slice` by a plain call, so that a pass over the file leaves none of it in this process. Read-only."""
        width = self.dtype.itemsize
        return np.frombuffer(self.file.read(self.offset + begin * width, (end - begin) * width), self.dtype)

    def take(self, indices: Int64s) -> Array:
        if self.view is not None:
            return self.view[indices]
        taken = np.empty(len(indices), self.dtype)
        per_block = PAGE_BYTES // self.dtype.itemsize

        def take_from_block(group: tuple[int, Int64s]) -> None:
            block, places = group
            taken[places] = _block(self, block)[indices[places] % per_block]

        overlapped(take_from_block, groups(indices // per_block), is_url(self.file.path))
        return taken

    def expect(self, begins: Int64s, ends: Int64s) -> None:
        """Say that these scattered ranges are about to be read, so that the disk reads them and little else."""
        if self.file.mapped is not None:
            width = self.dtype.itemsize
            _ask_for_pages(self.file.mapped, self.offset + begins * width, self.offset + ends * width)

    def windows(self, starts: Int64s, length: int) -> Array | None:
        """A row of `length` items from each start, in one gather. None if the file is not mapped."""
        if self.view is None:
            return None
        width = self.dtype.itemsize
        every: Array = np.ndarray((self.count - length + 1, length), self.dtype, self.view, strides=(width, width))
        return every[starts]


@functools.lru_cache(maxsize=512)
def _block(array: StoredArray, number: int) -> Array:
    """Index look-ups return to the same few places, so unmapped arrays keep their latest blocks in memory."""
    per_block = PAGE_BYTES // array.dtype.itemsize
    return array.slice(number * per_block, min((number + 1) * per_block, array.count))


class _DiskWatch:
    def __init__(self) -> None:
        self._reads, self._last_read_at = -1, 0.0

    def is_busy(self) -> bool:
        usage, now = resource.getrusage(resource.RUSAGE_SELF), time.monotonic()
        reads = usage.ru_inblock + usage.ru_majflt
        if reads != self._reads:
            self._reads, self._last_read_at = reads, now
        return now - self._last_read_at < _QUIET_SECONDS


_DISK = _DiskWatch()


def reads_reach_the_disk() -> bool:
    """Whether this process has lately had to fetch anything from a disk. True at first, when nothing is known."""
    return _DISK.is_busy()


def _ask_for_pages(mapped: mmap.mmap, begins: Int64s, ends: Int64s) -> None:
    """Have the kernel start to read these ranges of bytes, and nothing round them."""
    filled = begins < ends
    firsts = begins[filled] - begins[filled] % mmap.PAGESIZE
    for first, length in sorted(zip(firsts.tolist(), (ends[filled] - firsts).tolist(), strict=True)):
        mapped.madvise(mmap.MADV_WILLNEED, first, length)
