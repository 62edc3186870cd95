"""http(s) addresses, through fsspec's driver."""

from typing import Any

from tokenloom._version import __version__
from tokenloom.storage import retries
from tokenloom.storage.remote import RemoteStore

_NOT_LOGGED_IN = 401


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
