"""Where work units run: on this machine's cores or on Ray, and shared out among parts or not."""

import multiprocessing
import os
import re
from collections.abc import Callable, Sequence

from tokenloom.errors import TokenloomError, check_choice, check_integer
from tokenloom.jobs.machine import usable_cores
from tokenloom.jobs.threads import run_here
from tokenloom.jobs.work import Report, U, Work
from tokenloom.settings import RunSettings

_NAME_THE_PART = 'Pass `part="I/N"`.'
_THREADS_PER_PROCESS = 4  # more would wait for each other's share of the GIL
_BYTES_FOR_A_CREW = 512 << 20  # less is done before the processes have paid for their start


def check_engine(settings: RunSettings) -> None:
    check_choice("engine", settings.engine, ("local", "ray"))
    if settings.workers is not None:
        check_integer("workers", settings.workers, 1)
    if settings.ray_address and settings.engine != "ray":
        raise TokenloomError('`ray_address` needs `engine="ray"`.')


def run_units(
    work: Work[U],
    units: Sequence[U],
    report: Report,
    settings: RunSettings,
    wants_processes: Callable[[int], bool],
    uploads: bool,
) -> None:
    """Returns once every unit is done, or raises the first error. `uploads` says that the units write to a bucket."""
    if settings.engine == "ray":
        from tokenloom.jobs.ray import run_on_ray

        run_on_ray(work, units, report, settings.workers, settings.ray_address)
        return
    workers, sizes = settings.workers or usable_cores(), [unit.size for unit in units]
    may_have_children = workers > 1 and not multiprocessing.current_process().daemon  # a DataLoader's worker may not
    if may_have_children and wants_processes(sum(sizes)):
        run_here(work, units, report, workers, in_processes=True, uploads=uploads)
    elif may_have_children and sum(sizes) > _BYTES_FOR_A_CREW and len(crew := crew_for(sizes, workers)) > 1:
        from tokenloom.jobs.crew import run_in_crew

        run_in_crew(work, units, report, crew)
    else:
        run_here(work, units, report, workers, uploads=uploads)


def crew_for(sizes: Sequence[int], cores: int) -> list[int]:
    """How many threads each process gets. The first starts on the largest unit, the second on the next, and so on.

    Each gets a few, or more if its unit is a large share of the work, as an archive that cannot be cut may be.
    """
    crew: list[int] = []
    size_left = sum(sizes)
    for size in sorted(sizes, reverse=True):
        if cores_left := cores - sum(crew):
            crew.append(min(cores_left, max(_THREADS_PER_PROCESS, round(cores_left * size / max(size_left, 1)))))
            size_left -= size
    return crew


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
    """As I/N, from two levels: the job within a Slurm array, and the rank or task within that job."""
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
