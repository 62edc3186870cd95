"""Web servers, and the Hugging Face hub."""

import functools
import re
import urllib.parse
from typing import Any

from tokenloom._version import __version__
from tokenloom.errors import TokenloomError
from tokenloom.storage import retries
from tokenloom.storage.paths import Edition
from tokenloom.storage.remote import RemoteStore, first_of, range_header

_NOT_LOGGED_IN = 401
_AT_A_COMMIT = re.compile("@[0-9a-f]{40}(/|$)")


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
        return first_of(info, ("blob_id", "xet_hash")) or super().version_of(path, info)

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
