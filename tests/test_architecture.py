import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tokenloom as tl

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/tokenloom"
# The table in the docs is the rule.
ROWS = re.findall(r"^\| (`.*?`) \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
ROOMS = ["_version", *(name for row in ROWS for name in re.findall(r"`(\w+)`", row)), "__main__", "__init__"]


def imported_rooms(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [(prefix + alias.name).split(".") for alias in node.names]
            yield from ((parts[1:] or ["__init__"])[0] for parts in paths if parts[0] == "tokenloom")


def test_imports_point_only_up():
    for path in SOURCE.rglob("*.py"):
        room = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        allowed = ROOMS[: ROOMS.index(room) + 1] + ["__init__", "__version__"] * (room == "cli")
        assert set(imported_rooms(path)) <= set(allowed), path


def test_no_module_shares_a_public_name_and_every_public_name_loads():
    assert not {path.stem for path in SOURCE.iterdir()} & set(tl.__all__)
    assert all(getattr(tl, name).__doc__ for name in tl.__all__)


@pytest.mark.parametrize("code", ["import tokenloom", "from tokenloom.cli import main; main(['prepare', '--help'])"])
def test_starting_loads_nothing_heavy(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    loaded = subprocess.check_output([sys.executable, "-c", f"{report}\n{code}"], text=True).splitlines()[-1].split()
    assert "tokenloom" in loaded and not {"numpy", "pyarrow", "tokenizers", "torch", "rich"} & set(loaded)


def test_prepare_leaves_pandas_unloaded(tmp_path):
    script = f"""
import sys, tokenloom as tl
tl.prepare({str(ROOT / "tests/data/hard_text.jsonl")!r}, {str(tmp_path)!r}, tokenizer="openai-community/gpt2")
assert not {{"pandas", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
