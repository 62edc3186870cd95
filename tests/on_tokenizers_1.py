"""A pytest plugin that runs tokenloom on tokenizers 1.0, while the tests' oracles and transformers stay on 0.23.

    TOKENIZERS_1=FOLDER pytest -p on_tokenizers_1 ...

FOLDER is where `pip install --no-deps --target` put it. So each test compares the one version with the other.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import tokenizers  # noqa: F401  (0.23 must be loaded first, to keep its name)

from tokenloom.tokenization import library, reference
from tokenloom.tokenization.fast_path import guards


def _load(folder):
    (path,) = Path(folder, "tokenizers").glob("tokenizers.*.so")
    loader = importlib.machinery.ExtensionFileLoader("version_1.tokenizers", str(path))
    before = dict(sys.modules)
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))
    loader.exec_module(module)
    sys.modules.update(before)
    assert module.__version__.startswith("1.")
    return module


@pytest.fixture(autouse=True, scope="session")
def _on_version_1():
    module = _load(os.environ["TOKENIZERS_1"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "installed", lambda: module)
        patch.setattr(guards, "_BYTES_WORTH_STARTING", 0)  # or no test would reach the fast path
        patch.setattr(reference, "_CHARACTERS_WORTH_COMPILING", 0)
        yield
