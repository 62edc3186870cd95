"""The manual's examples run and print what it shows, and its links lead somewhere."""

import contextlib
import io
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import pytest
import reference
from families import GPT2
from helpers import write_jsonl

import tokenloom as tl
from tokenloom.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- not run -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# Our commands, with nothing for a shell to do but split them. They run in this process, which saves a second each.
PLAIN_COMMANDS = re.compile(r"""(tokenloom([\w ./:=,@-]|"[^"$`\\\n]*"|'[^'\n]*'|\\\n)*( #.*)?\n)+""")
# Many examples tokenize Python's own reference and library, whose text differs from one release to the next.
WRITTEN_WITH = "3.11.7"
USES_PYTHONS_TEXT = re.compile(r"pydoc_data|corpus\.(jsonl|txt)|data/(web|code)")


class Example(NamedTuple):
    kind: str
    code: str
    shown: str | None = None  # the `text` block that comes next, if one does before the next heading


def examples(page):
    text, found = page.read_text(), []
    blocks = list(BLOCK.finditer(text))
    for block, after in zip(blocks, [*blocks[1:], None], strict=False):
        skipped, kind, code = block.groups()
        if not skipped and kind in ("python", "bash", "yaml"):
            is_shown = after and after[2] == "text" and "\n#" not in text[block.end() : after.start()]
            found.append(Example(kind, code, after[3] if is_shown else None))
    return found


def run(example, names):
    """What the example prints, on both streams."""
    if example.kind == "bash" and not PLAIN_COMMANDS.fullmatch(example.code):
        both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        finished = subprocess.run(["bash", "-euc", example.code], text=True, **both)
        assert finished.returncode == 0, f"{example.code}\n{finished.stdout}"
        return finished.stdout
    with contextlib.redirect_stdout(printed := io.StringIO()), contextlib.redirect_stderr(printed):
        if example.kind == "python":
            exec(example.code, names)
        elif example.kind == "bash":
            for command in example.code.replace("\\\n", "").splitlines():
                with pytest.raises(SystemExit) as stopped:
                    main(shlex.split(command, comments=True)[1:])
                assert stopped.value.code == 0, f"{command}\n{printed.getvalue()}"
        else:
            Path(example.code.splitlines()[0].removeprefix("# ")).write_text(example.code)
    return printed.getvalue()


def shows(shown, printed, exactly=True):
    """Whether the lines are the same, where a line `...` stands for any that are left out.

    If not `exactly`, the corpus may be another, so only the wording round its figures and quotations must agree.
    """

    def plain(line):
        if exactly:
            return line.rstrip()
        if re.search("[⟦│]", line):
            return "(a quotation)"
        line = re.sub(r"(?<=at )steps? \d.*", "steps", line)
        return " ".join(re.sub(r"\d[\d,.]*[KM]?", " 0 ", line).split())

    lines = (r"(.*\n)*" if line == "..." else re.escape(plain(line)) + r"\n" for line in shown.splitlines())
    return bool(re.fullmatch("".join(lines), "".join(plain(line) + "\n" for line in printed.rstrip().splitlines())))


@pytest.mark.parametrize(
    ("shown", "exactly", "loosely"),
    [
        ("Read 1,200 records\nof ⟦a⟧ kind\nDone", True, True),
        ("...\nDone", True, True),
        ("Read   950 records\n...", False, True),
        ("...\nanother ⟦text⟧\n...", False, True),
        ("Read 1,200 documents\n...", False, False),
        ("Read 1,200 records\nDone", False, False),
        ("Read 1,200 records", False, False),
        ("...\nDone\n...\nRead 1,200 records\n...", False, False),
    ],
)
def test_the_comparison_notices_what_is_stale(shown, exactly, loosely):
    printed = "Read 1,200 records\nof ⟦a⟧ kind\nDone\n"
    assert (shows(shown, printed), shows(shown, printed, exactly=False)) == (exactly, loosely)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """What the examples take for granted."""
    folder, texts = tmp_path_factory.mktemp("manual"), list(topics.values())
    (folder / "corpus.txt").write_text("\n".join(texts), "utf-8")
    tl.prepare(write_jsonl(folder / "corpus.jsonl", texts), folder / "data/web", tokenizer=GPT2)
    tl.prepare([Path(json.__file__).parent / "*.py"], folder / "data/code", tokenizer=GPT2, input_format="text")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    exactly = platform.python_version() == WRITTEN_WITH or not USES_PYTHONS_TEXT.search(page.read_text())
    names, stale = {}, []
    for example in examples(page):
        printed = run(example, names).replace(str(files), "/data").replace(os.getcwd(), "/data")
        if example.shown and not shows(example.shown, printed, exactly):
            stale.append(f"{example.code}\nis shown to print\n\n{example.shown}\nbut prints\n\n{printed}")
    if stale:
        pytest.fail("\n".join(stale), pytrace=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    assert page.parent == ROOT or f"docs/{page.name}" in PAGES[0].read_text()


@pytest.mark.parametrize("offline", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_demo(tmp_path, offline):
    environment = os.environ | ({"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")} if offline else {})
    command = [sys.executable, ROOT / "examples/curate.py", "--demo", "--out", tmp_path / "demo"]
    shown = subprocess.check_output(command, env=environment, text=True)
    assert ("Falling back" in shown) == offline and Path(shown.split()[-1]).is_file()

    def text_of(name):
        dataset = tl.load(tmp_path / "demo" / name)
        return "\n".join(dataset.texts(range(dataset.num_documents)))

    best, clean = text_of("second/steps/best"), text_of("second")
    address, leak, passage = "email-sig@python.org", "Return the median (middle value)", "    streamwriter=StreamWriter"
    assert address in best and address not in clean and "# Contact: <EMAIL>" in clean
    assert leak in best and leak not in clean
    assert 0 < clean.count(passage) < text_of("second/steps/unique").count(passage)
    assert "class TextWrapper" in clean and "class TextWrapper" not in text_of("first/clean")


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_reference_is_current_and_explains_every_argument(name):
    page = reference.PAGES[name]()
    assert page.unexplained == []
    assert page.text == (reference.DOCS / name).read_text("utf-8"), "run `make reference`"
