"""The local cache of what is read from object storage (`cache_dir`)."""

import contextlib
import fcntl
import functools
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from tokenloom.storage import files

_PAGE_SUFFIX = ".tokenloom-page"
_CHECKSUM_BYTES = 8
_USAGE_DIGITS = 20  # always as many, so that one write replaces the count whole


@functools.cache
def _cache_lock(process: int) -> threading.Lock:  # a fork would inherit it held
    return threading.Lock()


@dataclass(frozen=True)
class PageCache:
    """A size-bounded folder of pages from remote files, which the ranks of one machine can share."""

    folder: str
    max_bytes: int

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            with open(path, "rb") as file:
                checksum, page = file.read(_CHECKSUM_BYTES), file.read()
            os.utime(path)
        except OSError:
            return None
        # The checksum also tells a page that another rank is still writing.
        return page if xxhash.xxh3_64_digest(page) == checksum else None

    def put(self, key: str, page: bytes) -> None:
        record = xxhash.xxh3_64_digest(page) + page
        if len(record) > self.max_bytes:
            return
        with files.naming_failures(self.folder):
            os.makedirs(self.folder, exist_ok=True)
            with _cache_lock(os.getpid()), self._usage_file() as usage:
                recorded = os.pread(usage, _USAGE_DIGITS, 0)
                used = int(recorded) if recorded.isdigit() else self.max_bytes
                if used + len(record) > self.max_bytes:
                    used = self._evict(down_to=self.max_bytes * 9 // 10 - len(record))
                os.pwrite(usage, str(used + len(record)).zfill(_USAGE_DIGITS).encode(), 0)
                with open(self._path(key), "wb") as file:
                    file.write(record)

    @contextlib.contextmanager
    def _usage_file(self) -> Iterator[int]:
        """The descriptor of the count of bytes in use.

        Some network file systems have no locks. Two ranks may then count only one of their two pages, which the next
        eviction puts right, as it counts afresh.
        """
        descriptor = os.open(f"{self.folder}/tokenloom.usage", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            os.close(descriptor)

    def _evict(self, down_to: int) -> int:
        """Drop the pages read longest ago. Returns the bytes still in use."""
        found = []
        for name in os.listdir(self.folder):
            if name.endswith(_PAGE_SUFFIX):
                with contextlib.suppress(FileNotFoundError):
                    found.append((os.stat(path := f"{self.folder}/{name}"), path))
        used = sum(status.st_size for status, _ in found)
        for status, path in sorted(found, key=lambda page: page[0].st_mtime_ns):
            if used <= down_to:
                break
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
            used -= status.st_size
        return used

    def _path(self, key: str) -> str:
        return f"{self.folder}/{xxhash.xxh3_128_hexdigest(key.encode())}{_PAGE_SUFFIX}"
