"""Run a generator ahead of its consumer, in a thread."""

import queue
import sys
import threading
from collections.abc import Generator, Iterator
from typing import TypeVar

from tokenloom import storage

T = TypeVar("T")


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """The same items. An error is raised in its turn; closing or dropping the result stops the thread."""
    if not depth:
        yield from items
        return
    ready: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def produce() -> None:
        storage.stop_waiting_when(stopped)
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((next(items),))
        except BaseException as error:  # StopIteration included
            ready.put(error)

    thread = threading.Thread(target=produce, name="tokenloom-prefetch", daemon=True)
    thread.start()
    is_exiting, current_thread = sys.is_finalizing, threading.current_thread  # at exit, the modules' names are gone
    try:
        while not isinstance(item := ready.get(), BaseException):
            room.release()
            yield item[0]
        if not isinstance(item, StopIteration):
            raise item
    finally:
        if not is_exiting():
            stopped.set()
            room.release()
            if thread is not current_thread():  # the collector may run on any thread
                thread.join(timeout=5)  # a read that hangs must not hang the caller
