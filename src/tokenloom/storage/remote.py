"""Any store that fsspec has a driver for, and what web servers and the Hugging Face hub need besides."""

import errno
import functools
import io
import math
import os
import re
import tempfile
import threading
import urllib.parse
from collections import deque
from collections.abc import Callable
from typing import Any, BinaryIO

from tokenloom._version import __version__
from tokenloom.errors import TokenloomError
from tokenloom.storage import retries
from tokenloom.storage.paths import Edition, Entry, Replaced, unknown_version
from tokenloom.storage.waiting import begun

_STREAM_BUFFER = 8 << 20
_STRETCHES_AHEAD = 2
_READS_BEFORE_ASKING_AHEAD = 2  # so many make up one column of a Parquet file, and the next may not be wanted
_CONTENT_TAGS = ("ETag", "etag", "generation")  # unlike times, a listing and a look-up give these alike
_DIGESTS = ("Content-MD5", "Digest")
_TIMES = ("mtime", "Last-Modified", "LastModified", "last_modified", "modificationTime", "modify", "created")
_NOT_LOGGED_IN = 401
_AT_A_COMMIT = re.compile("@[0-9a-f]{40}(/|$)")


def _first_of(info: dict[str, Any], keys: tuple[str, ...]) -> str:
    """Each driver has its own name for what tells a file's version."""
    return next((str(info[key]).strip('"') for key in keys if info.get(key)), "")


def _entry(path: str, info: dict[str, Any], version: str) -> Entry:
    return Entry(path, info["type"] == "directory", info.get("size") or 0, version)


class RemoteStore:
    refusal_advice = ""

    def __init__(self, origin: str) -> None:
        """`origin` is the start of a URL, with the host, account or port that the driver has to be told."""
        self.origin = origin
        self.connection = retries.Connection(origin.removesuffix("://"), self.connect, self.refusal_advice)

    def driver_options(self) -> dict[str, Any]:
        return {}

    def connect(self) -> Any:
        import fsspec

        options = {"use_listings_cache": False, "skip_instance_cache": True} | self.driver_options()
        try:
            return fsspec.url_to_fs(self.origin, **options)[0]
        except (ValueError, ImportError) as error:
            raise TokenloomError(f"Cannot use {self.origin.partition('://')[0]}:// paths: {error}") from error

    def look_up(self, driver: Any, path: str) -> dict[str, Any]:
        """One try at what the store knows of a path."""
        return dict(driver.info(path))

    def version_of(self, path: str, info: dict[str, Any]) -> str:
        return _first_of(info, (*_CONTENT_TAGS, *_DIGESTS, *_TIMES)) or unknown_version()

    def read_range(self, driver: Any, path: str, offset: int, length: int, edition: Edition | None) -> bytes:
        """One try at some bytes."""
        data = bytes(driver.cat_file(path, start=offset, end=offset + length))
        self.check_edition(driver, path, edition)
        return data

    def check_edition(self, driver: Any, path: str, edition: Edition | None) -> None:
        """Drivers do not say which edition they read, so that takes a second request."""
        if edition and self._described(driver, path).has_changed_since(*edition):
            raise Replaced

    def _described(self, driver: Any, path: str) -> Entry:
        info = self.look_up(driver, path)
        return _entry(path, info, self.version_of(path, info))

    def stat(self, path: str) -> Entry | None:
        try:
            return self.connection.send(lambda driver: self._described(driver, path))
        except FileNotFoundError:
            return None

    def is_file(self, path: str) -> bool:
        return (entry := self.stat(path)) is not None and not entry.is_folder

    def measure(self, path: str) -> Edition:
        entry = self.stat(path)
        if entry is None or entry.is_folder:
            raise FileNotFoundError(errno.ENOENT, "No such object")
        return Edition(entry.size, entry.version)

    def scan(self, folder: str) -> dict[str, Entry]:
        own = self.connection.driver._strip_protocol(folder).rstrip("/")
        # The driver follows the pages, of which there may be any number.
        listing = self.connection.send(lambda driver: driver.ls(folder, detail=True), size=math.inf)
        named = ((info["name"].rstrip("/"), info) for info in listing)
        inside = {name.rpartition("/")[2]: info for name, info in named if name != own}
        return {name: _entry(f"{folder}/{name}", info, _first_of(info, _CONTENT_TAGS)) for name, info in inside.items()}

    def list(self, folder: str) -> dict[str, bool]:
        return {name: entry.is_folder for name, entry in self.scan(folder).items()}

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_RangeReader(self, path, self.measure(path)), _STREAM_BUFFER)

    def read(self, path: str, offset: int, length: int, edition: Edition | None = None) -> bytes:
        """With an `edition`, the bytes are of that one, or `Replaced` is raised."""

        def request(driver: Any) -> bytes:
            data = self.read_range(driver, path, offset, length, edition)
            if len(data) > length:
                raise NotImplementedError("its server does not answer requests for ranges. Download the file first")
            if len(data) < length:
                raise OSError(f"got {len(data)} of {length} bytes at offset {offset}")
            return data

        return self.connection.send(request, length) if length else b""

    def read_ends(self, path: str, head: int, tail: int) -> tuple[int, bytes, bytes]:
        edition = self.measure(path)
        size = edition.size
        first, at = self.read(path, 0, min(head, size), edition), max(size - tail, 0)
        return size, first, first[at:] if size <= head else self.read(path, at, size - at, edition)

    def staging_folder(self, path: str) -> str:
        return tempfile.gettempdir()

    def publish(self, staged: BinaryIO, path: str) -> None:
        # An object appears whole or not at all, so no rename is needed.
        self.connection.send(lambda driver: driver.put_file(staged.name, path), os.fstat(staged.fileno()).st_size)

    def remove(self, path: str) -> None:
        self.connection.send(lambda driver: driver.rm_file(path))


