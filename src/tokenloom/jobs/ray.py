"""Units as Ray tasks. A task reads and writes storage itself; only any error comes back."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from tokenloom._version import __version__
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.jobs.work import Report, U, Work

_RETRIES = 5  # after a lost worker or node; a task goes on from its unit's receipts
_kept: dict[str, Work[Any]] = {}


def _task(version: str, run: str, work_reference: list[Any], unit: Any) -> str | None:
    """A data error is returned and not raised, so that Ray neither retries nor logs it."""
    import ray

    if version != __version__:
        return f"{socket.gethostname()} has tokenloom {__version__}. Install {version} on every node of the cluster."
    if run not in _kept:  # a worker keeps the work, and with it the loaded tokenizer, from unit to unit
        _kept.clear()
        _kept[run] = ray.get(work_reference[0])
    try:
        _kept[run](unit, map, lambda done: None)
    except TokenloomError as error:
        return str(error)
    return None


def run_on_ray(work: Work[U], units: Sequence[U], report: Report, workers: int | None, address: str | None) -> None:
    with _connected(address) as ray:
        task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_task)
        run, work_reference, waiting = os.urandom(8).hex(), ray.put(work), list(reversed(units))
        running: dict[Any, U] = {}
        try:
            while waiting or running:
                limit = workers or 2 * int(ray.cluster_resources().get("CPU", 1))
                while waiting and len(running) < limit:
                    unit = waiting.pop()
                    try:
                        running[task.remote(__version__, run, [work_reference], unit)] = unit
                    except TypeError as error:  # it cannot be pickled
                        raise TokenloomError(
                            f"{unit.name} cannot be sent to Ray's workers. Save it to files."
                        ) from error
                for done in ray.wait(list(running), timeout=1)[0]:
                    unit = running.pop(done)
                    try:
                        fault = ray.get(done)
                    except ray.exceptions.RayError as error:
                        fault = f"Ray gave up on unit {unit.number}: {error}\nRun the same command again to go on."
                    if fault:
                        raise TokenloomError(fault)
                    report(unit.number, unit.size)
        finally:
            for reference in running:
                ray.cancel(reference, force=True)


@contextlib.contextmanager
def _connected(address: str | None) -> Iterator[Any]:
    """Ray, joined to the caller's own cluster if it has one, or else to that at `address`.

    None is ever started here: a new cluster asks the clouds' metadata addresses where it runs, and has no public
    setting against that.
    """
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    if not address or address == "local":  # Ray's word for a new cluster
        raise TokenloomError(
            '`engine="ray"` needs a cluster that is running. Pass its address, or "auto", as `ray_address`, or call '
            '`ray.init` first. On one machine, leave out `engine="ray"`: the result is the same.'
        )
    try:
        _join(ray, address)
        yield ray
    finally:
        ray.shutdown()


def _join(ray: Any, address: str) -> None:
    try:
        if match := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:(\d+)", address):
            socket.create_connection((match[1], int(match[2])), timeout=30).close()  # Ray would try for minutes
        ray.init(address, logging_level="error", log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        raise TokenloomError(f"Cannot join Ray at {address}: {str(error).rstrip('.')}. Check `ray_address`.") from error
