"""A size-bounded folder of pages from remote files, which the ranks of one machine can share."""

import contextlib
import fcntl
import os
from dataclasses import dataclass

import xxhash

from tokenloom.storage.files import naming_failures

_SUFFIX = ".tokenloom-page"
_CHECKSUM_BYTES = 8


@dataclass(frozen=True)
class PageCache:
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
        with naming_failures(self.folder):
            os.makedirs(self.folder, exist_ok=True)
            with open(f"{self.folder}/tokenloom.usage", "a+") as usage:
                fcntl.flock(usage, fcntl.LOCK_EX)
                usage.seek(0)
                recorded = usage.read()
                used = int(recorded) if recorded.isdigit() else self.max_bytes
                if used + len(record) > self.max_bytes:
                    used = self._evict(down_to=self.max_bytes * 9 // 10 - len(record))
                usage.truncate(0)
                usage.write(str(used + len(record)))
                usage.flush()
                with open(self._path(key), "wb") as file:
                    file.write(record)

    def _evict(self, down_to: int) -> int:
        """Drop the pages read longest ago. Returns the bytes still in use."""
        with os.scandir(self.folder) as entries:
            found = [(entry.stat(), entry.path) for entry in entries if entry.name.endswith(_SUFFIX)]
        used = sum(status.st_size for status, _ in found)
        for status, path in sorted(found, key=lambda page: page[0].st_mtime_ns):
            if used <= down_to:
                break
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
            used -= status.st_size
        return used

    def _path(self, key: str) -> str:
        return f"{self.folder}/{xxhash.xxh3_128_hexdigest(key.encode())}{_SUFFIX}"