def range_header(offset: int, length: int) -> str:
    return f"bytes={offset}-{offset + length - 1}"


class _RangeReader(io.RawIOBase):
    """A seekable file whose every read is a retried range request. Read straight on, it asks ahead."""

    def __init__(self, store: RemoteStore, path: str, edition: Edition) -> None:
        self._store, self._path, self._edition, self._position = store, path, edition, 0
        self._held = memoryview(b"")  # the bytes from the position on,
        self._coming: deque[Callable[[], bytes]] = deque()  # and the stretches after those
        self._reads_in_a_row = 0
        self._closed = threading.Event()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, self._edition.size)[whence]
        if position != self._position:
            self._position, self._held, self._reads_in_a_row = position, memoryview(b""), 0
            self._coming.clear()
        return position

    def readall(self) -> bytes:  # the inherited one would make a request for each 8 kB
        return b"".join(iter(lambda: self.read(max(0, self._edition.size - self._position)), b""))

    def readinto(self, buffer: Any) -> int:
        if not self._held:
            self._held = memoryview(
                self._coming.popleft()() if self._coming else self._fetch(self._position, len(buffer))
            )
            self._reads_in_a_row += 1
            if self._reads_in_a_row > _READS_BEFORE_ASKING_AHEAD:
                self._ask_ahead()
        data, self._held = self._held[: len(buffer)], self._held[len(buffer) :]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._closed.set()
        super().close()

    def _ask_ahead(self) -> None:
        offsets = range(self._position + len(self._held), self._edition.size, _STREAM_BUFFER)
        for offset in offsets[len(self._coming) : _STRETCHES_AHEAD]:
            self._coming.append(begun(functools.partial(self._fetch, offset, _STREAM_BUFFER), self._closed))

    def _fetch(self, offset: int, most: int) -> bytes:
        return self._store.read(self._path, offset, max(0, min(most, self._edition.size - offset)), self._edition)


