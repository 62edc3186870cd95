"""On a real Ray cluster of up to two nodes, all on loopback. The oracle is the local engine."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time

import psutil
import pytest
from helpers import contents, prepared, some_texts, write_jsonl
from local_ray import ENVIRONMENT
from tokenizers import Tokenizer, models, pre_tokenizers

import tokenloom as tl

TEXTS = some_texts(600)

# It prints its address. Each line on its input kills the second node, or starts one if there is none.
CLUSTER = """
import sys
from local_ray import NODE, on_loopback

with on_loopback():
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        config = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "worker_niceness": 0}
        cluster.add_node(**NODE, num_cpus=1, _system_config=config)
        second = None
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            if second:
                second = cluster.remove_node(second, allow_graceful=False)
            else:
                second = cluster.add_node(**NODE, num_cpus=1)
            print("done", flush=True)
    finally:
        cluster.shutdown()
"""

# `tl.prepare`, whose workers log each block, and stop in the first shard's wake while a file named "hold" exists.
DRIVER = """
import json, os, pathlib, sys, time
import ray
import tokenloom as tl
from tokenloom.recipes import text

folder, options = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])

class Watched(text.TextRecipe):
    def tokenize(self, block):
        copy = vars(self).setdefault("copy", os.urandom(4).hex())
        held = (folder / "hold").exists() and any(folder.glob("out/*.tokenloom.json"))
        node = ray.get_runtime_context().get_node_id()
        with open(folder / "log", "a") as log:
            print(json.dumps({"pid": os.getpid(), "node": node, "copy": copy, "held": held}), file=log)
        while held and (folder / "hold").exists():
            time.sleep(0.02)
        return super().tokenize(block)

text.TextRecipe = Watched
tl.prepare(folder / "in", folder / "out", **options)
"""


# What fails, and a search, on a cluster that the program has joined itself.
JOINED = """
import json, pathlib, sys
import ray
import tokenloom as tl
from tokenloom.recipes import text

folder = pathlib.Path(sys.argv[1])
ray.init(json.loads(sys.argv[2])["ray_address"])

class Counted(text.TextRecipe):
    def tokenize(self, block):
        with open(folder / "log", "a") as log:
            print("{}", file=log)
        return super().tokenize(block)

text.TextRecipe = Counted
for number, source in enumerate([folder / "bad.jsonl", (each for each in ["a b"])]):
    try:
        tl.prepare(source, folder / str(number), tokenizer="bytes", engine="ray")
    except tl.TokenloomError as error:
        print(error)
