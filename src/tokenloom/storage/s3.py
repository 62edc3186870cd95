"""S3 through s3fs. Listings and uploads are cut into single requests here, so that a fault costs only one of them.

Ranges are read by plain HTTP requests to URLs that the driver has signed. Through the driver, a request costs
milliseconds of Python, which would cap a loader and hold up its trainer.

obstore cannot take this module's place: it hangs in a forked process, such as a DataLoader's worker, and cannot list a
folder that has a key with a doubled slash.
"""

import contextlib
import functools
import http.client
import io
import itertools
import os
import time
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import fsspec
import urllib3
from botocore.utils import get_environ_proxies
from fsspec.asyn import sync

from tokenloom.storage import retries, waiting
from tokenloom.storage.paths import Edition, Entry, Replaced
from tokenloom.storage.remote import RemoteStore, range_header
from tokenloom.storage.waiting import CONCURRENT_READS, finish_within, is_overlapped, overlapped

PART_BYTES = 8 << 20
_MAX_PARTS, _CONCURRENT_PARTS = 10_000, 4
_SMALL_READ_BYTES = 1 << 20
_ABORT_SECONDS = 3
_RANGE_NOT_SATISFIABLE = 416
_FIRST_REST_SECONDS = 1.0
_TRICKLE_BYTES_PER_SECOND = 1024
_RENEW_SECONDS = 300  # temporary keys are replaced while they have longer than this to live


