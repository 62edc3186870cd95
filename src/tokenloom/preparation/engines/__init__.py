"""Where work units run: on this machine's threads or on Ray, and shared out among parts or not."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from tokenloom.errors import TokenloomError, check_choice, check_integer
from tokenloom.preparation.engines.ray import run_on_ray
from tokenloom.preparation.engines.threads import run_on_threads
from tokenloom.preparation.engines.work import U, Work
from tokenloom.preparation.progress import Report
from tokenloom.settings import RunSettings


class Engine(Protocol):
    def __call__(self, work: Work[U], units: Sequence[U], report: Report) -> None:
        """Returns once every unit is done, or raises the first error."""


def engine_for(settings: RunSettings, holds_the_gil: Callable[[], bool] = bool) -> Engine:
    """`holds_the_gil` tells if tasks are mostly Python. Where there is much work, they then run in processes."""
    check_choice("engine", settings.engine, ("local", "ray"))
    if settings.workers is not None:
        check_integer("workers", settings.workers, 1)
    if settings.engine == "ray":
        return functools.partial(run_on_ray, workers=settings.workers, address=settings.ray_address)
    if settings.ray_address:
        raise TokenloomError("--ray-address needs --engine ray.")
    return functools.partial(run_on_threads, workers=settings.workers, holds_the_gil=holds_the_gil)