class WebStore(RemoteStore):
    def driver_options(self) -> dict[str, Any]:
        import aiohttp
        import fsspec

        ours = {
            "trust_env": True,  # for http_proxy and its relatives
            "timeout": aiohttp.ClientTimeout(total=None),  # each request has a limit of its own
            "headers": {"User-Agent": f"tokenloom/{__version__}", "Accept-Encoding": "identity"},
        }
        settings = fsspec.config.conf.get("http", {}) | fsspec.config.conf.get("https", {})
        return {"client_kwargs": ours | settings.get("client_kwargs", {})}

    def look_up(self, driver: Any, path: str) -> dict[str, Any]:
        try:
            info = super().look_up(driver, path)
        except FileNotFoundError as error:
            # The driver calls every failure a missing file. A 403 is left as one: sites on buckets answer so for those.
            status = retries.status_of(error)
            if error.__cause__ and (retries.may_pass(status) or status == _NOT_LOGGED_IN):
                raise error.__cause__ from None
            raise
        if info["size"] is None:
            raise NotImplementedError("its server does not tell its size. Download the file first")
        return info


class HubStore(RemoteStore):
    refusal_advice = "Run `hf auth login`, and if the repository is gated, accept its terms on its page"

    def connect(self) -> Any:
        driver = super().connect()
        self._url_of = functools.lru_cache(1 << 14)(driver.url)  # each costs a request
        return driver

    def version_of(self, path: str, info: dict[str, Any]) -> str:
        if _AT_A_COMMIT.search(path):
            return ""  # the path says it all
        return _first_of(info, ("blob_id", "xet_hash")) or super().version_of(path, info)

    def read_range(self, driver: Any, path: str, offset: int, length: int, edition: Edition | None) -> bytes:
        """Not by the driver, which fetches 5 MiB too many, and sleeps through a rate limit as if it were stuck."""
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            get_session,
            hf_raise_for_status,
        )

        headers = build_hf_headers(token=driver.token) | {"Range": range_header(offset, length)}
        response = get_session().get(self._url_of(path), headers=headers, timeout=retries.TIMEOUT)
        hf_raise_for_status(response)
        if not _AT_A_COMMIT.search(path):
            self.check_edition(driver, path, edition)
        return bytes(response.content)


def download(url: str, path: str, timeout: float, max_size: int) -> None:
    """Fetch a URL by one request, which any server can answer, within `timeout` seconds and `max_size` bytes."""
    import aiohttp
    import fsspec
    import yarl

    def refuse_too_large(promised: int | None, received: int) -> None:
        if max(promised or 0, received) > max_size:
            raise TokenloomError(f"{url}: over the limit of {max_size:,} bytes. Raise `max_size`.")

    driver = WebStore("/".join(url.split("/")[:3]).lower()).connection.driver
    progress = fsspec.Callback(hooks={"limit": refuse_too_large})
    try:
        # Marked as encoded, so that the driver leaves a signed address as it is.
        address = yarl.URL(urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;="), encoded=True)
        with open(path, "wb") as file:
            driver.get_file(address, file, callback=progress, timeout=timeout)
    except TimeoutError:
        raise TokenloomError(f"{url}: not downloaded within {timeout:g} seconds. Raise `timeout`.") from None
    except FileNotFoundError:
        raise TokenloomError(f"{url}: the server answered 404 Not Found. Check the URL.") from None
    except aiohttp.ClientResponseError as error:
        raise TokenloomError(f"{url}: the server answered {error.status} {error.message}. Check the URL.") from None
    except aiohttp.ClientPayloadError:
        raise TokenloomError(f"{url}: the download broke off after {progress.value:,} bytes. Try again.") from None
    except (OSError, ValueError, aiohttp.ClientError) as error:
        raise TokenloomError(f"{url}: cannot be downloaded ({error}). Check the URL and the network.") from error
