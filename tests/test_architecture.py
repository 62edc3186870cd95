"""The layout that docs/architecture.md describes."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tokenloom as tl

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/tokenloom"
# The table in the docs is the rule.
TABLE = (ROOT / "docs/architecture.md").read_text().partition("## Packages")[2].partition("\n## ")[0]
ROWS = re.findall(r"^\| (`.*?`) \|", TABLE, re.MULTILINE)
PACKAGES = ["_version", *(name for row in ROWS for name in re.findall(r"`(\w+)`", row))]
# `--help` lists their formats, so `settings` reads these two tables. They import nothing.
FORMAT_TABLES = {"inputs.formats", "shards.formats"}
NAMED_TUPLE_METHODS = {"_replace", "_asdict", "_fields"}


def name_of(path):
    return ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")


TREES = {name_of(path): ast.parse(path.read_text()) for path in SOURCE.rglob("*.py")}
del TREES["__init__"], TREES["__main__"]


def imports_of(tree):
    """Our modules that are imported anywhere in it, within functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "tokenloom":
            for alias in node.names:
                whole = f"{node.module}.{alias.name}".removeprefix("tokenloom.")
                yield from [each for each in (whole, whole.rpartition(".")[0]) if each in TREES][:1]


def test_a_package_imports_only_from_those_above_it():
    for module, tree in TREES.items():
        allowed = PACKAGES[: PACKAGES.index(module.partition(".")[0]) + 1]
        imported = set(imports_of(tree)) - FORMAT_TABLES
        assert {name for name in imported if name.partition(".")[0] not in allowed} == set(), module
    assert not [name for table in FORMAT_TABLES for name in imports_of(TREES[table])]


def test_no_modules_import_each_other_in_a_cycle():
    graph = {module: set(imports_of(tree)) for module, tree in TREES.items()}
    assert "tokenization.huggingface" in graph["tokenization.fast_path.guards"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def private_names_used(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("hasattr", "getattr"):
            yield str(getattr(node.args[1], "value", ""))
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)


def names_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def test_no_module_uses_a_private_name_of_another():
    defined = {module: set(names_defined(tree)) for module, tree in TREES.items()}
    ours = {name for names in defined.values() for name in names if re.match("_[^_]", name)} - NAMED_TUPLE_METHODS
    for module, tree in TREES.items():
        assert set(private_names_used(tree)) & ours <= defined[module], module


def test_no_module_shares_a_public_name_and_every_public_name_loads():
    assert not {path.stem for path in SOURCE.iterdir()} & set(tl.__all__)
    assert all(getattr(tl, name).__doc__ for name in tl.__all__)


@pytest.mark.parametrize("code", ["import tokenloom", "from tokenloom.cli import main; main(['prepare', '--help'])"])
def test_starting_loads_nothing_heavy(code):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules))"
    loaded = subprocess.check_output([sys.executable, "-c", f"{report}\n{code}"], text=True).splitlines()[-1].split()
    assert "tokenloom" in loaded and not {"numpy", "pyarrow", "tokenizers", "torch", "rich"} & set(loaded)


def test_a_tokenizer_starts_to_build_before_numpy_is_imported():
    script = """
import sys, tokenloom.cli
from tokenloom.tokenization.sources import loading_early
with loading_early("bytes"):
    assert not {"numpy", "pyarrow"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_prepare_leaves_pandas_unloaded(tmp_path):
    script = f"""
import sys, tokenloom as tl
tl.prepare({str(ROOT / "tests/data/hard_text.jsonl")!r}, {str(tmp_path)!r}, tokenizer="openai-community/gpt2")
assert not {{"pandas", "torch"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_first_batch_loads_no_tokenizer_no_arrow_and_no_parser_of_configs(tmp_path):
    tl.prepare(ROOT / "tests/data/hard_text.jsonl", tmp_path / "out", tokenizer="bytes", shard_size=20_000)
    tl.select(tmp_path / "out", where="num_tokens > 9", out=tmp_path / "long")
    script = f"""
import sys, tokenloom as tl
for folder in "out", "long":
    next(iter(tl.Loader(tl.load({str(tmp_path)!r} + "/" + folder).samples(16), 2)))
assert not {{"tokenloom.tokenization", "tokenizers", "pyarrow", "pydantic", "yaml"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
