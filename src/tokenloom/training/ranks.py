"""Which share of each global batch is this process's."""

import os
import sys
from typing import NamedTuple

from tokenloom.errors import TokenloomError, check_integer


class Ranks(NamedTuple):
    rank: int
    world_size: int


ALONE = Ranks(0, 1)

_LAUNCHERS = [  # each with its variables for a task's number, and for how many it started
    ("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
    ("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE"),  # of MPICH and of Intel MPI
]


def find_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    """What the caller says, or else torchrun's variables, or else torch's process group. None if none says anything."""
    rank = _given("rank", rank, "RANK", minimum=0)
    world_size = _given("world_size", world_size, "WORLD_SIZE", minimum=1)
    group = _process_group()
    if rank is None and world_size is None:
        return group
    if world_size is None:
        world_size = group.world_size if group else 1
    if rank is None and group and group.world_size == world_size:
        rank = group.rank
    if rank is None and world_size > 1:
        raise TokenloomError(f"world_size is {world_size}, but no rank is known. Pass `rank`, or set $RANK.")
    if rank is not None and rank >= world_size:
        raise TokenloomError(f"rank {rank} is not below world_size {world_size}. Ranks count from 0.")
    return Ranks(rank or 0, world_size)


def alone() -> Ranks:
    """For a process whose rank nothing gives. A launcher's tasks need not be data-parallel ranks, so it is no guess."""
    launchers = [*_LAUNCHERS, ("Slurm", "SLURM_PROCID", "SLURM_NTASKS")] if _counts_slurm_tasks() else _LAUNCHERS
    for launcher, rank, size in launchers:
        tasks = os.environ.get(size, "")
        if tasks.isdecimal() and int(tasks) > 1:
            raise TokenloomError(
                f"{launcher} runs {tasks} tasks, but neither $RANK nor a process group says which rank this is, so "
                f"every task would get the same batches. Pass `rank` (${rank}) and `world_size` (${size}), or "
                "initialise torch.distributed first. If each task is a run of its own, pass `world_size=1`."
            )
    return ALONE


def _counts_slurm_tasks() -> bool:
    """Whether $SLURM_NTASKS is the tasks that run. In a job's script, which runs once, it is those reserved."""
    is_the_script = "SLURM_JOB_ID" in os.environ and os.environ.get("SLURM_PROCID", "0") == "0"
    return not is_the_script and "SLURM_STEP_NUM_TASKS" not in os.environ


def _given(name: str, value: int | None, variable: str, minimum: int) -> int | None:
    if value is not None:
        return check_integer(name, value, minimum)
    text = os.environ.get(variable)
    if text is None:
        return None
    return check_integer(f"${variable}", int(text) if text.isdecimal() else text, minimum)


def _process_group() -> Ranks | None:
    distributed = sys.modules.get("torch.distributed")  # if torch is not loaded there is no group
    if distributed is None or not distributed.is_available() or not distributed.is_initialized():
        return None
    return Ranks(distributed.get_rank(), distributed.get_world_size())
