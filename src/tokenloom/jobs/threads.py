"""Units on this machine's cores. Parsing, tokenizing and decompressing release the GIL, so threads are enough.

Several units are read at once, each by a thread that also writes its shards. All hand their blocks to one pool, so
a single large archive keeps every core busy just as many files do.
"""

import contextlib
import functools
import multiprocessing
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from tokenloom import storage
from tokenloom.jobs.work import R, Report, Submit, T, U, Work

_BYTES_PER_TASK_AHEAD = 6 << 20  # where tasks are larger, fewer are read ahead


class _Stopped(Exception):
    pass


def usable_cores() -> int:
    """The fewer of the cores that this process may run on, and those that its container's quota pays for."""
    import loky

    return int(loky.cpu_count())


def _threads(workers: int, name: str, abandoned: threading.Event) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, name, initializer=storage.stop_waiting_when, initargs=(abandoned,))


@contextlib.contextmanager
def _thread_pool(workers: int, abandoned: threading.Event) -> Iterator[Callable[[Callable[[Any], Any]], Submit]]:
    with _threads(workers, "tokenloom-work", abandoned) as pool:
        yield lambda function: lambda task: pool.submit(function, task)


def run_on_threads(
    work: Work[U], units: Sequence[U], report: Report, workers: int | None, wants_processes: Callable[[int], bool]
) -> None:
    workers = workers or usable_cores()
    stop, abandoned = threading.Event(), threading.Event()  # Ctrl-C sets both, and an error the first
    may_have_children = not multiprocessing.current_process().daemon  # a DataLoader's worker may not
    if workers > 1 and may_have_children and wants_processes(sum(unit.size for unit in units)):
        from tokenloom.jobs.processes import process_pool

        pool = process_pool(workers)
    else:
        pool = _thread_pool(workers, abandoned)
    reading: set[int] = set()

    def in_order(function: Callable[[T], R], tasks: Iterator[T]) -> Iterator[R]:
        ahead: deque[tuple[Future[R], int]] = deque()
        submit = submitter(function)
        for task in tasks:
            if stop.is_set():
                raise _Stopped
            ahead.append((submit(task), task.size))
            window = 2 * workers // len(reading) + 2 if task.size else 0
            while len(ahead) > window or sum(size for _, size in ahead) > window * _BYTES_PER_TASK_AHEAD:
                yield ahead.popleft()[0].result()
        while ahead:
            yield ahead.popleft()[0].result()

    def run(unit: U) -> None:
        if stop.is_set():
            return
        reading.add(unit.number)
        try:
            work(unit, in_order, functools.partial(report, unit.number))
        except _Stopped:
            pass
        except BaseException:
            stop.set()
            raise
        finally:
            reading.remove(unit.number)

    with pool as submitter, _threads(workers, "tokenloom-unit", abandoned) as readers:
        try:
            running = [readers.submit(run, unit) for unit in units]
            wait(running)
        except BaseException:
            stop.set()
            abandoned.set()
            raise
        for future in running:
            future.result()
