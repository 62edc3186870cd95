"""How much of this machine is ours. A container or a Slurm job has less than the hardware."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_BYTES_PER_CORE = 400 << 20  # a worker's tokenizer and blocks, and its share of a process


def usable_cores() -> int:
    """The fewest of: the cores that this process may run on, those that its quota pays for, and those with memory."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    memory += [size for name in ("memory.max", "memory.limit_in_bytes") for (size,) in _limits("memory", name)]
    paid_for = (math.ceil(quota / period) for quota, period in quotas)
    return max(1, min(allowed, *paid_for, min(memory) // _BYTES_PER_CORE))


def _limits(controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each above it that sets a limit."""
    for folder in _group_folders(controller):
        with contextlib.suppress(OSError):
            words = [word for name in names for word in (folder / name).read_text().split()]
            if all(map(str.isdecimal, words)):  # no limit is "max" or -1
                yield list(map(int, words))


def _group_folders(controller: str) -> Iterator[Path]:
    """Version 1 of cgroups has a tree for each controller. Version 2 has one, and names no controller."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_GROUPS / controllers / each for each in (group, *group.parents))
