"""Arrays inside files, read at random: through a memory map where possible, by plain or range reads otherwise.

A map holds a file descriptor, so only as many files are mapped as the process can spare. The rest are opened for
each read, which is why any number of shards works under a low `ulimit -n`.
"""

import functools
import mmap
import os
import resource
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Int64s, groups
from tokenloom.errors import TokenloomError
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.storage import files
from tokenloom.storage.page_cache import PageCache
from tokenloom.storage.paths import is_url

PAGE_BYTES = 256 << 10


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
    path: str
    size: int
    access: Access

    @lazy
    def mapped(self) -> mmap.mmap | None:
        if not self.access.mmap or is_url(self.path) or not self.size or not _MAPS.claim(self, 1):
            return None
        with files.naming_failures(self.path), open(self.path, "rb") as file:
            if os.fstat(file.fileno()).st_size != self.size:
                raise self._changed()
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def read(self, offset: int, length: int) -> bytes:
        if not length or not self.access.cache or not is_url(self.path):
            return self._fetch(offset, length)
        first, skip = divmod(offset, PAGE_BYTES)
        pages = range(first, (offset + length - 1) // PAGE_BYTES + 1)
        return b"".join(map(self.page, pages))[skip : skip + length]

    def page(self, number: int) -> bytes:
        offset = number * PAGE_BYTES
        length = min(PAGE_BYTES, self.size - offset)
        cache = self.access.cache
        if not cache or not is_url(self.path):
            return self._fetch(offset, length)
        key = f"{self.path} {self._version} {self.size} {number}"
        page = cache.get(key)
        if page is None:
            cache.put(key, page := self._fetch(offset, length))
        return page

    @lazy
    def _version(self) -> str:
        entry = files.stat(self.path)
        return entry.version if entry else ""

    def _fetch(self, offset: int, length: int) -> bytes:
        try:
            data = files.store(self.path).read(self.path, offset, length)
        except OSError as error:
            raise files.failure(self.path, error) from error
        if len(data) != length:
            raise self._changed()
        return data

    def _changed(self) -> TokenloomError:
        return TokenloomError(f"{self.path}: its size changed after it was opened. Load the dataset again.")


@dataclass(eq=False)
class StoredArray(PicklesLightly):
    """`count` numbers at `offset` in a file. Whatever it returns is the caller's own copy."""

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
        width = self.dtype.itemsize
        return np.frombuffer(self.file.read(self.offset + begin * width, (end - begin) * width), self.dtype).copy()

    def take(self, indices: Int64s) -> Array:
        if self.view is not None:
            return self.view[indices]
        taken = np.empty(len(indices), self.dtype)
        per_block = PAGE_BYTES // self.dtype.itemsize
        for block, places in groups(indices // per_block):
            taken[places] = _block(self, block)[indices[places] % per_block]
        return taken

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
