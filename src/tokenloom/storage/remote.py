"""Object storage through fsspec. Each call is a whole request that is safe to repeat, and is retried with a bound."""

import contextlib
import errno
import io
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from tokenloom.errors import TokenloomError, import_extra
from tokenloom.storage.paths import Edition, Entry, Replaced
from tokenloom.storage.signed_reads import SignedReads
from tokenloom.storage.thread_pool import CONCURRENT_READS

T = TypeVar("T")

RETRY_DELAYS = (0.1, 0.3, 1.0, 3.0, 8.0)
PART_BYTES = 16 << 20
_MAX_PARTS, _CONCURRENT_PARTS = 10_000, 4
_TIMEOUT = 30  # seconds; s3fs's own are too short for a machine at full load
_STREAM_BUFFER = 8 << 20
_CONTENT_TAGS = ("ETag", "etag", "generation")  # unlike times, a listing and a look-up give these alike


def _retry(request: Callable[[], T]) -> T:
    delays = list(RETRY_DELAYS)
    while True:
        try:
            return request()
        except Exception as error:  # each driver has its own types for a dropped connection
            reason = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".")
            kind = type(error).__name__
            if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError):
                raise FileNotFoundError(errno.ENOENT, "No such bucket or object") from error
            if isinstance(error, PermissionError) or "Credentials" in kind:
                raise PermissionError(errno.EACCES, reason) from error
            if isinstance(error, ValueError | NotImplementedError) or kind == "ParamValidationError":
                raise OSError(errno.EINVAL, reason or kind) from error
            if not delays:
                raise OSError(errno.EIO, f"{reason or kind} (tried {len(RETRY_DELAYS) + 1} times)") from error
        time.sleep(delays.pop(0))


def _entry(path: str, info: dict[str, Any], version_keys: tuple[str, ...]) -> Entry:
    version = next((str(info[key]).strip('"') for key in version_keys if info.get(key)), "")
    return Entry(path, info["type"] == "directory", info.get("size") or 0, version)


class RemoteStore:
    def __init__(self, scheme: str) -> None:
        import fsspec

        options: dict[str, Any] = {"use_listings_cache": False, "skip_instance_cache": True}
        self._is_s3 = scheme in ("s3", "s3a")
        if self._is_s3:
            import_extra("s3fs", "s3")
            # Retries happen in one place, here, so that their bound is known.
            ours = {"max_pool_connections": CONCURRENT_READS, "retries": {"total_max_attempts": 1}}
            ours |= {"connect_timeout": _TIMEOUT, "read_timeout": _TIMEOUT, "signature_version": "s3v4"}
            options["config_kwargs"] = ours | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        try:
            self._fs = fsspec.filesystem(scheme, **options)
        except (ValueError, ImportError) as error:
            raise TokenloomError(f"Cannot use {scheme}:// paths: {error}") from error
        self._fs.retries = 1
        self._signed = SignedReads(self._fs, CONCURRENT_READS, _TIMEOUT) if self._is_s3 else None
        self._driver_only: set[str] = set()  # buckets that signed URLs do not reach

    def stat(self, path: str) -> Entry | None:
        try:
            return _entry(path, _retry(lambda: self._fs.info(path)), (*_CONTENT_TAGS, "mtime", "created"))
        except FileNotFoundError:
            return None

    def scan(self, folder: str) -> dict[str, Entry]:
        if self._is_s3:  # parsing the dates, which nothing here uses, would be most of a listing's cost
            _retry(self._fs.connect)
            self._fs.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
        own = self._fs._strip_protocol(folder).rstrip("/")
        listing = _retry(lambda: self._fs.ls(folder, detail=True))  # the driver follows the pages
        named = ((info["name"].rstrip("/"), info) for info in listing)
        inside = {name.rpartition("/")[2]: info for name, info in named if name != own}
        return {name: _entry(f"{folder}/{name}", info, _CONTENT_TAGS) for name, info in inside.items()}

    def list(self, folder: str) -> dict[str, bool]:
        return {name: entry.is_folder for name, entry in self.scan(folder).items()}

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_RangeReader(self, path, self.size(path)), _STREAM_BUFFER)

    def read(self, path: str, offset: int, length: int, edition: Edition | None = None) -> bytes:
        def request() -> bytes:
            bucket, data = path.split("/")[2], None
            if self._signed and bucket not in self._driver_only:
                data = self._signed.read(path, offset, length)
            if data is None:
                data = bytes(self._fs.cat_file(path, start=offset, end=offset + length))
                self._driver_only.add(bucket)
            if len(data) != length:
                raise OSError(f"got {len(data)} of {length} bytes at offset {offset}")
            return data

        data = _retry(request) if length else b""
        if edition and self.measure(path) != edition:
            raise Replaced
        return data

    def read_ends(self, path: str, head: int, tail: int) -> tuple[int, bytes, bytes]:
        size = self.size(path)
        first, at = self.read(path, 0, min(head, size)), max(size - tail, 0)
        return size, first, first[at:] if size <= head else self.read(path, at, size - at)

    def staging_folder(self, path: str) -> str:
        return tempfile.gettempdir()

    def publish(self, staged: BinaryIO, path: str) -> None:
        # An object appears whole or not at all, so no rename is needed.
        size = os.fstat(staged.fileno()).st_size
        if self._is_s3 and size > PART_BYTES:
            self._upload_in_parts(staged.fileno(), size, path)
        else:
            _retry(lambda: self._fs.put_file(staged.name, path))

    def _upload_in_parts(self, descriptor: int, size: int, path: str) -> None:
        """Unlike the driver's, it holds few parts in memory, and a fault costs one part and not the whole."""
        bucket, key, _ = self._fs.split_path(path)
        length = max(PART_BYTES, size // _MAX_PARTS + 1)

        def call(method: str, **arguments: Any) -> Any:
            return _retry(lambda: self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments))

        def send(offset: int) -> dict[str, Any]:
            number, body = offset // length + 1, os.pread(descriptor, length, offset)
            tag = call("upload_part", UploadId=upload, PartNumber=number, Body=body)["ETag"]
            return {"PartNumber": number, "ETag": tag}

        upload = call("create_multipart_upload")["UploadId"]
        try:
            with ThreadPoolExecutor(_CONCURRENT_PARTS, "tokenloom-upload") as pool:
                parts = list(pool.map(send, range(0, size, length)))
            try:
                call("complete_multipart_upload", UploadId=upload, MultipartUpload={"Parts": parts})
            except FileNotFoundError:  # so some stores answer a repeat, when only the first answer was lost
                if self.size(path) != size:
                    raise
        except BaseException:
            with contextlib.suppress(OSError):  # parts that are left behind are charged for
                call("abort_multipart_upload", UploadId=upload)
            raise

    def remove(self, path: str) -> None:
        _retry(lambda: self._fs.rm_file(path))

    def size(self, path: str) -> int:
        return self.measure(path).size

    def measure(self, path: str) -> Edition:
        entry = self.stat(path)
        if entry is None or entry.is_folder:
            raise FileNotFoundError(errno.ENOENT, "No such object")
        return Edition(entry.size, entry.version)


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

    def readall(self) -> bytes:  # the inherited one would make a request for each 8 kB
        return self.read(max(0, self._size - self._position)) or b""

    def readinto(self, buffer: Any) -> int:
        data = self._store.read(self._path, self._position, max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
