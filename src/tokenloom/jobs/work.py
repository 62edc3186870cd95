"""What an engine needs to know of the work that it runs, and how it reports progress."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar


class WorkUnit(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def name(self) -> str:
        """What an error calls it."""

    @property
    def size(self) -> int:
        """The bytes that it reads, for the progress bar."""


class SizedTask(Protocol):
    @property
    def size(self) -> int:
        """The bytes that it holds. With 0 it is finished before the next is asked for."""


U = TypeVar("U", bound=WorkUnit)
T = TypeVar("T", bound=SizedTask)
R = TypeVar("R")


class Mapper(Protocol):
    """Like `map`. An engine may call the function on other threads, but keeps the order."""

    def __call__(self, function: Callable[[T], R], tasks: Iterator[T], /) -> Iterator[R]: ...


# Runs one unit, and reports how many of its bytes are done. It must be safe to repeat, and able to be pickled.
Work = Callable[[U, Mapper, Callable[[int], None]], None]
Submit = Callable[[Any], Future[Any]]  # hands a task to a pool
Report = Callable[[int, int], None]  # a unit's number, and how many of its stored bytes are done


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool, title: str = "") -> Iterator[Report]:
    """One bar, on standard error, for any engine. One with a `title` shows no bytes, and leaves no line behind."""
    if not wanted or not sys.stderr.isatty():
        yield lambda unit, done: None
        return
    from rich import progress
    from rich.console import Console

    columns = [progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()]
    columns = [progress.TextColumn(title), progress.BarColumn()] if title else columns
    bar = progress.Progress(
        *columns,
        progress.TimeRemainingColumn(),
        "left",
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=bool(title),
    )
    task, done_by_unit, lock = bar.add_task("", total=total or None), dict[int, int](), threading.Lock()

    def report(unit: int, done: int) -> None:
        with lock:
            bar.advance(task, done - done_by_unit.get(unit, 0))
            done_by_unit[unit] = done

    with bar:
        yield report
