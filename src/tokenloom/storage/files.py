"""Whole-file operations on any store, and the one way to write: a file appears complete or not at all."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from stat import S_ISDIR
from types import TracebackType
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import xxhash

from tokenloom.errors import TokenloomError, import_extra
from tokenloom.storage.paths import Edition, Entry, Replaced

if TYPE_CHECKING:
    from tokenloom.storage.remote import RemoteStore

LFS_POINTER_BYTES = 1024  # every pointer is shorter
_LFS_POINTER = re.compile(
    rb"(?:\xef\xbb\xbf)?version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n"
    rb"(?:ext-\S+ \S+\r?\n)*oid \w+:\w+\r?\nsize (?P<size>\d+)\s*"
)
_S3_SCHEMES = ("s3", "s3a")
_PARTIAL = ".tokenloom-partial"
_WRITEBACK_BYTES = 8 << 20
_REMEDIES = {
    errno.ENOENT: "Check the path.",
    errno.EACCES: "Check your permissions or credentials.",
    errno.ENOSPC: "Free some space and run the same command again.",
    errno.ESTALE: "Load the dataset again, or run the same command again.",
    errno.EDQUOT: "Free some space and run the same command again.",
}


class LocalStore:
    """The local file system, with the calls of a `RemoteStore`."""

    def stat(self, path: str) -> Entry | None:
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        # Tools that copy a file can keep its modification time, but not its change time.
        return Entry(path, S_ISDIR(status.st_mode), status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")

    def is_file(self, path: str) -> bool:
        return (entry := self.stat(path)) is not None and not entry.is_folder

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


_LOCAL = LocalStore()


def store(path: str) -> "LocalStore | RemoteStore":
    if "://" not in path:
        return _LOCAL
    scheme, _, rest = path.partition("://")
    scheme = scheme.lower()
    host = "" if scheme in _S3_SCHEMES else rest.partition("/")[0]  # one driver serves every bucket
    return _remote(scheme, host, os.getpid())


@functools.cache
def _remote(scheme: str, host: str, process: int) -> "RemoteStore":  # connections do not survive a fork
    """Imported here, so that work on a disk loads nothing of the network."""
    origin = f"{scheme}://{host}"
    if scheme in _S3_SCHEMES:
        import_extra("s3fs", "s3")
        from tokenloom.storage.s3 import S3Store

        return S3Store(origin)
    from tokenloom.storage.remote import HubStore, RemoteStore, WebStore

    return {"http": WebStore, "https": WebStore, "hf": HubStore}.get(scheme, RemoteStore)(origin)


def failure(path: str, error: OSError) -> TokenloomError:
    reason = error.strerror or str(error) or type(error).__name__
    return TokenloomError(f"{path}: {reason}. {_REMEDIES.get(error.errno or 0, '')}".rstrip())


@contextlib.contextmanager
def naming_failures(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(path, error) from error


def stat(path: str) -> Entry | None:
    with naming_failures(path):
        return store(path).stat(path)


def exists(path: str) -> bool:
    return stat(path) is not None


def is_file(path: str) -> bool:
    """On S3, a file that is not there costs `exists` a second request, to see whether a folder is."""
    with naming_failures(path):
        return store(path).is_file(path)


def is_folder(path: str) -> bool:
    entry = stat(path)
    return entry is not None and entry.is_folder


def list_folder(folder: str) -> dict[str, bool]:
    """Each name in the folder, sorted, and whether it is a folder itself. Empty if there is no such folder."""
    with naming_failures(folder):
        try:
            return dict(sorted(store(folder).list(folder).items()))
        except FileNotFoundError:
            return {}


def scan_folder(folder: str) -> dict[str, Entry]:
    """Like `list_folder`, with all that the listing says. An entry without a version needs a `stat` of its own."""
    found = store(folder)
    if isinstance(found, LocalStore):
        return {name: Entry(f"{folder.rstrip('/')}/{name}", each) for name, each in list_folder(folder).items()}
    with naming_failures(folder):
        try:
            return dict(sorted(found.scan(folder).items()))
        except FileNotFoundError:
            return {}


@contextlib.contextmanager
def open_stream(path: str) -> Iterator[BinaryIO]:
    with naming_failures(path), store(path).open(path) as stream:
        yield stream


def read_ends(path: str, head: int, tail: int = 0) -> tuple[int, bytes, bytes]:
    """The file's size, first bytes and last bytes: all that opening a shard needs, in one visit."""
    try:
        return store(path).read_ends(path, head, tail)
    except OSError as error:
        raise failure(path, error) from error


