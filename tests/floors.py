"""For `make test-floors`, which runs the tests on the lowest versions that pyproject.toml allows.

Run as a script, it prints what to install. As a pytest plugin, it skips the tests that need a trainer: those need
newer libraries than we do.
"""

import tomllib
from pathlib import Path

import pytest

EXTRAS = ("curate", "datasets", "learn", "plot", "ray", "s3")
# Named here, the boto3 that suits the oldest s3fs spares pip a search through hundreds of releases.
TEST_TOOLS = ("aiobotocore[boto3]<3", "hypothesis", "jsonschema", "moto[server]", "psutil", "pytest", "pytest-xdist")
TRAINERS = ("accelerate", "megatron", "torch", "torchdata", "transformers", "trl")


def lowest_requirements():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = (each for extra in EXTRAS for each in project["optional-dependencies"][extra])
    for requirement in (*project["dependencies"], *extras):
        package, separator, marker = requirement.partition(";")
        yield package.replace(">=", "==") + separator + marker


def _skip_if_for_want_of_a_trainer(report):
    lacking = [name for name in TRAINERS if f"No module named '{name}'" in str(report.longrepr)]
    if report.failed and lacking:
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, f"needs {lacking[0]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_for_want_of_a_trainer((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_for_want_of_a_trainer((yield))


if __name__ == "__main__":
    print(*lowest_requirements(), *TEST_TOOLS, sep="\n")
