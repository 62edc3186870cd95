"""`--part`, and claiming a folder. The oracle is one whole run."""

import itertools
import shutil
import subprocess
import sys

import pytest
from helpers import contents, some_texts, texts_of, write_jsonl

import tokenloom as tl
from tokenloom import storage
from tokenloom.jobs.engines import parse_part
from tokenloom.jobs.ledger import Ledger
from tokenloom.jobs.locks import locked
from tokenloom.storage.files import LocalStore

TEXTS = some_texts(300)
OPTIONS = {"tokenizer": "bytes", "shard_size": 2500, "workers": 1}


@pytest.fixture
def source(tmp_path):
    return write_jsonl(tmp_path / "in.jsonl", TEXTS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(source, out):
    return lambda part=None, **options: tl.prepare(source, out, part=part, **OPTIONS | options)


@pytest.fixture
def whole(source, tmp_path):
    tl.prepare(source, tmp_path / "whole", **OPTIONS)
    assert texts_of(tmp_path / "whole") == TEXTS
    return contents(tmp_path / "whole")


def test_configs_appear_with_the_last_part(run, out, whole, cli):
    summaries = [run("2/3"), run("0/3")]
    assert not any(each.finished for each in summaries) and not (out / "train.yaml").exists()
    assert tl.info(out) == {"finished": False, "units": 7, "missing_units": [1, 4]}
    assert "1, 4" in cli("info", out).out
    with pytest.raises(tl.TokenloomError, match="5 of 7"):
        tl.load(out)
    assert run("1/3").documents == len(TEXTS)
    assert contents(out) == whole


def test_a_part_that_differs_is_not_told_to_overwrite_which_it_may_not(run):
    run("0/2")
    with pytest.raises(tl.TokenloomError, match="give all parts the same command, or pick another `out`"):
        run("1/2", eos=False)


def test_parts_run_again_or_with_another_n_redo_nothing(run, out, whole):
    assert run("0/2") == run("0/2")
    written = {path: path.stat().st_ino for path in out.glob("train-*")}
    assert run("40/50").records == 0
    assert [run(f"{index}/3").finished for index in (0, 1, 2, 0)] == [False, False, True, True]
    assert written == {path: path.stat().st_ino for path in written}
    assert contents(out) == whole


def test_processes_that_start_together(source, out, whole):
    command = [sys.executable, "-m", "tokenloom", "prepare", source, "--out", out, "--tokenizer", "bytes"]
    parts = [subprocess.Popen([*command, "--shard-size", "2500", "--part", part]) for part in ("0/2", "1/2", "1/3")]
    assert [each.wait() for each in parts] == [0, 0, 0]
    assert contents(out) == whole


class Interruption:
    """Calls `action` just before the `step`-th visit to storage."""

    def __init__(self, patch, step, action, calls=("stat", "list", "publish", "remove")):
        self.happened, visits = False, itertools.count()

        def wrap(original):
            def visit(*arguments):
                if next(visits) == step:
                    self.happened = True
                    action()
                return original(*arguments)

            return visit

        for name in calls:
            patch.setattr(LocalStore, name, wrap(getattr(LocalStore, name)))


@pytest.mark.parametrize("others", [["1/2"], ["0/2", "1/2"]])
def test_other_parts_may_run_between_any_two_steps_of_a_part(source, tmp_path, others):
    options = OPTIONS | {"shard_size": 8000}
    tl.prepare(source, tmp_path / "whole", **options)
    for step in itertools.count():
        out, summaries = tmp_path / str(step), []

        def run(parts, out=out, summaries=summaries):
            summaries += [tl.prepare(source, out, part=part, **options) for part in parts]

        with pytest.MonkeyPatch.context() as patch:
            interruption = Interruption(patch, step, lambda: run(others))
            run(["0/2"])
        if not interruption.happened:
            break
        assert contents(out) == contents(tmp_path / "whole"), step
        assert any(each.finished for each in summaries)
    assert step > 20


class Killed(BaseException):
    pass


def test_an_overwrite_may_be_killed_at_any_step(source, tmp_path):
    old, new = OPTIONS | {"shard_size": 8000, "splits": "a=1,b=1"}, OPTIONS | {"shard_size": 20_000}
    tl.prepare(source, tmp_path / "old", **old)
    tl.prepare(source, tmp_path / "new", **new)

    def kill():
        raise Killed

    for step in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        with pytest.MonkeyPatch.context() as patch:
            Interruption(patch, step, kill, ("publish", "remove"))
            try:
                tl.prepare(source, out, overwrite=True, **new)
                break
            except Killed:
                pass
        tl.prepare(source, out, overwrite=True, **new)
        assert contents(out) == contents(tmp_path / "new"), step
    assert step > 20


def test_a_part_reads_only_its_own_receipts(run, monkeypatch):
    run("0/3")
    read, seen = Ledger._read, set()
    monkeypatch.setattr(Ledger, "_read", lambda self, path: seen.add(int(storage.name(path)[:6])) or read(self, path))
    run("1/3")
    assert seen == {1, 4}


def test_a_part_with_other_settings_is_refused(run, out):
    run("0/2")
    before = contents(out)
    with pytest.raises(tl.TokenloomError, match='"eos" differs'):
        run("1/2", eos=False)
    with pytest.raises(tl.TokenloomError, match="other parts' work"):
        run("1/2", overwrite=True)
    assert contents(out) == before


def test_different_runs_that_both_found_the_folder_empty_do_not_finish(run, out, monkeypatch):
    write = Ledger.write_plan

    def after_the_other(*arguments):
        monkeypatch.setattr(Ledger, "write_plan", write)
        run("1/2", eos=False)
        write(*arguments)

    monkeypatch.setattr(Ledger, "write_plan", after_the_other)
    with pytest.raises(tl.TokenloomError, match="at the same time"):
        run("0/2")
    assert not (out / "train.yaml").exists()
    run(overwrite=True)
    assert texts_of(out) == TEXTS


def test_a_part_notices_that_another_run_took_its_folder(run, out, monkeypatch):
    write = Ledger.write_plan
    monkeypatch.setattr(Ledger, "write_plan", lambda self, plan: write(self, plan._replace(key="another")))
    with pytest.raises(tl.TokenloomError, match="at the same time"):
        run("0/1")
    assert not (out / "train.yaml").exists()


def test_a_whole_run_and_parts_keep_apart(run, out):
    with locked(str(out)), pytest.raises(tl.TokenloomError, match="Another run"):
        run("0/2")
    with locked(str(out), shared=True):
        run("0/2")
        with pytest.raises(tl.TokenloomError, match="Another run"):
            run(overwrite=True)


def test_only_a_run_that_is_alone_removes_what_killed_parts_left(run, out, whole):
    run("0/2")
    (left := out / ".0123.tokenloom-partial").write_text("a writer may still be at work")
    with locked(str(out), shared=True):
        assert run("1/2").finished and left.exists()
    run()
    assert contents(out) == whole


def test_the_part_that_owns_a_lost_shard_makes_it_again(run, out, whole):
    run()
    (out / "train-000003-00000.bin").unlink()
    (out / "train-000004-00000.idx").write_bytes(b"cut")
    assert [run(part).finished for part in ("1/2", "0/2")] == [False, True]
    assert contents(out) == whole


def test_a_mended_input_keeps_the_finished_units(tmp_path, out):
    write_jsonl(tmp_path / "in/a.jsonl", TEXTS[:40])
    write_jsonl(tmp_path / "in/b.jsonl", [*TEXTS[40:80], {"text": 1}])
    tl.prepare(tmp_path / "in", out, part="0/2", **OPTIONS)
    first = (out / "train-000000-00000.bin").stat().st_ino
    with pytest.raises(tl.TokenloomError, match=r"b\.jsonl, line 41"):
        tl.prepare(tmp_path / "in", out, part="1/2", **OPTIONS)
    write_jsonl(tmp_path / "in/b.jsonl", TEXTS[40:80])
    with pytest.raises(tl.TokenloomError, match=r"b\.jsonl has changed.*without `part`"):
        tl.prepare(tmp_path / "in", out, part="1/2", **OPTIONS)
    tl.prepare(tmp_path / "in", out, **OPTIONS)
    assert texts_of(out) == TEXTS[:80] and (out / "train-000000-00000.bin").stat().st_ino == first


@pytest.mark.parametrize("name", ["train.yaml", "train-000000-00000.bin"])
@pytest.mark.parametrize("options", [{"part": "0/2"}, {"overwrite": True}])
def test_files_of_others_are_never_replaced(run, out, name, options):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(tl.TokenloomError, match=f"{name} is in the way"):
        run(**options)
    assert contents(out) == {name: b"mine"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_shards_never_take_the_place_of_a_selection(run, source, out, tmp_path, overwrite):
    tl.prepare(source, tmp_path / "all", **OPTIONS)
    tl.select(tmp_path / "all", where="document < 3", out=out)
    with pytest.raises(tl.TokenloomError, match="holds a selection"):
        run(overwrite=overwrite)
    with pytest.raises(tl.TokenloomError, match="holds a selection"):
        tl.convert(tmp_path / "all", out, format="megatron", overwrite=overwrite)
    assert tl.load(out).texts([0, 1, 2]) == TEXTS[:3] and tl.load(out).num_documents == 3


ARRAY = {"SLURM_ARRAY_TASK_ID": 7, "SLURM_ARRAY_TASK_COUNT": 4, "SLURM_ARRAY_TASK_MIN": 5, "SLURM_ARRAY_TASK_MAX": 8}


@pytest.fixture
def environment(monkeypatch):
    return lambda variables: monkeypatch.setattr("os.environ", {name: str(each) for name, each in variables.items()})


@pytest.mark.parametrize(
    ("variables", "part"),
    [
        (ARRAY, (2, 4)),
        (ARRAY | {"SLURM_ARRAY_TASK_STEP": 2, "SLURM_ARRAY_TASK_MAX": 11}, (1, 4)),
        (ARRAY | {"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, (2, 4)),  # the batch script itself, not under srun
        (ARRAY | {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 3}, (7, 12)),
        ({"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 3}, (1, 3)),
        ({"RANK": 5, "WORLD_SIZE": 16, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 2}, (5, 16)),
    ],
)
def test_auto_reads_the_launcher(environment, variables, part):
    environment(variables)
    assert parse_part("auto") == part
    assert parse_part(None) is None


@pytest.mark.parametrize(
    "variables", [{}, ARRAY | {"SLURM_ARRAY_TASK_COUNT": 3}, ARRAY | {"SLURM_ARRAY_TASK_COUNT": 2}], ids=str
)
def test_auto_refuses_to_guess(environment, variables):
    environment(variables)
    with pytest.raises(tl.TokenloomError, match='Pass `part="I/N"`'):
        parse_part("auto")


@pytest.mark.parametrize("part", ["2/2", "0/0", "-1/2", "1", "a/b", ""])
def test_a_malformed_part_is_refused(run, out, part):
    with pytest.raises(tl.TokenloomError, match="I from 0 to N - 1"):
        run(part)
    assert not out.exists()
