"""Which failed requests are sent again, and for how long."""

import errno
import itertools
import math
import os
import re
import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from tokenloom.errors import TokenloomError, warn
from tokenloom.storage import waiting
from tokenloom.storage.paths import Replaced
from tokenloom.storage.waiting import Abandoned, check_still_wanted, finish_within, pause

D = TypeVar("D")
T = TypeVar("T")

OUTAGE_SETTING = "TOKENLOOM_OUTAGE_SECONDS"
OUTAGE_SECONDS = 600
RETRY_DELAYS = (0.1, 0.3, 1.0, 3.0, 8.0)  # the last is kept up through an outage
TIMEOUT = 30.0  # seconds for a small request; less is too little on a machine at full load
_SLOWEST_BYTES_PER_SECOND = 256 << 10  # halved each time that a request is late, for a line that really is slower
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")


class _Fault(NamedTuple):
    number: int  # an errno
    reason: str
    tries: int = 1  # in all, unless the time for an outage allows more
    is_outage: bool = False
    reconnects: bool = False  # a new driver reads the credentials afresh, and has no stuck connections
    wait: float = 0  # seconds, where the server has said when to come back


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error. Each driver has a place of its own for it."""
    for each in (error, error.__cause__):
        response = getattr(each, "response", None)
        if isinstance(response, dict):  # botocore
            return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)) or None
        for holder, name in ((response, "status_code"), (each, "status"), (each, "status_code"), (each, "code")):
            if isinstance(status := getattr(holder, name, None), int):
                return status
    return None


def _seconds_asked_for(error: Exception) -> float:
    """The wait that the hub's `RateLimit` header or anyone's `Retry-After` asks for, or 0."""
    headers = getattr(getattr(error, "response", error), "headers", None) or {}
    if used_up := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")):
        return int(used_up[1]) + 1  # it is rounded down
    seconds = headers.get("Retry-After", "").strip()
    return int(seconds) if seconds.isdecimal() else 0


def may_pass(status: int | None) -> bool:
    """Whether the same request may well succeed later. There is no status where the connection failed."""
    return status is None or status >= 500 or status in (408, 429)


def _fault_of(error: Exception, refusal_advice: str) -> _Fault:
    kind, status, usual_tries = type(error).__name__, status_of(error), len(RETRY_DELAYS) + 1
    reason = " ".join(str(getattr(error, "strerror", None) or error).split()).rstrip(".") or kind
    if isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError) or status == 404:
        return _Fault(errno.ENOENT, "No such bucket or object")
    if any(code in str(error.__cause__) for code in _EXPIRED):  # whoever renews the credentials may be a little late
        return _Fault(errno.EACCES, reason, tries=2, is_outage=True, reconnects=True)
    if kind == "NoCredentialsError":
        reason += " (a public bucket needs none: set FSSPEC_S3_ANON=true)"
    if isinstance(error, PermissionError) or "Credentials" in kind or status in (401, 403):
        return _Fault(errno.EACCES, ". ".join(filter(None, [reason, refusal_advice])), tries=2, reconnects=True)
    if status == 429 and (wait := _seconds_asked_for(error)):
        reason = f"its rate limit is reached, and it asks for a wait of {wait:,} seconds"
        return _Fault(errno.EIO, reason, is_outage=True, wait=wait)
    if isinstance(error, ValueError | NotImplementedError) or kind == "ParamValidationError":
        return _Fault(errno.EINVAL, reason)
    if not may_pass(status):  # an answer to HEAD has no body, so an expired token is then a bare 400
        return _Fault(errno.EIO, reason, usual_tries, reconnects=True)
    return _Fault(errno.EIO, reason, usual_tries, is_outage=True, reconnects=isinstance(error, TimeoutError))


def _set_outage_seconds() -> float | None:
    text = os.environ.get(OUTAGE_SETTING, "").strip()
    if text and not text.replace(".", "", 1).isdecimal():
        raise TokenloomError(f"{OUTAGE_SETTING} must be a number of seconds, such as 1800; got {text!r}.")
    return float(text) if text else None


class Connection(Generic[D]):
    """A driver for one store. Each request to it must be whole, and safe to repeat."""

    def __init__(self, name: str, connect: Callable[[], D], refusal_advice: str = "") -> None:
        _set_outage_seconds()  # a mistake in it is told now, and not in the midst of an outage
        self._name, self._connect, self._lock = name, connect, threading.Lock()
        self._refusal_advice = refusal_advice
        self.driver, self._connected_at = connect(), waiting.clock.now()
        self.has_answered = self._has_warned = False

    def send(self, request: Callable[[D], T], size: float = 0) -> T:
        """The request's result, or an `OSError`. It moves about `size` bytes, which decides how long it may take."""
        started, delay, transfer_seconds = waiting.clock.now(), 0.0, size / _SLOWEST_BYTES_PER_SECOND
        for tries in itertools.count(1):
            check_still_wanted()
            driver = self.driver
            try:
                result = finish_within(TIMEOUT + transfer_seconds, lambda: request(driver))  # noqa: B023
                break
            except (Replaced, Abandoned):
                raise
            except Exception as error:  # each driver has its own types for a dropped connection
                fault = _fault_of(error, self._refusal_advice)
                self._give_up_if_due(fault, tries, waiting.clock.now() - started, error)
                if isinstance(error, TimeoutError):
                    transfer_seconds *= 2
            if fault.reconnects:
                self._reconnect(driver, unless_younger_than=delay)
            delay = RETRY_DELAYS[min(tries, len(RETRY_DELAYS)) - 1]
            pause(max(delay, fault.wait))
        self.has_answered, self._has_warned = True, False
        return result

    def _give_up_if_due(self, fault: _Fault, tries: int, seconds: float, error: Exception) -> None:
        if fault.number == errno.ENOENT or fault.wait:
            self.has_answered = True
        if tries < fault.tries and seconds < TIMEOUT:
            return
        if not fault.is_outage:
            raise OSError(fault.number, fault.reason) from error
        # A store that has never answered is more likely misnamed than down, and the user should hear so at once.
        patience = _set_outage_seconds()
        if patience is None:
            patience = OUTAGE_SECONDS if self.has_answered else 0
        if seconds + fault.wait >= patience:
            tried = "once" if tries == 1 else f"{tries} times"
            advice = f"To wait longer for {self._name}, set {OUTAGE_SETTING}"
            raise OSError(fault.number, f"{fault.reason} (tried {tried} in {seconds:.0f} seconds). {advice}") from error
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._name}: {fault.reason}. Trying on for up to {math.ceil(patience):,} seconds ({OUTAGE_SETTING})."
            )

    def _reconnect(self, failed: D, unless_younger_than: float) -> None:
        """Many threads meet the same fault, and one new driver serves them all."""
        with self._lock:
            if self.driver is failed and waiting.clock.now() - self._connected_at >= unless_younger_than:
                self.driver, self._connected_at = self._connect(), waiting.clock.now()
