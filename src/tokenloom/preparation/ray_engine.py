"""Units as Ray tasks. A task reads and writes storage itself; only its number and any error come back."""

import os
from typing import Any

from tokenloom.errors import TokenloomError, import_extra
from tokenloom.preparation.job import Job, Unit
from tokenloom.preparation.progress import Report
from tokenloom.preparation.worker import run_unit

_RETRIES = 5  # after a lost worker or node; a task goes on from its unit's receipts
_kept: dict[str, Job] = {}


def _task(run: str, job_reference: list[Any], unit: Unit) -> str | None:
    """A data error is returned and not raised, so that Ray neither retries nor logs it."""
    import ray

    if run not in _kept:  # a worker keeps the job, and with it the loaded tokenizer, from unit to unit
        _kept.clear()
        _kept[run] = ray.get(job_reference[0])
    try:
        run_unit(_kept[run], unit)
    except TokenloomError as error:
        return str(error)
    return None


def run_on_ray(job: Job, units: list[Unit], report: Report, workers: int | None, address: str | None) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray = import_extra("ray", "ray")
    is_ours = not ray.is_initialized()
    if is_ours:
        local = {"address": "local", "num_cpus": workers, "include_dashboard": False}
        try:
            ray.init(**({"address": address} if address else local), logging_level="error", log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise TokenloomError(f"Cannot join Ray at {address}: {error} Check --ray-address.") from error
    running: dict[Any, Unit] = {}
    try:
        task = ray.remote(num_cpus=1, max_retries=_RETRIES)(_task)
        run, job_reference, waiting = os.urandom(8).hex(), ray.put(job), units[::-1]
        while waiting or running:
            limit = workers or 2 * int(ray.cluster_resources().get("CPU", 1))
            while waiting and len(running) < limit:
                unit = waiting.pop()
                running[task.remote(run, [job_reference], unit)] = unit
            for done in ray.wait(list(running), timeout=1)[0]:
                unit = running.pop(done)
                try:
                    fault = ray.get(done)
                except ray.exceptions.RayError as error:
                    fault = f"Ray lost unit {unit.number} for good: {error}\nRun the same command again to go on."
                if fault:
                    raise TokenloomError(fault)
                report(unit.number, unit.size)
    finally:
        for reference in running:
            ray.cancel(reference, force=True)
        if is_ours:
            ray.shutdown()
