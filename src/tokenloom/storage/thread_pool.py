"""One pool of threads for requests that spend their time waiting on storage."""

import functools
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

CONCURRENT_READS = 64

_reader_thread = threading.local()


@functools.cache
def _readers(process: int) -> ThreadPoolExecutor:  # threads do not survive a fork
    return ThreadPoolExecutor(CONCURRENT_READS, "tokenloom-read", lambda: setattr(_reader_thread, "inside", True))


def overlapped(function: Callable[[T], R], items: Iterable[T], wanted: bool) -> list[R]:
    """`map`, with the calls waiting on storage at the same time if that is `wanted`."""
    items = list(items)
    if not wanted or len(items) < 2 or hasattr(_reader_thread, "inside"):
        return [function(item) for item in items]
    return list(_readers(os.getpid()).map(function, items))
