"""A pytest plugin for `make test-quick`. It picks tests by what they do, so a new one needs no mark.

Of a test with many cases, the first runs. A test is skipped when it starts a process, imports a trainer, loads a
tokenizer from the hub or traces memory, since each takes a second or more. Hypothesis tries fewer examples.
"""

import sys
from unittest import mock

import pytest
from hypothesis import settings

SLOW_TO_IMPORT = {"accelerate", "grain", "lightning", "matplotlib", "megatron", "ray", "torch", "transformers", "trl"}
SLOW_TO_CALL = ("tokenloom.tokenization.hub.files_on_hub", "tracemalloc.start")


def _skip_what_is_slow(event, arguments):
    if event == "import" and (package := arguments[0].partition(".")[0]) in SLOW_TO_IMPORT:
        pytest.skip(f"it imports {package}", allow_module_level=True)
    if event == "os.fork" or (event == "subprocess.Popen" and "uname" not in arguments[1]):  # `platform` runs uname
        pytest.skip("it starts a process")


def pytest_collection():
    settings.register_profile("quicker", settings.default, max_examples=10)
    settings.load_profile("quicker")
    for name in SLOW_TO_CALL:
        mock.patch(name, lambda *arguments, name=name: pytest.skip(f"it calls {name}")).start()
    sys.addaudithook(_skip_what_is_slow)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first_cases = {}
    for item in items:
        first_cases.setdefault((item.parent, item.originalname), item)
    config.hook.pytest_deselected(items=list(set(items) - set(first_cases.values())))
    items[:] = first_cases.values()
