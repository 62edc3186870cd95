"""Units as Ray tasks. A task reads and writes storage itself; only any error comes back."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from tokenloom._version import __version__
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.preparation.engines.work import U, Work
from tokenloom.preparation.progress import Report

_RETRIES = 5  # after a lost worker or node; a task goes on from its unit's receipts
_QUIET = {"logging_level": "error", "log_to_driver": False}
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
    with connected(address, workers) as ray:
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
def connected(address: str | None, workers: int | None) -> Iterator[Any]:
    """Ray, joined to the caller's own cluster if it has one, or to that at `address`, or else to a new instance."""
    ray = import_extra("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    try:
        if address:
            _join(ray, address)
        else:
            with on_loopback():  # for a TPU that it finds, Ray would ask the cloud's metadata service
                resources = {"num_cpus": workers, "num_gpus": 0, "resources": {"TPU": 0}}
                priority = {"worker_niceness": 0}  # as the local engine has; by default any other process comes first
                ray.init("local", include_dashboard=False, _system_config=priority, **resources, **_QUIET)
        yield ray
    finally:
        ray.shutdown()


def _join(ray: Any, address: str) -> None:
    try:
        if match := re.fullmatch(r"(?:ray://)?\[?([^/]+?)\]?:(\d+)", address):
            socket.create_connection((match[1], int(match[2])), timeout=30).close()  # Ray would try for minutes
        ray.init(address, **_QUIET)
    except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
        raise TokenloomError(f"Cannot join Ray at {address}: {str(error).rstrip('.')}. Check --ray-address.") from error


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """A Ray node that is started in here listens on loopback only, and contacts no other host."""
    from unittest import mock

    # Despite its name, this is how Ray is told not to look for a public address, on Linux too.
    environment = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, environment))
        try:
            patches.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # Without a dashboard, the API server only gathers usage figures. It probes the clouds' metadata
            # addresses even when those are turned off, and has no switch of its own.
            patches.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        except (ImportError, AttributeError) as error:
            raise TokenloomError(
                f"This release of Ray cannot be started so that it contacts no other host ({error}). Start a cluster "
                "yourself and pass --ray-address, or leave out --engine ray."
            ) from error
        yield
