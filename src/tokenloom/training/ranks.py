"""Which share of each global batch is this process's."""

import os
import sys
from typing import NamedTuple

from tokenloom.errors import TokenloomError, check_integer, warn


class Ranks(NamedTuple):
    rank: int
    world_size: int


ALONE = Ranks(0, 1)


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
        raise TokenloomError(f"world_size is {world_size}, but no rank is known. Pass rank, or set $RANK.")
    if rank is not None and rank >= world_size:
        raise TokenloomError(f"rank {rank} is not below world_size {world_size}. Ranks count from 0.")
    return Ranks(rank or 0, world_size)


def warn_of_slurm_tasks() -> None:
    """Slurm's tasks need not be data-parallel ranks, so they are not taken for them."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS", "1")
    if tasks.isdecimal() and int(tasks) > 1:
        warn(
            f"Slurm runs {tasks} tasks, but neither $RANK nor a process group says which rank this is, so every task "
            "gets the same batches. Pass rank ($SLURM_PROCID) and world_size ($SLURM_NTASKS), or initialise "
            "torch.distributed first. If each task is a run of its own, pass world_size=1."
        )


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