tl.find(folder / "data", "abc", out=folder / "found", engine="ray")
"""


class Cluster:
    def __init__(self, home):
        self.environment = os.environ | ENVIRONMENT | {"HOME": home, "RAY_TMPDIR": home, "HF_HUB_OFFLINE": "1"}
        self.environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
        self.environment |= {"PYTHONPATH": os.pathsep.join(sys.path)}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-c", CLUSTER], env=self.environment, **pipes)
        self.address = self.process.stdout.readline().strip()

    def kill_or_start_second_node(self):
        print(file=self.process.stdin, flush=True)
        assert "done\n" in self.process.stdout

    @contextlib.contextmanager
    def driver(self, script, folder, **options):
        options |= {"engine": "ray", "ray_address": self.address}
        command = [sys.executable, "-c", script, folder, json.dumps(options)]
        with subprocess.Popen(command, env=self.environment) as process:
            try:
                yield process
            finally:
                process.kill()


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as home:  # short, as Ray puts sockets in it
        cluster = Cluster(home)
        try:
            assert cluster.address.startswith("127.0.0.1:")
            yield cluster
        finally:
            cluster.process.communicate()


def expected(folder, **options):
    """Writes the inputs: one file that is cut into units, and one that cannot be, and makes several shards."""
    write_jsonl(folder / "in/a.jsonl", TEXTS[:400])
    (folder / "in/b.csv").write_text("text\n" + "".join(f"row {number} of many\n" for number in range(600)))
    tl.prepare(folder / "in", folder / "local", **options)
    return contents(folder / "local")


def log_of(folder):
    text = (folder / "log").read_text() if (folder / "log").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def held_workers(folder, driver, count, besides=()):
    """Waits until that many stand still in mid-unit."""
    while len(held := {each["pid"] for each in log_of(folder) if each["held"]} - set(besides)) < count:
        assert driver.poll() is None
        time.sleep(0.05)
    return held


def test_a_lost_driver_a_lost_node_and_killed_workers_change_nothing(cluster, tmp_path):
    """One run meets them all, since each start of a driver or a node takes seconds."""
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", "<end>", *"abcdefg", "row"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(saved := tmp_path / "tokenizer.json"))
    options = {"tokenizer": str(saved), "eos_token": "<end>", "shard_size": 2500, "splits": "train=0.8,test=0.2"}
    local, out = expected(tmp_path, **options), tmp_path / "out"
    (tmp_path / "hold").touch()

    with cluster.driver(DRIVER, tmp_path, **options) as driver:
        orphans = held_workers(tmp_path, driver, 1)
        processes = list(map(psutil.Process, orphans))
    psutil.wait_procs(processes)  # workers end with their driver
    assert tl.info(out)["missing_units"]
    committed = {path: path.stat().st_ino for path in out.glob("*.bin")}

    with cluster.driver(DRIVER, tmp_path, **options) as driver:
        held_workers(tmp_path, driver, 1, besides=orphans)
        saved.unlink()  # workers get the tokenizer from the driver
        cluster.kill_or_start_second_node()  # only now, or the driver might settle on it, and be lost with it
        held = held_workers(tmp_path, driver, 2, besides=orphans)
        nodes = {each["pid"]: each["node"] for each in log_of(tmp_path)}
        (on_first_node,) = (pid for pid in held if nodes[pid] == nodes[min(orphans)])
        assert psutil.Process(cluster.process.pid) in psutil.Process(on_first_node).parents()
        cluster.kill_or_start_second_node()
        os.kill(on_first_node, signal.SIGKILL)
        (tmp_path / "hold").unlink()
        assert driver.wait() == 0
    assert contents(out) == local
    assert committed and committed == {path: path.stat().st_ino for path in committed}
    log = log_of(tmp_path)  # a worker unpacks the work once, however many units it runs
    assert len({each["copy"] for each in log}) == len({each["pid"] for each in log}) < tl.info(out)["shards"]


def test_errors_are_told_once_and_a_search_runs_on_the_programs_own_cluster(cluster, tmp_path, capfd):
    write_jsonl(tmp_path / "bad.jsonl", [*TEXTS[:9], {"content": "x"}])
    data = prepared(tmp_path / "data", TEXTS)
    with cluster.driver(JOINED, tmp_path) as driver:
        assert driver.wait() == 0
    printed = "".join(capfd.readouterr())
    assert printed.count("bad.jsonl, line 10") == len(log_of(tmp_path)) == 1 and "Save it to files" in printed
    assert tl.load(tmp_path / "found").table() == tl.find(data, "abc").table()


def test_the_cluster_of_these_tests_stays_on_loopback(cluster):
    everyone = psutil.Process(cluster.process.pid).children(recursive=True)
    hosts, words = set(), []
    for process in everyone:
        with contextlib.suppress(psutil.NoSuchProcess):
            hosts |= {end.ip for link in process.net_connections() for end in link[3:5] if end}
            words += process.cmdline()
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert any("raylet" in word for word in words) and not any(word.endswith("dashboard.py") for word in words)


@pytest.fixture
def on_ray(cli, tmp_path, monkeypatch):
    """The command, with a Ray that can be neither started nor joined."""
    monkeypatch.setattr("ray.init", lambda *arguments, **options: pytest.fail("Ray was started"))
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS[:5])
    command = ["prepare", source, "--out", tmp_path / "out", "--tokenizer", "bytes", "--engine", "ray"]
    return lambda *more: cli(*command, *more)


@pytest.mark.parametrize("flags", [[], ["--ray-address", "local"]])
def test_no_cluster_is_ever_started(on_ray, tmp_path, flags):
    outcome = on_ray(*flags)
    assert outcome.code == 1 and "needs a cluster that is running" in outcome.err
    assert tl.prepare(tmp_path / "in.jsonl", tmp_path / "out", tokenizer="bytes").documents == 5  # as it advises


def test_an_address_where_nothing_listens(on_ray):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        outcome = on_ray("--ray-address", address := f"127.0.0.1:{closed.getsockname()[1]}")
    assert outcome.code == 1 and f"Cannot join Ray at {address}" in outcome.err
