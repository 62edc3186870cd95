"""Fetch an http(s) URL into a file, within a time and a size."""

import http.client
import time
import urllib.error
import urllib.parse
import urllib.request

from tokenloom._version import __version__
from tokenloom.errors import TokenloomError

# The default opener would also follow a redirect to FTP.
_HANDLERS = (
    urllib.request.ProxyHandler,
    urllib.request.UnknownHandler,
    urllib.request.HTTPHandler,
    urllib.request.HTTPSHandler,
    urllib.request.HTTPRedirectHandler,
    urllib.request.HTTPDefaultErrorHandler,
    urllib.request.HTTPErrorProcessor,
)


def download(url: str, path: str, timeout: float, max_size: int) -> None:
    opener = urllib.request.OpenerDirector()
    opener.addheaders = [("User-Agent", f"tokenloom/{__version__}")]
    for handler in _HANDLERS:
        opener.add_handler(handler())
    deadline = time.monotonic() + timeout
    try:
        address = urllib.parse.quote(url, safe="%/:?#[]@!$&'()*+,;=")
        with opener.open(address, timeout=timeout) as response, open(path, "wb") as file:
            promised = response.length or 0
            while max(promised, file.tell()) <= max_size and (buffer := response.read1(1 << 20)):
                file.write(buffer)
                if time.monotonic() > deadline:  # the socket's own time-out starts anew with every byte
                    raise TimeoutError
            size = file.tell()
    except urllib.error.HTTPError as error:
        error.close()
        raise TokenloomError(f"{url}: the server answered {error.code} {error.reason}. Check the URL.") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        if isinstance(cause, TimeoutError):
            raise TokenloomError(f"{url}: not downloaded within {timeout:g} seconds. Raise --timeout.") from None
        raise TokenloomError(f"{url}: cannot be downloaded ({cause}). Check the URL and the network.") from error
    if max(promised, size) > max_size:
        raise TokenloomError(f"{url}: over the limit of {max_size:,} bytes. Raise --max-size.")
    if size < promised:
        raise TokenloomError(f"{url}: the download broke off after {size:,} of {promised:,} bytes. Try again.")
