"""Threads for requests that spend their time waiting on storage, and ways to stop waiting for them."""

import errno
import functools
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONCURRENT_READS = 64
_READER, _REQUEST = "tokenloom-read", "tokenloom-request"
_GLANCE_SECONDS = 1.0  # how often a thread that waits looks whether Ctrl-C was pressed


class Interrupted(OSError):
    """Ctrl-C was pressed while another thread than the main one was waiting."""

    def __init__(self) -> None:
        super().__init__(errno.ECANCELED, "Interrupted")  # not EINTR, on which a buffered file reads again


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
    readers = _pool(_READER, CONCURRENT_READS, os.getpid())
    futures = [readers.submit(functools.partial(function, item)) for item in items]
    try:
        return [_result_of(future) for future in futures]
    except BaseException:
        for future in futures:
            future.cancel()
        raise


def finish_within(seconds: float, request: Callable[[], R]) -> R:
    """The request's result, or a `TimeoutError`. A socket's own time-out will not do: it starts anew with every byte.

    The request runs on another thread, which is left to itself if it is late.
    """
    return _result_of(_pool(_REQUEST, math.inf, os.getpid()).submit(request), seconds)


def _result_of(future: Future[R], seconds: float = math.inf) -> R:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        try:
            future.exception(min(left, _GLANCE_SECONDS))
        except TimeoutError:
            _heed_interrupt()
        else:
            return future.result()
    raise TimeoutError(f"no whole answer within {seconds:.3g} seconds")


def pause(seconds: float) -> None:
    """`time.sleep`, which Ctrl-C ends on any thread."""
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        time.sleep(min(left, _GLANCE_SECONDS))
        _heed_interrupt()


def _heed_interrupt() -> None:
    """Ctrl-C reaches the main thread alone, which on its way out then waits for this one to end."""
    main = threading.main_thread()
    if threading.current_thread() is main:
        return
    handled: Any = sys._current_exceptions().get(main.ident or 0)  # documented, despite its name
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    while error is not None:
        if isinstance(error, KeyboardInterrupt):
            raise Interrupted
        error = error.__context__
