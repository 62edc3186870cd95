"""Units on the threads of this process."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from tokenloom import storage
from tokenloom.jobs.work import R, Report, Submit, T, U, Work

_BYTES_PER_TASK_AHEAD = 6 << 20  # where tasks are larger, fewer are read ahead


class _Stopped(Exception):
    """Ends a unit early, because another has failed."""


def _threads(workers: int, name: str, abandoned: threading.Event) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, name, initializer=storage.stop_waiting_when, initargs=(abandoned,))


@contextlib.contextmanager
def _thread_pool(workers: int, abandoned: threading.Event) -> Iterator[Callable[[Callable[[Any], Any]], Submit]]:
    pool = _threads(workers, "tokenloom-work", abandoned)
    try:
        yield lambda function: lambda task: pool.submit(function, task)
    finally:
        pool.shutdown(cancel_futures=True)


def run_here(
    work: Work[U], units: Iterable[U], report: Report, workers: int, in_processes: bool = False, uploads: bool = False
) -> None:
    """Several units are read at once, each by a thread that also writes its files.

    All hand their tasks to one pool, so a single large archive keeps every core busy just as many files do. The pool
    is of threads, since parsing, tokenizing and decompressing release the GIL; or else it is `in_processes`.
    At most `workers` units have a turn to read. One that `uploads` its files gives up its turn after its last task, so
    that the next is read during the upload.
    """
    stop, abandoned = threading.Event(), threading.Event()  # Ctrl-C sets both, and an error the first
    if in_processes:
        from tokenloom.jobs.processes import process_pool

        pool = process_pool(workers)
    else:
        pool = _thread_pool(workers, abandoned)
    turns, reading = threading.Semaphore(workers), set[int]()

    def end_turn(unit: U) -> None:
        if unit.number in reading:
            reading.remove(unit.number)
            turns.release()

    def in_order(unit: U, function: Callable[[T], R], tasks: Iterator[T]) -> Iterator[R]:
        ahead: deque[tuple[Future[R], int]] = deque()
        submit = submitter(function)
        for task in tasks:
            if stop.is_set():
                raise _Stopped
            ahead.append((submit(task), task.size))
            window = 2 * workers // (len(reading) or 1) + 2 if task.size else 0
            while len(ahead) > window or sum(size for _, size in ahead) > window * _BYTES_PER_TASK_AHEAD:
                yield ahead.popleft()[0].result()
        while ahead:
            yield ahead.popleft()[0].result()
        if uploads:
            end_turn(unit)

    def run(unit: U) -> None:
        try:
            if not stop.is_set():
                work(unit, functools.partial(in_order, unit), functools.partial(report, unit.number))
        except _Stopped:
            pass
        except BaseException:
            stop.set()
            raise
        finally:
            end_turn(unit)

    # The pool closes first. After Ctrl-C it drops its tasks, so the readers do not wait for them.
    with _threads(2 * workers, "tokenloom-unit", abandoned) as readers, pool as submitter:
        try:
            running = []
            for unit in units:
                turns.acquire()
                reading.add(unit.number)
                running.append(readers.submit(run, unit))
            wait(running)
        except BaseException:
            stop.set()
            abandoned.set()
            raise
        for future in running:
            future.result()
