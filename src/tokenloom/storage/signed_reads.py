"""Range reads from S3 as plain HTTP requests to URLs that the driver has signed.

Through the driver, a request costs milliseconds of Python, which would cap a loader and hold up its trainer.
"""

import functools
import http.client
import io
import time
from typing import Any, NamedTuple

import urllib3
from botocore.utils import get_environ_proxies

from tokenloom.storage import retries, waiting
from tokenloom.storage.waiting import CONCURRENT_READS

FIRST_REST_SECONDS = 1.0
_TRICKLE_BYTES_PER_SECOND = 1024
_RENEW_SECONDS = 300  # temporary keys are replaced while they have longer than this to live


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


class _Rest(NamedTuple):
    """A time for which a bucket's reads are left to the driver. It doubles with each refusal in a row."""

    seconds: float
    until: float


class SignedReads:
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
            seconds = min(2 * rest.seconds, _RENEW_SECONDS) if rest else FIRST_REST_SECONDS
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
