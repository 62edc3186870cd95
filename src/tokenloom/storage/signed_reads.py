"""Range reads from S3 as plain HTTP requests to URLs that the driver has signed.

Through the driver, a request costs milliseconds of Python, which would cap a loader and hold up its trainer.
"""

import functools
import time
from typing import Any

_RENEW_SECONDS = 300  # temporary keys are replaced while they have longer than this to live


class SignedReads:
    def __init__(self, driver: Any, connections: int, timeout: float) -> None:
        import urllib3

        self._driver = driver
        self._pool = urllib3.PoolManager(maxsize=connections, retries=False, timeout=timeout)
        self._url = functools.lru_cache(1 << 14)(self._sign)

    def _sign(self, path: str, period: int) -> str | None:
        from botocore.utils import get_environ_proxies

        url: str = self._driver.sign(path, expiration=3 * _RENEW_SECONDS)
        return None if self._driver.config_kwargs.get("proxies") or get_environ_proxies(url) else url

    def read(self, path: str, offset: int, length: int) -> bytes | None:
        """None where it takes the driver: a proxy, a private certificate, another region, or a refusal to explain."""
        from urllib3.exceptions import SSLError

        url = self._url(path, int(time.time()) // _RENEW_SECONDS)
        if url is None:
            return None
        headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
        try:
            response = self._pool.urlopen("GET", url, headers=headers, redirect=False, preload_content=False)
        except SSLError:
            return None
        if response.status == 206:
            return response.read(decode_content=False)
        response.close()
        if response.status >= 500 or response.status == 429:
            raise OSError(f"the server answered {response.status} {response.reason}")
        return None
