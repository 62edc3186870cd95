"""The local engine on a large machine. The oracle is the same work on one thread."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import contents, some_texts, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.jobs import crew, engines, machine, threads
from tokenloom.scanning import scan

GB = 1 << 30


@pytest.mark.parametrize(
    ("groups", "files", "allowed", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 128, 4),
        ("0::/", {"cpu.max": "50000 100000"}, 128, 1),
        ("0::/", {"cpu.max": "400000 100000"}, 2, 2),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, 96, 96),
        ("0::/slurm/job/step", {"slurm/job/memory.max": 4 * GB, "slurm/job/step/memory.max": "max"}, 96, 10),
        ("0::/", {"memory.max": 1 << 20}, 96, 1),
        ("0::/", {}, 2000, 655),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": 300, "cpu,cpuacct/cpu.cfs_period_us": 100}, 8, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100}, 8, 8),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": 2 * GB}, 8, 5),
    ],
)
def test_the_default_is_the_least_of_affinity_quota_and_memory(monkeypatch, tmp_path, groups, files, allowed, cores):
    for name, content in {"own": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(allowed)), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 256, "SC_PAGE_SIZE": GB}.get)
    assert machine.usable_cores() == cores


@given(st.lists(st.integers(1, 1 << 40), min_size=1, max_size=80), st.integers(1, 300))
def test_a_crew_has_a_thread_for_each_core_and_no_member_without_a_unit(sizes, cores):
    counts = engines.crew_for(sizes, cores)
    assert sum(counts) == cores
    assert len(counts) <= len(sizes)
    assert min(counts) > 0


def test_a_large_archive_gets_its_share_of_the_cores():
    assert engines.crew_for([1] * 1000, 64) == [4] * 16
    assert engines.crew_for([1] * 100 + [300], 64) == [48, 4, 4, 4, 4]
    assert engines.crew_for([300], 64) == [64]


@pytest.fixture
def crews(monkeypatch):
    """The threads of each crew that ran. However small the work, there is one."""
    ran, run = [], crew.run_in_crew
    monkeypatch.setattr(engines, "_BYTES_FOR_A_CREW", 0)
    monkeypatch.setattr(crew, "run_in_crew", lambda *arguments: (ran.append(arguments[-1]), run(*arguments)))
    return ran


@pytest.mark.parametrize("workers", [8, pytest.param(64, marks=pytest.mark.slow)])
def test_a_crew_writes_the_same_bytes(crews, tmp_path, monkeypatch, workers):
    source = write_jsonl(tmp_path / "a.jsonl", [*some_texts(2000), {"no": "text"}, *some_texts(500)])
    options = {"tokenizer": "bytes", "shard_size": 3000, "splits": "a=1,b=1", "on_error": "skip"}
    monkeypatch.setattr(scan, "UNIT_TOKENS", 20_000)
    with warnings.catch_warnings(action="ignore"):
        for count in (1, workers):
            tl.prepare(source, tmp_path / f"data-{count}", workers=count, **options)
            tl.find(tmp_path / "data-1/a.yaml", "abc", out=tmp_path / f"found-{count}", workers=count)
    assert crews == [[4] * (workers // 4)] * 2
    assert contents(tmp_path / f"data-{workers}") == contents(tmp_path / "data-1")
    assert contents(tmp_path / f"found-{workers}") == contents(tmp_path / "found-1")


def test_progress_and_warnings_reach_the_parent():
    def work(unit, mapper, report):
        report(sum(mapper(lambda task: task.size, iter([unit, unit]))))
        warnings.warn(f"unit {unit.number}", tl.TokenloomWarning, stacklevel=1)

    done = {}
    with pytest.warns(tl.TokenloomWarning) as caught:
        crew.run_in_crew(work, [SimpleNamespace(number=n, size=10) for n in range(6)], done.__setitem__, [2, 2])
    assert done == dict.fromkeys(range(6), 20)
    assert sorted(str(each.message) for each in caught) == [f"unit {number}" for number in range(6)]


def test_a_fault_that_is_no_exception_and_cannot_be_pickled_reaches_the_parent():
    def work(unit, mapper, report):
        raise BaseException("a panic in a library", threading.Lock())

    with pytest.raises(RuntimeError, match="a panic in a library"):
        crew.run_in_crew(work, [SimpleNamespace(number=0, size=1)], print, [1])


@pytest.mark.parametrize("in_processes", [False, True])
def test_ctrl_c_drops_the_tasks_that_are_waiting(tmp_path, in_processes):
    def slow(task):
        (tmp_path / str(task.number)).touch()
        time.sleep(30 if in_processes else 0.2)  # a thread cannot be stopped in the middle of one
        (tmp_path / f"{task.number}-ended").touch()

    def work(unit, mapper, report):
        list(mapper(slow, (SimpleNamespace(number=number, size=1) for number in range(4))))

    def units():
        yield SimpleNamespace(number=0, size=1)
        while not (tmp_path / "0").exists():
            time.sleep(0.01)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        threads.run_here(work, units(), print, 1, in_processes)
    assert not (tmp_path / ("0-ended" if in_processes else "3")).exists()


# Each unit notes its process, and then works until it is stopped.
ENDLESS = """
import itertools, os, signal, sys, time, types
from tokenloom import TokenloomError
from tokenloom.jobs.crew import run_in_crew

def work(unit, mapper, report, folder=sys.argv[1]):
    open(f"{folder}/{os.getpid()}", "w").close()
    for _ in mapper(lambda task: time.sleep(0.01), itertools.repeat(unit)):
        if unit.number == 0 and os.path.exists(f"{folder}-bad"):
            raise TokenloomError("a bad record")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
try:
    run_in_crew(work, [types.SimpleNamespace(number=n, size=1) for n in range(6)], print, [2, 2])
except (KeyboardInterrupt, TokenloomError) as error:
    print(repr(error))
"""


def is_running(process):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("fault", "said"),
    [("Ctrl-C", "KeyboardInterrupt"), ("member", "A worker process died"), ("record", "a bad record"), ("parent", "")],
)
def test_no_member_outlives_a_fault(tmp_path, fault, said):
    (folder := tmp_path / "members").mkdir()
    command = [sys.executable, "-c", ENDLESS, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as parent:
        while len(members := [int(path.name) for path in folder.iterdir()]) < 2:
            assert parent.poll() is None, parent.stderr.read()
            time.sleep(0.02)
        {
            "Ctrl-C": lambda: os.killpg(parent.pid, signal.SIGINT),
            "member": lambda: os.kill(members[0], signal.SIGKILL),
            "record": (tmp_path / "members-bad").touch,
            "parent": parent.kill,
        }[fault]()
        try:
            out, err = parent.communicate(timeout=120)  # the pipes close when the last member has ended
        finally:
            parent.kill()
    assert said in out.decode()
    assert not err
    assert fault == "parent" or not any(map(is_running, members))
