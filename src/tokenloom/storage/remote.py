"""Object storage through fsspec. Each call is a whole request that is safe to repeat, and is retried with a bound."""

import errno
import io
import tempfile
import time
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar

from tokenloom.errors import TokenloomError, import_extra
from tokenloom.storage.paths import Entry

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.3, 1.0, 3.0, 8.0)
CONCURRENT_READS = 64
_STREAM_BUFFER = 8 << 20
_LASTING_FAULTS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)


def _retry(request: Callable[[], T]) -> T:
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return request()
        except _LASTING_FAULTS:
            raise
        except Exception as error:  # each driver has its own types for a dropped connection
            if "Credentials" in type(error).__name__:
                raise PermissionError(errno.EACCES, f"{error}") from error
            if not delays:
                raise OSError(errno.EIO, f"{error} (tried {len(RETRY_DELAYS) + 1} times)") from error
        time.sleep(delays.pop(0))


class RemoteStore:
    def __init__(self, scheme: str) -> None:
        import fsspec

        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        if scheme in ("s3", "s3a"):
            import_extra("s3fs", "s3")
            # Retries happen in one place, here, so that their bound is known.
            options["config_kwargs"] = {"max_pool_connections": CONCURRENT_READS, "retries": {"total_max_attempts": 1}}
        try:
            self._fs = fsspec.filesystem(scheme, **options)
        except (ValueError, ImportError) as error:
            raise TokenloomError(f"Cannot use {scheme}:// paths: {error}") from error
        self._fs.retries = 1

    def stat(self, path: str) -> Entry | None:
        try:
            info = _retry(lambda: self._fs.info(path))
        except FileNotFoundError:
            return None
        version = next((info[key] for key in ("ETag", "etag", "generation", "mtime", "created") if key in info), "")
        return Entry(path, info["type"] == "directory", info.get("size") or 0, str(version))

    def list(self, folder: str) -> dict[str, bool]:
        own = self._fs._strip_protocol(folder).rstrip("/")
        listing = _retry(lambda: self._fs.ls(folder, detail=True))  # the driver follows the pages
        names = ((info["name"].rstrip("/"), info["type"] == "directory") for info in listing)
        return {name.rpartition("/")[2]: is_folder for name, is_folder in names if name != own}

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_RangeReader(self, path, self.size(path)), _STREAM_BUFFER)

    def read(self, path: str, offset: int, length: int) -> bytes:
        def request() -> bytes:
            data: bytes = self._fs.cat_file(path, start=offset, end=offset + length)
            if len(data) != length:
                raise OSError(f"got {len(data)} of {length} bytes at offset {offset}")
            return data

        return _retry(request) if length else b""

    def read_ends(self, path: str, head: int, tail: int) -> tuple[int, bytes, bytes]:
        size = self.size(path)
        return size, self.read(path, 0, min(head, size)), self.read(path, max(size - tail, 0), min(tail, size))

    def staging_folder(self, path: str) -> str:
        return tempfile.gettempdir()

    def publish(self, staged: BinaryIO, path: str) -> None:
        # An object appears whole or not at all, so no rename is needed.
        _retry(lambda: self._fs.put_file(staged.name, path))

    def remove(self, path: str) -> None:
        _retry(lambda: self._fs.rm_file(path))

    def size(self, path: str) -> int:
        entry = self.stat(path)
        if entry is None or entry.is_folder:
            raise FileNotFoundError(errno.ENOENT, "No such object")
        return entry.size


class _RangeReader(io.RawIOBase):
    """A seekable file whose every read is a retried range request."""

    def __init__(self, store: RemoteStore, path: str, size: int) -> None:
        self._store, self._path, self._size, self._position = store, path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._store.read(self._path, self._position, max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
