"""The local file system as a store."""

import os
from stat import S_ISDIR
from typing import BinaryIO

from tokenloom.storage.paths import Edition, Entry, Replaced


class LocalStore:
    def stat(self, path: str) -> Entry | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        # Tools that copy a file can keep its modification time, but not its change time.
        return Entry(path, S_ISDIR(status.st_mode), status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")

    def measure(self, path: str) -> Edition:
        return edition_of(os.stat(path))

    def list(self, folder: str) -> dict[str, bool]:
        with os.scandir(folder) as entries:
            return {entry.name: _is_folder(entry) for entry in entries}

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def read(self, path: str, offset: int, length: int, edition: Edition | None = None) -> bytes:
        """With an `edition`, the bytes are of that one, or `Replaced` is raised."""
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data = os.pread(descriptor, length, offset)
            while len(data) < length and (more := os.pread(descriptor, length - len(data), offset + len(data))):
                data += more
            if edition and edition_of(os.fstat(descriptor)) != edition:
                raise Replaced
            return data
        finally:
            os.close(descriptor)

    def read_ends(self, path: str, head: int, tail: int) -> tuple[int, bytes, bytes]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            size = os.lseek(descriptor, 0, os.SEEK_END)
            last = os.pread(descriptor, tail, max(size - tail, 0)) if tail else b""
            return size, os.pread(descriptor, head, 0), last
        finally:
            os.close(descriptor)

    def staging_folder(self, path: str) -> str:
        folder = os.path.dirname(path)
        os.makedirs(folder, exist_ok=True)
        return folder

    def publish(self, staged: BinaryIO, path: str) -> None:
        os.fsync(staged.fileno())
        os.replace(staged.name, path)

    def remove(self, path: str) -> None:
        os.remove(path)


def edition_of(status: os.stat_result) -> Edition:
    # Not the inode number, which some network file systems make up afresh for the same file.
    return Edition(status.st_size, str(status.st_mtime_ns))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that points at itself
        return False
