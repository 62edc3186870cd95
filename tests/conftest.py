import contextlib
import gc
import io
import os
import tempfile
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from tokenloom.cli import main

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "OMP_NUM_THREADS": "1",  # the tests' models are tiny, and a thread that waits for work spins
    "OPENBLAS_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def pytest_configure(config):
    cache = tempfile.TemporaryDirectory(prefix="tokenloom-cache-")  # for what is loaded outside any one test
    config.add_cleanup(cache.cleanup)
    os.environ["TOKENLOOM_CACHE"] = cache.name
    gc.set_threshold(100_000)  # as a command sets it, and before the trainers' millions of objects are imported


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so no later collection need go through it


@pytest.fixture(autouse=True, scope="session")
def _no_waiting_for_the_disk():
    """No test cuts the power. The commands that tests start as processes still call the real one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which also fails on a file that is closed
        yield


@pytest.fixture(scope="session")
def _caches(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def _own_cache(_caches, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE", tempfile.mkdtemp(dir=_caches))


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli():
    """Runs the command line in this process."""

    def run(*arguments):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return Outcome(stopped.value.code, out.getvalue(), err.getvalue())

    return run
