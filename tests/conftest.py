import contextlib
import io
import os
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
    "RAY_USAGE_STATS_ENABLED": "0",
}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(tmp_path_factory.mktemp("cache")))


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
