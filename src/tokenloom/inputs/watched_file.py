"""A file that keeps a checksum of what is read from it, and can end before its damage."""

import io
from typing import BinaryIO

import xxhash

from tokenloom.storage.compression import BrokenArchive, Damage


class WatchedFile(io.BufferedIOBase):
    def __init__(self, file: BinaryIO, damage: Damage | None) -> None:
        self._file, self._damage = file, damage
        self._hash = xxhash.xxh3_64()

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()

    def read(self, size: int | None = -1) -> bytes:
        return self._seen(self._file.read(self._allowed(size)))

    def readline(self, size: int | None = -1) -> bytes:
        return self._seen(self._file.readline(self._allowed(size)))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _seen(self, data: bytes) -> bytes:
        self._hash.update(data)
        return data

    def _allowed(self, size: int | None) -> int:
        size = -1 if size is None else size
        if self._damage is None:
            return size
        if (sound := self._damage.offset - self.tell()) <= 0:
            raise BrokenArchive(self._damage.cause)
        return sound if size < 0 else min(size, sound)
