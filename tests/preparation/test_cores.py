import builtins
import io
import os

import pytest

from tokenloom.jobs.engines import usable_cores

QUOTA = "/sys/fs/cgroup/cpu.max"


@pytest.mark.parametrize(
    ("quota", "allowed", "cores"),
    [("400000 100000", 128, 4), ("50000 100000", 128, 1), ("400000 100000", 2, 2), ("max 100000", 96, 96)],
)
def test_the_default_is_the_smaller_of_affinity_and_quota(monkeypatch, quota, allowed, cores):
    usable_cores()  # so that nothing is imported on the make-believe machine
    real_open, real_exists = open, os.path.exists
    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 128)
        patch.setattr(os, "sched_getaffinity", lambda process: set(range(allowed)), raising=False)
        patch.setattr(os.path, "exists", lambda path: path == QUOTA or real_exists(path))
        patch.setattr(builtins, "open", lambda path: io.StringIO(quota) if path == QUOTA else real_open(path))
        found = usable_cores()
    assert found == cores