class S3Store(RemoteStore):
    """One for all buckets."""

    def driver_options(self) -> dict[str, Any]:
        # Retries happen in one place, the connection, so that their bound is known.
        ours = {"max_pool_connections": CONCURRENT_READS, "retries": {"total_max_attempts": 1}}
        ours |= {"connect_timeout": retries.TIMEOUT, "read_timeout": retries.TIMEOUT, "signature_version": "s3v4"}
        return {"config_kwargs": ours | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})}

    def connect(self) -> Any:
        driver = super().connect()
        driver.retries = 1
        self._signed = _SignedReads(driver)
        return driver

    def read(self, path: str, offset: int, length: int, edition: Edition | None = None) -> bytes:
        # A loader's rows get one try on the thread that asks: handing each to another costs half as much again.
        if is_overlapped() and 0 < length <= _SMALL_READ_BYTES:
            with contextlib.suppress(Exception):  # a fault that lasts is met again below, and dealt with
                answer = self._signed.read(path, range_header(offset, length))
                if answer and len(answer[0]) == length:
                    self.connection.has_answered = True
                    return _bytes_of(answer, edition)
        return super().read(path, offset, length, edition)

    def read_range(self, driver: Any, path: str, offset: int, length: int, edition: Edition | None) -> bytes:
        wanted = range_header(offset, length)
        return _bytes_of(self._signed.read(path, wanted) or _read_through_driver(driver, path, wanted), edition)

    def is_file(self, path: str) -> bool:
        bucket, key = _bucket_and_key(path)
        with contextlib.suppress(FileNotFoundError):
            self.connection.send(lambda driver: driver.call_s3("head_object", driver.req_kw, Bucket=bucket, Key=key))
            return True
        return False

    def scan(self, folder: str) -> dict[str, Entry]:
        folder = folder.rstrip("/")
        found: dict[str, Entry] = {}
        for name, entry in self._entries(folder, ""):
            if name in found:  # an object and a folder may share a name. An empty object only stands for the folder
                file, inner = sorted([found[name], entry], key=lambda each: each.is_folder)
                found |= {name: file, f"{name}/": inner} if file.size else {name: inner}
            else:
                found[name] = entry
        return found

    def _entries(self, folder: str, slashes: str) -> Iterator[tuple[str, Entry]]:
        """A key such as `in//a` is what `in/` and `/a` add up to. It is listed in `in`, under the name `/a`."""
        bucket, key = _bucket_and_key(folder + "/")
        for page in self._pages(bucket, key + slashes):
            for each in page.get("Contents", []):
                if not each["Key"].endswith("/"):  # or else it is a console's stand-in for a folder
                    name = each["Key"].removeprefix(key)
                    yield name, Entry(f"{folder}/{name}", False, each["Size"], each.get("ETag", "").strip('"'))
            for each in page.get("CommonPrefixes", []):
                name = each["Prefix"].removeprefix(key).removesuffix("/")
                if name == slashes:
                    yield from self._entries(folder, slashes + "/")
                else:
                    yield name, Entry(f"{folder}/{name}", True)

    def _pages(self, bucket: str, prefix: str) -> Iterator[dict[str, Any]]:
        place = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}

        def request(driver: Any) -> Any:
            driver.connect()
            # Parsing the dates, which nothing here uses, would be most of a listing's cost.
            driver.session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
            return driver.call_s3("list_objects_v2", **place, **driver.req_kw)

        while True:
            yield (page := self.connection.send(request))
            if not page.get("NextContinuationToken"):
                return
            place["ContinuationToken"] = page["NextContinuationToken"]

    def publish(self, staged: BinaryIO, path: str) -> None:
        size = os.fstat(staged.fileno()).st_size
        if size > PART_BYTES:
            self._upload_in_parts(staged.fileno(), size, path)
        else:
            super().publish(staged, path)

    def _upload_in_parts(self, descriptor: int, size: int, path: str) -> None:
        """Unlike the driver's, it holds few parts in memory, and a fault costs one part and not the whole."""
        place = dict(zip(("Bucket", "Key"), _bucket_and_key(path), strict=True))
        length = max(PART_BYTES, size // _MAX_PARTS + 1)

        def call(method: str, moved: int = 0, **arguments: Any) -> Any:
            return self.connection.send(lambda driver: driver.call_s3(method, **place, **arguments), moved)

        def send(offset: int) -> dict[str, Any]:
            number, body = offset // length + 1, os.pread(descriptor, length, offset)
            return {"PartNumber": number, "ETag": call("upload_part", length, PartNumber=number, Body=body)["ETag"]}

        def send_share(first: int) -> list[dict[str, Any]]:
            return [send(offset) for offset in range(0, size, length)[first::_CONCURRENT_PARTS]]

        place["UploadId"] = call("create_multipart_upload")["UploadId"]
        try:
            shares = overlapped(send_share, range(_CONCURRENT_PARTS), True)
            parts = sorted(itertools.chain(*shares), key=lambda part: part["PartNumber"])
            try:
                call("complete_multipart_upload", size, MultipartUpload={"Parts": parts})
            except FileNotFoundError:  # so some stores answer a repeat, when only the first answer was lost
                if self.measure(path).size != size:
                    raise
        except BaseException:
            # Parts that are left behind are charged for. One short try, as the store may be down or the user waiting.
            with contextlib.suppress(Exception):
                finish_within(_ABORT_SECONDS, lambda: self.connection.driver.call_s3("abort_multipart_upload", **place))
            raise


def _bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("://")[2].partition("/")
    return bucket, key


def _bytes_of(answer: tuple[bytes, str | None], edition: Edition | None) -> bytes:
    data, tag = answer
    if edition and tag and tag.strip('"') != edition.tag:
        raise Replaced
    return data


def _read_through_driver(driver: Any, path: str, wanted: str) -> tuple[bytes, str | None]:
    """The bytes, and the ETag that the driver's `cat_file` would keep to itself."""

    async def drain(body: Any) -> Any:
        with contextlib.closing(body):
            return await body.read()

    bucket, key = _bucket_and_key(path)
    try:
        response = driver.call_s3("get_object", Bucket=bucket, Key=key, Range=wanted, **driver.req_kw)
    except OSError as error:
        if retries.status_of(error) == _RANGE_NOT_SATISFIABLE:  # it has become shorter
            raise Replaced from error
        raise
    return sync(driver.loop, drain, response["Body"]), response.get("ETag")


class _Rest(NamedTuple):
    """A time for which a bucket's reads are left to the driver. It doubles with each refusal in a row."""

    seconds: float
    until: float


class _SignedReads:
    def __init__(self, driver: Any) -> None:
        self._pool = urllib3.PoolManager(maxsize=CONCURRENT_READS, retries=False, timeout=retries.TIMEOUT)
        self._pool.pool_classes_by_scheme = {
            scheme: _watching(pool) for scheme, pool in self._pool.pool_classes_by_scheme.items()
        }
        self._url = functools.lru_cache(1 << 14)(functools.partial(_sign, driver))
        self._rests: dict[str, _Rest] = {}

    def read(self, path: str, wanted: str) -> tuple[bytes, str | None] | None:
        """The bytes in a `Range`, and the object's ETag.

        None where it takes the driver: a proxy, a private certificate, another region, or a refusal to explain.
        """
        bucket = path.split("/")[2]
        rest = self._rests.get(bucket)
        if rest and waiting.clock.now() < rest.until:
            return None
        answer = self._request(path, wanted)
        if answer is None:
            seconds = min(2 * rest.seconds, _RENEW_SECONDS) if rest else _FIRST_REST_SECONDS
            self._rests[bucket] = _Rest(seconds, waiting.clock.now() + seconds)
        elif rest:
            self._rests.pop(bucket, None)
        return answer

    def _request(self, path: str, wanted: str) -> tuple[bytes, str | None] | None:
        url = self._url(path, int(time.time()) // _RENEW_SECONDS)
        if url is None:
            return None
        try:
            response = self._pool.urlopen("GET", url, headers={"Range": wanted}, redirect=False, preload_content=False)
        except urllib3.exceptions.SSLError:
            return None
        if response.status == 206:
            return response.read(decode_content=False), response.headers.get("ETag")
        response.close()
        if retries.may_pass(response.status):
            raise OSError(f"the server answered {response.status} {response.reason}")
        return None


def _sign(driver: Any, path: str, period: int) -> str | None:
    url: str = driver.sign(path, expiration=3 * _RENEW_SECONDS)
    return None if driver.config_kwargs.get("proxies") or get_environ_proxies(url) else url


class _WatchedSocket(io.RawIOBase):
    """Gives up on an answer that trickles in. A socket's own time-out starts anew with every byte."""

    def __init__(self, raw: Any) -> None:
        self._raw, self._deadline = raw, waiting.clock.now() + retries.TIMEOUT

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if waiting.clock.now() > self._deadline:
            raise TimeoutError("the answer trickles in")
        count: int = self._raw.readinto(buffer)
        self._deadline += count / _TRICKLE_BYTES_PER_SECOND
        return count

    def close(self) -> None:
        self._raw.close()
        super().close()


class _WatchedResponse(http.client.HTTPResponse):
    def begin(self) -> None:
        self.fp = io.BufferedReader(_WatchedSocket(self.fp.detach()))
        super().begin()


def _watching(pool: Any) -> Any:
    """The same class of connection pool, with watched responses."""
    connection = type("WatchedConnection", (pool.ConnectionCls,), {"response_class": _WatchedResponse})
    return type(pool.__name__, (pool,), {"ConnectionCls": connection})
