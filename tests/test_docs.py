"""The manual's examples run, and its links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import reference
from families import GPT2
from helpers import write_jsonl

import tokenloom as tl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def examples(page):
    blocks = BLOCK.findall(page.read_text())
    return [(kind, code) for skipped, kind, code in blocks if not skipped and kind in ("python", "bash", "yaml")]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples take for granted."""
    folder, texts = tmp_path_factory.mktemp("manual"), list(topics.values())
    (folder / "corpus.txt").write_text("\n".join(texts), "utf-8")
    tl.prepare(write_jsonl(folder / "corpus.jsonl", texts), folder / "data/web", tokenizer=GPT2)
    tl.prepare([Path(json.__file__).parent / "*.py"], folder / "data/code", tokenizer=GPT2, input_format="text")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    names = {}
    for kind, code in examples(page):
        if kind == "python":
            exec(compile(code, str(page), "exec"), names)
        elif kind == "bash":
            finished = subprocess.run(["bash", "-euc", code], capture_output=True, text=True)
            assert finished.returncode == 0, f"{code}\n{finished.stderr}"
        else:
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    assert page.parent == ROOT or f"docs/{page.name}" in PAGES[0].read_text()


@pytest.mark.parametrize("offline", [False, True])
def test_the_demo(tmp_path, offline):
    environment = os.environ | ({"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")} if offline else {})
    shown = subprocess.check_output(
        [sys.executable, ROOT / "examples/demo.py"], cwd=tmp_path, env=environment, text=True
    )
    dataset = tl.load(tmp_path / "data/demo/good")
    found, masked = (re.findall(r"\d+", line.partition("steps")[2]) for line in shown.splitlines()[-2:])
    assert masked == [step for step in found if int(step) >= 40] != []
    assert ("Falling back" in shown) == offline and dataset.decode(dataset.samples(128)[0]) in shown


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_current_and_explains_every_argument(name):
    page = reference.PAGES[name]()
    assert page.unexplained == []
    assert page.text == (reference.DOCS / name).read_text("utf-8"), "run `make reference`"
