"""Every command that writes a folder, through the same kills, full disks and second writers.

The oracle is the same command, undisturbed. Each fault strikes in turn at every change to the folder.
"""

import errno
import functools
import itertools
import shutil
import threading
from pathlib import Path

import fsspec
import pytest
from helpers import contents, prepared, some_texts

import tokenloom as tl
from tokenloom import storage
from tokenloom.scanning import scan
from tokenloom.storage.files import LocalStore

TEXTS = some_texts(30, longest=120)
RECORDS = [{"text": text, "score": n % 3} for n, text in enumerate([*TEXTS, *TEXTS[::4]])]
MODEL = Path(__file__).parents[1] / "data/formats/model-v1"

# Each takes the prepared data, the folder to write, and which of two different results to make.
COMMANDS = {
    "prepare": lambda data, out, n, **more: tl.prepare(
        data.with_suffix(".jsonl"), out, tokenizer="bytes", shard_size=2000, eos=bool(n), workers=1, **more
    ),
    "prepare a dataset": lambda data, out, n, **more: tl.prepare(
        data, out, tokenizer="bytes", shard_size=3000, eos=bool(n), workers=1, **more
    ),
    "convert": lambda data, out, n, **more: tl.convert(data, out, shard_size=3000 + 1000 * n, **more),
    "llm.c": lambda data, out, n, **more: tl.convert(data, out, format="llm.c", shard_size=1500 + 500 * n, **more),
    "parquet": lambda data, out, n, **more: tl.convert(data, out, format="parquet", shard_size=2000 + 1000 * n, **more),
    "jsonl": lambda data, out, n, **more: tl.convert(data, out, format="jsonl", shard_size=2000 + 1000 * n, **more),
    "select": lambda data, out, n, **more: tl.select(data, out, tokens=500, seed=n, **more),
    "select with splits": lambda data, out, n, **more: tl.select(
        data.with_name("parted"), out, without=data.with_name("parted-hits"), tokens=200, seed=n, **more
    ),
    "edit": lambda data, out, n, **more: tl.select(
        data, out, replace=[(data.with_name("hits"), "XY"[n])], group_by="score", **more
    ),
    "find": lambda data, out, n, **more: tl.find(data, "ab"[n], out=out, workers=1, **more),
    "duplicates": lambda data, out, n, **more: tl.duplicates(data, out=out, exact=bool(n), workers=1, **more),
    "passages": lambda data, out, n, **more: tl.duplicates(
        data, out=out, passages=True, min_tokens=10 + 20 * n, workers=1, **more
    ),
    "leaks": lambda data, out, n, **more: tl.leaks(data, [TEXTS[n::5]], words=4, out=out, workers=1, **more),
    "score": lambda data, out, n, **more: tl.score(data, out=out, stats=True, name="ab"[n], workers=1, **more),
    "score by a model": lambda data, out, n, **more: tl.score(
        data, out=out, model=MODEL, name="ab"[n], workers=1, **more
    ),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    data = prepared(tmp_path_factory.mktemp("jobs") / "data", RECORDS, keep="score")
    tl.find(data, "ab", out=data.with_name("hits"), workers=1)
    parted = prepared(data.with_name("parted"), RECORDS, splits="train=2,test=1")
    tl.find(parted, "ab", split="all", out=data.with_name("parted-hits"), workers=1)
    return data


@pytest.fixture(params=COMMANDS)
def command(request, data, monkeypatch):
    monkeypatch.setattr(scan, "UNIT_TOKENS", 12_000)
    return functools.partial(COMMANDS[request.param], data)


def before_each_change(monkeypatch, act):
    """`act` is called before a file appears or goes, and never from within itself."""
    lock = threading.Lock()

    def watched(original):
        def change(*arguments):
            with lock:
                act()
                original(*arguments)

        return change

    for name in ("publish", "remove"):
        monkeypatch.setattr(LocalStore, name, watched(getattr(LocalStore, name)))


def undisturbed(command, out, *variants):
    """The folder's files after each variant has replaced the one before."""
    results = []
    for variant in variants:
        command(out, variant, overwrite=True)
        results.append(contents(out))
    shutil.rmtree(out)
    return results


def is_taken_for_finished(out):
    try:
        tl.load(out) if list(out.glob("tokenloom*.json")) else tl.discover(out, out.with_suffix(".yaml"))
    except tl.TokenloomError:
        return False
    return True


def visible(out):
    return {name: data for name, data in contents(out).items() if not name.startswith(".")}


@pytest.mark.parametrize("replaces", [False, True])
def test_a_kill_leaves_nothing_that_passes_for_whole_and_the_same_command_finishes(command, replaces, tmp_path):
    out, kills = tmp_path / "out", []
    results = undisturbed(command, out, *([1, 0] if replaces else [0]))
    if replaces:
        command(out, 1)

    def keep_what_a_kill_would_leave():
        kills.append(tmp_path / f"kill-{len(kills)}")
        try:
            shutil.copytree(out, kills[-1])
        except shutil.Error:  # another thread's partial file went meanwhile
            kills.pop()

    with pytest.MonkeyPatch.context() as patch:
        before_each_change(patch, keep_what_a_kill_would_leave)
        command(out, 0, overwrite=replaces)
    assert len(kills) > 3
    for killed in kills[:: len(kills) // 12 + 1]:
        shutil.rmtree(out)
        killed.rename(out)
        if is_taken_for_finished(out):
            assert any(result.items() <= visible(out).items() for result in results), killed.name
        is_whole = results[-1].items() <= visible(out).items()
        if is_whole and (out / "tokenloom.selection.json").exists():
            continue  # it had ended, but for clearing up
        command(out, 0, overwrite=replaces)
        assert contents(out) == results[-1], killed.name
        assert not list(filter(storage.is_partial, map(str, out.rglob("*"))))


def test_a_full_disk_is_named_and_the_same_command_finishes(command, tmp_path):
    out = tmp_path / "out"
    (expected,) = undisturbed(command, out, 0)
    for room in (2 * step + step**3 // 50 for step in itertools.count()):  # sparser in a job of many files
        changes = itertools.count()

        def fill(room=room, changes=changes):
            if next(changes) == room:
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            before_each_change(patch, fill)
            try:
                command(out, 0)
                break
            except tl.TokenloomError as error:
                assert "No space left on device. Free some space" in str(error)
        assert not is_taken_for_finished(out)
        command(out, 0)
        assert contents(out) == expected
        shutil.rmtree(out)
    assert room > 2


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_a_second_writer_is_refused_at_any_moment(command, place, tmp_path, monkeypatch):
    out = str(tmp_path / "out") if place == "disk" else f"memory://{tmp_path.name}/out"

    def files(folder=out):
        listed = [each for each in storage.list_folder(folder).items() if each[0][0] != "."]
        return {name: (files if is_folder else storage.read_bytes)(f"{folder}/{name}") for name, is_folder in listed}

    command(out, 0)
    expected, refusals, second = files(), [], threading.Lock()
    fsspec.core.url_to_fs(out)[0].rm(out, recursive=True)
    commit = storage.NewFile.commit

    def commit_and_let_another_try(file):
        commit(file)
        if second.acquire(blocking=False):
            with pytest.raises(tl.TokenloomError, match=r"Another run|never mixed") as refusal:
                command(out, 1)
            refusals.append(refusal)
            second.release()

    monkeypatch.setattr(storage.NewFile, "commit", commit_and_let_another_try)
    command(out, 0)
    assert files() == expected and len(refusals) > 1


def test_a_finished_result_is_replaced_only_on_request(command, tmp_path):
    first, second = undisturbed(command, tmp_path / "out", 0, 1)
    command(tmp_path / "out", 0)
    with pytest.raises(tl.TokenloomError, match="overwrite"):
        command(tmp_path / "out", 1)
    assert contents(tmp_path / "out") == first != second
