"""Waiting on storage: for many requests side by side, for a limited time, and only while the result is wanted."""

import contextlib
import errno
import functools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONCURRENT_READS = 64
_READER, _REQUEST, _AHEAD = "tokenloom-read", "tokenloom-request", "tokenloom-ahead"
_GLANCE_SECONDS = 0.2  # how often a thread that waits looks whether it should go on
_this_thread = threading.local()


class Clock:
    """All time-outs and delays of storage go by this, so that a test can put one that it drives in its place."""

    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


clock = Clock()


class Abandoned(OSError):
    """Nobody wants this thread's result any more, as after Ctrl-C."""

    def __init__(self) -> None:
        super().__init__(errno.ECANCELED, "Interrupted")  # not EINTR, on which a buffered file reads again


def stop_waiting_when(abandoned: threading.Event) -> None:
    """Once the event is set, this thread's requests to remote stores raise `Abandoned`.

    Ctrl-C reaches the main thread alone, which would otherwise have to sit out an outage to join this one.
    """
    _this_thread.abandoned = abandoned


def check_still_wanted() -> None:
    """Long work on a worker's thread calls this now and then, so that Ctrl-C need not wait for its end."""
    if hasattr(_this_thread, "abandoned") and _this_thread.abandoned.is_set():
        raise Abandoned


class _DaemonPool:
    """Python waits at exit for the threads of a `ThreadPoolExecutor`, so a silent server would hold the process."""

    def __init__(self, name: str, limit: float) -> None:
        self._name, self._unstarted = name, limit
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._idle, self._lock = 0, threading.Lock()  # below 0, so many tasks wait for a thread

    def submit(self, task: Callable[[], R]) -> Future[R]:
        future: Future[R] = Future()
        with self._lock:
            if self._idle < 1 and self._unstarted > 0:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
                self._unstarted -= 1
            else:
                self._idle -= 1
        self._tasks.put((future, task))
        return future

    def _serve(self) -> None:
        while True:
            _run(*self._tasks.get())
            with self._lock:
                self._idle += 1


def _run(future: Future[R], task: Callable[[], R]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)


@functools.cache
def _pool(name: str, limit: float, process: int) -> _DaemonPool:  # threads do not survive a fork
    return _DaemonPool(name, limit)


def is_overlapped() -> bool:
    """Whether this is one of the threads of `overlapped`. Neither Ctrl-C nor the end of the process waits for those."""
    return threading.current_thread().name == _READER


def overlapped(function: Callable[[T], R], items: Iterable[T], wanted: bool) -> list[R]:
    """`map`, with the calls waiting on storage at the same time if that is `wanted`."""
    items = list(items)
    if not wanted or len(items) < 2 or is_overlapped():
        return [function(item) for item in items]
    readers, abandoned = _pool(_READER, CONCURRENT_READS, os.getpid()), threading.Event()
    futures = [readers.submit(functools.partial(_while_wanted, abandoned, function, item)) for item in items]
    try:
        return [_result_of(future) for future in futures]
    except BaseException:
        abandoned.set()
        for future in futures:
            future.cancel()
        raise


def begun(request: Callable[[], R], abandoned: threading.Event) -> Callable[[], R]:
    """Start a request on another thread. What is returned waits for its result."""
    future = _pool(_AHEAD, math.inf, os.getpid()).submit(functools.partial(_while_wanted, abandoned, request))
    return functools.partial(_result_of, future)


def _while_wanted(abandoned: threading.Event, function: Callable[..., R], *arguments: Any) -> R:
    stop_waiting_when(abandoned)
    return function(*arguments)


def finish_within(seconds: float, request: Callable[[], R]) -> R:
    """The request's result, or a `TimeoutError`. A socket's own time-out will not do: it starts anew with every byte.

    The request runs on another thread, which is left to itself if it is late.
    """
    started = clock.now()
    return _result_of(_pool(_REQUEST, math.inf, os.getpid()).submit(request), started, seconds)


def _result_of(future: Future[R], started: float = 0, seconds: float = math.inf) -> R:
    while True:
        with contextlib.suppress(TimeoutError):
            future.exception(_GLANCE_SECONDS)
        if future.done():
            return future.result()
        check_still_wanted()
        if clock.now() - started >= seconds:
            raise TimeoutError(f"no whole answer within {seconds:.3g} seconds")


def pause(seconds: float) -> None:
    end = clock.now() + seconds
    while (left := end - clock.now()) > 0:
        check_still_wanted()
        clock.sleep(min(left, _GLANCE_SECONDS))