def file_id(path: str) -> object:
    """Equal for two paths that lead to one file or folder."""
    try:
        status = None if "://" in path else os.stat(path)
    except OSError:
        return path
    return (status.st_dev, status.st_ino) if status and status.st_ino else path


def measure(path: str) -> Edition:
    """What tells this file from one that later takes its place."""
    try:
        return store(path).measure(path)
    except OSError as error:
        raise failure(path, error) from error


def size_of(path: str) -> int:
    return measure(path).size


def read_bytes(path: str, limit: int | None = None) -> bytes:
    size, data, _ = read_ends(path, 1 << 16)
    refuse_lfs_pointer(path, data)
    if limit is not None and size > limit:
        raise TokenloomError(f"{path}: {size:,} bytes is over the limit of {limit:,} for such a file. Check the path.")
    if size <= len(data):
        return data
    with naming_failures(path):
        return store(path).read(path, 0, size)


def checksum_of(path: str) -> str:
    """The same as the `checksum` of the `NewFile` that wrote it."""
    content = xxhash.xxh3_64()
    with open_stream(path) as file:
        while piece := file.read(1 << 20):
            content.update(piece)
    return content.hexdigest()


def refuse_lfs_pointer(path: str, head: bytes) -> None:
    """A repository that was cloned without Git LFS has a short note in the place of each large file.

    `head` is the file's first `LFS_POINTER_BYTES` bytes or more, as they are stored.
    """
    if pointer := _LFS_POINTER.fullmatch(head[:LFS_POINTER_BYTES]):
        raise TokenloomError(
            f"{path} is a Git LFS pointer: the {int(pointer['size']):,} bytes that it stands for were never "
            "downloaded. Run `git lfs pull` in its repository."
        )


def remove(path: str) -> None:
    with naming_failures(path), contextlib.suppress(FileNotFoundError):
        store(path).remove(path)


def is_partial(name: str) -> bool:
    """Whether this is what a killed writer leaves behind."""
    return name.endswith(_PARTIAL)


class NewFile:
    """A file under construction. As a context manager it commits on success and vanishes on failure."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.size = 0
        self._flushed = 0
        self._flusher, self._flushes = ThreadPoolExecutor(1, "tokenloom-flush"), list[Future[None]]()
        self._hash = xxhash.xxh3_64()
        with naming_failures(path):
            folder = store(path).staging_folder(path)
            self._file = open(f"{folder}/.{os.urandom(8).hex()}{_PARTIAL}", "x+b")  # noqa: SIM115

    def write(self, data: Any) -> None:
        with naming_failures(self.path):
            self.size += self._file.write(data)
            self._hash.update(data)
            if self.size - self._flushed >= _WRITEBACK_BYTES and store(self.path) is _LOCAL:
                self._flush_behind()

    def _flush_behind(self) -> None:
        """Send what is written so far to the disk, in the background, so that the commit has little to wait for."""
        if not self._flushes or self._flushes[-1].done():
            self._flushes.append(self._flusher.submit(os.fsync, self._file.fileno()))
            self._flushed = self.size

    def patch(self, offset: int, data: bytes) -> None:
        """Fill in a header field that could not be known earlier. Call it after the last `write`."""
        with naming_failures(self.path):
            self._file.seek(offset)
            self._file.write(data)
            self._file.seek(0)
            self._hash.reset()
            while block := self._file.read(1 << 20):
                self._hash.update(block)

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()

    def commit(self) -> None:
        try:
            with naming_failures(self.path):
                self._file.flush()
                for flush in self._flushes:
                    flush.result()  # the system reports a failed write to one fsync only
                store(self.path).publish(self._file, self.path)
        finally:
            self.discard()

    def discard(self) -> None:
        self._flusher.shutdown()
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(OSError):
            os.remove(self._file.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if kind is None:
            self.commit()
        else:
            self.discard()


def write_bytes(path: str, data: bytes) -> None:
    with NewFile(path) as file:
        file.write(data)
