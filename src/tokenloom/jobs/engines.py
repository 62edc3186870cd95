"""Where work units run: on this machine's cores or on Ray, and shared out among parts or not."""

import contextlib
import functools
import multiprocessing
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Protocol

from tokenloom import storage
from tokenloom.errors import TokenloomError, check_choice, check_integer
from tokenloom.jobs.work import R, Report, Submit, T, U, Work
from tokenloom.settings import RunSettings

_NAME_THE_PART = 'Pass `part="I/N"`.'
_BYTES_PER_TASK_AHEAD = 6 << 20  # where tasks are larger, fewer are read ahead


class Engine(Protocol):
    def __call__(self, work: Work[U], units: Sequence[U], report: Report) -> None:
        """Returns once every unit is done, or raises the first error."""


def engine_for(settings: RunSettings, wants_processes: Callable[[int], bool] = lambda size: False) -> Engine:
    """`wants_processes` is told the bytes of work, and says if the local engine should use processes for threads."""
    check_choice("engine", settings.engine, ("local", "ray"))
    if settings.workers is not None:
        check_integer("workers", settings.workers, 1)
    if settings.engine == "ray":
        from tokenloom.jobs.ray import run_on_ray

        return functools.partial(run_on_ray, workers=settings.workers, address=settings.ray_address)
    if settings.ray_address:
        raise TokenloomError('`ray_address` needs `engine="ray"`.')
    return functools.partial(_run_here, workers=settings.workers, wants_processes=wants_processes)


def parse_part(part: str | None) -> tuple[int, int] | None:
    """(I, N): this process runs every N-th unit, from the I-th."""
    if part is None:
        return None
    text = _part_from_environment() if part == "auto" else str(part)
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise TokenloomError(f'`part` must be "auto" or I/N, with I from 0 to N - 1; got "{text}".')
    return int(match[1]), int(match[2])


def _part_from_environment() -> str:
    """A job array, and the tasks or ranks within each of its jobs."""
    numbers = {name: int(value) for name, value in os.environ.items() if value.isdecimal()}
    levels = []
    if "SLURM_ARRAY_TASK_ID" in numbers and "SLURM_ARRAY_TASK_COUNT" in numbers:
        first, step = numbers.get("SLURM_ARRAY_TASK_MIN", 0), numbers.get("SLURM_ARRAY_TASK_STEP") or 1
        ids = range(first, first + step * numbers["SLURM_ARRAY_TASK_COUNT"], step)
        if numbers["SLURM_ARRAY_TASK_ID"] not in ids or numbers.get("SLURM_ARRAY_TASK_MAX", ids[-1]) != ids[-1]:
            raise TokenloomError(
                f'`part="auto"` needs a job array without gaps, such as --array=0-99. {_NAME_THE_PART}'
            )
        levels.append((ids.index(numbers["SLURM_ARRAY_TASK_ID"]), len(ids)))
    for index, count in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if index in numbers and count in numbers:
            levels.append((numbers[index], numbers[count]))
            break
    if not levels:
        raise TokenloomError(f"`part=\"auto\"` found neither Slurm's nor torchrun's variables. {_NAME_THE_PART}")
    (outer, outer_count), (inner, inner_count) = [(0, 1), *levels][-2:]
    return f"{outer * inner_count + inner}/{outer_count * inner_count}"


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


def _run_here(
    work: Work[U], units: Sequence[U], report: Report, workers: int | None, wants_processes: Callable[[int], bool]
) -> None:
    """Parsing, tokenizing and decompressing release the GIL, so threads are enough for most work.

    Several units are read at once, each by a thread that also writes its shards. All hand their blocks to one pool, so
    a single large archive keeps every core busy just as many files do.
    """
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
