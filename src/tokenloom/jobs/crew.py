"""Units in a crew of processes, each with a few threads, for a machine with more cores than one GIL can feed.

A member reads and writes storage itself, so the parent only hands out units and hears how they go. A member stops when
its pipe closes. So an error, Ctrl-C and the parent's death all end the crew in the same way.
"""

import contextlib
import os
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, cast

import cloudpickle
from loky.backend import get_context

from tokenloom.errors import TokenloomError
from tokenloom.jobs.processes import start_worker, worker_died
from tokenloom.jobs.threads import run_here
from tokenloom.jobs.work import Mapper, Report, U, Work


@dataclass
class _Member:
    process: Any
    threads: int
    units: int = 0  # under way


def run_in_crew(work: Work[U], units: Sequence[U], report: Report, threads: list[int]) -> None:
    """`threads` has the number of threads of each member, in descending order."""
    waiting = deque(sorted(units, key=lambda unit: -unit.size))
    with _started(threads) as crew:

        def hand_out(pipe: Connection) -> None:
            if waiting:
                _send(pipe, waiting.popleft())
                crew[pipe].units += 1

        # A program may have told fsspec where its buckets are.
        orders = cloudpickle.dumps((work, sys.modules["fsspec"].config.conf if "fsspec" in sys.modules else {}))
        with _noticing_deaths():
            for pipe in crew:
                pipe.send_bytes(orders)
                hand_out(pipe)
            # A second unit keeps a member's threads busy while the first is committed. A member with far more
            # threads than the others has a very large unit, and a second would only wait behind it.
            for pipe in crew:
                if 1 < crew[pipe].threads < 2 * threads[len(threads) // 2]:
                    hand_out(pipe)
        while busy := [pipe for pipe in crew if crew[pipe].units]:
            for pipe in cast(list[Connection], wait(busy)):
                with _noticing_deaths():
                    kind, *details = cloudpickle.loads(pipe.recv_bytes())
                    if kind == "ended":
                        crew[pipe].units -= 1
                        hand_out(pipe)
                if kind == "progress":
                    report(*details)
                elif kind == "warning":
                    warnings.warn(details[0], stacklevel=1)
                elif kind == "error":
                    raise details[0]


@contextlib.contextmanager
def _started(threads: list[int]) -> Iterator[dict[Connection, _Member]]:
    """Start the members. All have ended on exit, so that none writes to a folder that is no longer locked."""
    crew: dict[Connection, _Member] = {}
    try:
        for count in threads:
            ours, theirs = Pipe()
            with theirs:
                process = get_context("loky").Process(target=_serve, args=(theirs, count))
                process.start()
            crew[ours] = _Member(process, count)
        yield crew
    finally:
        for pipe in crew:
            pipe.close()
        for member in crew.values():
            member.process.join()


@contextlib.contextmanager
def _noticing_deaths() -> Iterator[None]:
    try:
        yield
    except (EOFError, ConnectionError) as error:
        raise worker_died() from error


def _send(pipe: Connection, message: object) -> None:
    pipe.send_bytes(cloudpickle.dumps(message))


def _serve(pipe: Connection, threads: int) -> None:
    """The main function of a member: receive the work, and then run units until the pipe closes."""
    start_worker()
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))  # or `tokenizers` would start one for each core
    sending = threading.Lock()

    def tell(*message: object) -> None:
        with sending, contextlib.suppress(ConnectionError):  # the next read finds the pipe closed too
            _send(pipe, message)

    def received() -> Iterator[Any]:
        while True:
            yield cloudpickle.loads(pipe.recv_bytes())

    def run(unit: Any, mapper: Mapper, report: Callable[[int], None]) -> None:
        try:
            work(unit, mapper, report)
            tell("ended")
        except (TokenloomError, MemoryError) as error:
            tell("error", error)
        except BaseException:  # as text, since the parent would wait for ever for one that cannot be pickled
            tell("error", RuntimeError(f"A worker process failed:\n{traceback.format_exc()}"))

    warnings.showwarning = lambda message, *place, **more: tell("warning", message)
    with contextlib.suppress(EOFError, ConnectionError):
        work, settings_of_fsspec = next(received())
        if settings_of_fsspec:
            import fsspec

            fsspec.config.conf.update(settings_of_fsspec)
        run_here(run, received(), lambda unit, done: tell("progress", unit, done), threads)
