"""What `find`, `duplicates` and `leaks` share. The oracle is one worker and one unit, in memory."""

import functools
import os
import signal
import subprocess
import sys
import tempfile

import pytest
from helpers import contents, prepared, some_texts

import tokenloom as tl
from tokenloom.scanning import scan, stored_tokens

TEXTS = some_texts(150, longest=200)
TEXTS += TEXTS[::7] + [text + "!" for text in TEXTS[::5]]
SEARCHES = {
    "find": functools.partial(tl.find, phrases=["abc", "é\n"]),
    "duplicates": tl.duplicates,
    "passages": functools.partial(tl.duplicates, passages=True, min_tokens=20),
    "leaks": functools.partial(tl.leaks, against=[TEXTS[::10]], words=4),
}
UNIT_TOKENS = 20_000

# The searches in a process of their own. It kills itself at a given unit's start.
DRIVER = f"""
import os, signal, sys
from test_scan import SEARCHES, scan

data, out, engine, fatal_unit = sys.argv[1:]
scan.UNIT_TOKENS = {UNIT_TOKENS}
run_unit = scan._Work.__call__
scan._Work.__call__ = lambda work, unit, *more: (
    os.kill(os.getpid(), signal.SIGKILL) if unit.number == int(fatal_unit) else run_unit(work, unit, *more)
)
if engine == "ray":
    from local_ray import local_ray
    with local_ray(1):
        for name, search in SEARCHES.items():
            search(data, out=f"{{out}}/{{name}}", engine="ray")
        import tokenloom as tl
        tl.score(data, lambda texts: [text.upper() for text in texts], f"{{out}}/score", engine="ray")
        tl.prepare(f"{{out}}/score", f"{{out}}/again", tokenizer="bytes", shard_size=9000, engine="ray")
else:
    SEARCHES["duplicates"](data, out=out, workers=1)
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("scan") / "data", TEXTS, shard_size=4000)


@pytest.fixture(scope="module")
def expected(data):
    found = {name: search(data, workers=1) for name, search in SEARCHES.items()}
    assert all(10 < each.num_documents < len(TEXTS) for each in found.values())
    return {name: (each.table(), each.report) for name, each in found.items()}


@pytest.fixture
def units_run(expected, monkeypatch):
    """Makes units and batches small, and lists the units that run."""
    monkeypatch.setattr(scan, "UNIT_TOKENS", UNIT_TOKENS)
    monkeypatch.setattr(stored_tokens, "BATCH_TOKENS", 2000)
    numbers, run_unit = [], scan._Work.__call__
    monkeypatch.setattr(scan._Work, "__call__", lambda *given: numbers.append(given[1].number) or run_unit(*given))
    return numbers


def run_driver(*arguments):
    with tempfile.TemporaryDirectory() as home:  # short, as Ray puts sockets in it
        environment = os.environ | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run([sys.executable, "-c", DRIVER, *map(str, arguments)], env=environment).returncode


@pytest.mark.parametrize("name", SEARCHES)
def test_workers_units_and_parts_change_nothing(name, data, expected, units_run, tmp_path):
    search = functools.partial(SEARCHES[name], data)
    whole = search(out=tmp_path / "whole", workers=3)
    count = len(units_run)
    assert (whole.table(), whole.report) == expected[name] and count > 4
    parts = [search(out=tmp_path / "parts", part=f"{number}/3") for number in (2, 0, 1)]
    assert parts[:2] == [None, None] and contents(tmp_path / "parts") == contents(tmp_path / "whole")
    again = search(out=tmp_path / "parts", part="0/3")
    assert (again.table(), again.report) == expected[name] and len(units_run) == 2 * count
    assert not list(tmp_path.rglob("*.rows"))


def test_a_killed_search_goes_on_where_it_was(data, expected, units_run, tmp_path):
    assert run_driver(data, tmp_path, "local", 3) == -signal.SIGKILL
    with pytest.raises(tl.TokenloomError):
        tl.load(tmp_path)
    ended = {int(receipt.name[:6]) for receipt in tmp_path.rglob("*-last.json")}
    (damaged,) = tmp_path.rglob("*-0.rows")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert tl.duplicates(data, out=tmp_path, workers=1).table() == expected["duplicates"][0]
    assert sorted(units_run) == [0, *(number for number in range(max(units_run) + 1) if number not in ended)]


@pytest.mark.slow
def test_on_ray(data, expected, tmp_path):
    assert run_driver(data, tmp_path, "ray", -1) == 0
    assert {name: tl.load(tmp_path / name).table() for name in SEARCHES} == {n: e[0] for n, e in expected.items()}
    for scored in ("score", "again"):
        assert tl.load(tmp_path / scored).table()["score"].to_pylist() == [text.upper() for text in TEXTS]


def test_another_question_or_other_data_never_reuses_an_answer(data, units_run, tmp_path):
    out = tmp_path / "out"
    assert tl.find(data, "a", out=out, part="0/2") is None
    with pytest.raises(tl.TokenloomError, match="`overwrite=True`"):
        tl.find(data, "149:", out=out)
    assert tl.find(data, "149:", out=out, overwrite=True).num_documents == 1
    for arguments in ((data, "148:"), (tl.load(data).select([0]), "149:")):
        with pytest.raises(tl.TokenloomError, match="`overwrite=True`"):
            tl.find(*arguments, out=out)
    assert tl.find(data, "nowhere", out=out, overwrite=True).num_documents == tl.load(out).num_documents == 0


def test_a_folder_that_cannot_be_used_is_refused_before_the_work(data, units_run):
    with pytest.raises(tl.TokenloomError, match="folder of its own"):
        tl.duplicates(data, out=data)
    assert not units_run


@pytest.mark.parametrize("name", SEARCHES)
def test_selections_are_searched_as_their_documents_would_be(name, data, tmp_path):
    chosen = list(range(len(TEXTS)))[::-1][3:]
    of_selection = SEARCHES[name](tl.load(data).select(chosen)).table()
    of_copy = SEARCHES[name](prepared(tmp_path / data.name, [TEXTS[number] for number in chosen])).table()
    origins = ["source_file", "source_name", "source_row"]
    assert of_selection.drop_columns(origins) == of_copy.drop_columns(origins)
    assert SEARCHES[name](tl.load(data).select([])).num_documents == 0
