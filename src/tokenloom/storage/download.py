"""Fetch an http(s) URL into a file by one request, which any server can answer."""

import urllib.parse

import aiohttp
import fsspec
import yarl

from tokenloom.errors import TokenloomError
from tokenloom.storage.files import remote_store


def download(url: str, path: str, timeout: float, max_size: int) -> None:
    """Fails if it takes more than `timeout` seconds, or has more than `max_size` bytes."""

    def refuse_too_large(promised: int | None, received: int) -> None:
        if max(promised or 0, received) > max_size:
            raise TokenloomError(f"{url}: over the limit of {max_size:,} bytes. Raise --max-size.")

    progress = fsspec.Callback(hooks={"limit": refuse_too_large})
    try:
        # Marked as encoded, so that the driver leaves a signed address as it is.
        address = yarl.URL(urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;="), encoded=True)
        with open(path, "wb") as file:
            remote_store(url).connection.driver.get_file(address, file, callback=progress, timeout=timeout)
    except TimeoutError:
        raise TokenloomError(f"{url}: not downloaded within {timeout:g} seconds. Raise --timeout.") from None
    except FileNotFoundError:
        raise TokenloomError(f"{url}: the server answered 404 Not Found. Check the URL.") from None
    except aiohttp.ClientResponseError as error:
        raise TokenloomError(f"{url}: the server answered {error.status} {error.message}. Check the URL.") from None
    except aiohttp.ClientPayloadError:
        raise TokenloomError(f"{url}: the download broke off after {progress.value:,} bytes. Try again.") from None
    except (OSError, ValueError, aiohttp.ClientError) as error:
        raise TokenloomError(f"{url}: cannot be downloaded ({error}). Check the URL and the network.") from error
