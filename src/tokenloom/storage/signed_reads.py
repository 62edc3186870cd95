"""Range reads from S3 as plain HTTP requests to URLs that the driver has signed.

Through the driver, a request costs milliseconds of Python, which would cap a loader and hold up its trainer.
"""

import functools
import time
from typing import Any, NamedTuple

from tokenloom.storage.retries import may_pass

FIRST_REST_SECONDS = 1.0
_RENEW_SECONDS = 300  # temporary keys are replaced while they have longer than this to live


class _Rest(NamedTuple):
    """A time for which a bucket's reads are left to the driver. It doubles with each refusal in a row."""

    seconds: float
    until: float


class SignedReads:
    def __init__(self, driver: Any, connections: int, timeout: float) -> None:
        import urllib3

        self._pool = urllib3.PoolManager(maxsize=connections, retries=False, timeout=timeout)
        self._url = functools.lru_cache(1 << 14)(functools.partial(_sign, driver))
        self._rests: dict[str, _Rest] = {}

    def read(self, path: str, wanted: str) -> tuple[bytes, str | None] | None:
        """The bytes in a `Range`, and the object's ETag.

        None where it takes the driver: a proxy, a private certificate, another region, or a refusal to explain.
        """
        bucket = path.split("/")[2]
        rest = self._rests.get(bucket)
        if rest and time.monotonic() < rest.until:
            return None
        answer = self._request(path, wanted)
        if answer is None:
            seconds = min(2 * rest.seconds, _RENEW_SECONDS) if rest else FIRST_REST_SECONDS
            self._rests[bucket] = _Rest(seconds, time.monotonic() + seconds)
        elif rest:
            self._rests.pop(bucket, None)
        return answer

    def _request(self, path: str, wanted: str) -> tuple[bytes, str | None] | None:
        from urllib3.exceptions import SSLError

        url = self._url(path, int(time.time()) // _RENEW_SECONDS)
        if url is None:
            return None
        try:
            response = self._pool.urlopen("GET", url, headers={"Range": wanted}, redirect=False, preload_content=False)
        except SSLError:
            return None
        if response.status == 206:
            return response.read(decode_content=False), response.headers.get("ETag")
        response.close()
        if may_pass(response.status):
            raise OSError(f"the server answered {response.status} {response.reason}")
        return None


def _sign(driver: Any, path: str, period: int) -> str | None:
    from botocore.utils import get_environ_proxies

    url: str = driver.sign(path, expiration=3 * _RENEW_SECONDS)
    return None if driver.config_kwargs.get("proxies") or get_environ_proxies(url) else url
