"""One progress bar, on standard error, for any engine."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

Report = Callable[[int, int], None]  # a unit's number, and how many of its stored bytes are done


@contextlib.contextmanager
def progress_bar(total: int, wanted: bool) -> Iterator[Report]:
    if not wanted or not sys.stderr.isatty():
        yield lambda unit, done: None
        return
    from rich import progress
    from rich.console import Console

    columns = [progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()]
    bar = progress.Progress(
        *columns, progress.TimeRemainingColumn(), "left", console=Console(stderr=True), refresh_per_second=4
    )
    task, done_by_unit, lock = bar.add_task("", total=total or None), dict[int, int](), threading.Lock()

    def report(unit: int, done: int) -> None:
        with lock:
            bar.advance(task, done - done_by_unit.get(unit, 0))
            done_by_unit[unit] = done

    with bar:
        yield report
