"""Run a generator ahead of its consumer, in a thread."""

import queue
import threading
from collections.abc import Generator, Iterator
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """The same items. An error is raised in its turn; closing or dropping the result stops the thread."""
    if not depth:
        yield from items
        return
    ready: queue.SimpleQueue[tuple[T] | BaseException] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(depth), threading.Event()

    def produce() -> None:
        try:
            while room.acquire() and not stopped.is_set():
                ready.put((next(items),))
        except BaseException as error:  # StopIteration included
            ready.put(error)

    thread = threading.Thread(target=produce, name="tokenloom-prefetch", daemon=True)
    thread.start()
    try:
        while not isinstance(item := ready.get(), BaseException):
            room.release()
            yield item[0]
        if not isinstance(item, StopIteration):
            raise item
    finally:
        stopped.set()
        room.release()
        if thread is not threading.current_thread():  # the collector may run on any thread
            thread.join(timeout=5)  # a read that hangs must not hang the exit
