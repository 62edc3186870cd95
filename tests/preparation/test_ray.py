"""On a real Ray cluster of two nodes, all on loopback. The oracle is the local engine."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from helpers import contents, some_texts, write_jsonl

import tokenloom as tl
from benchmarks.harness import GPT2

TEXTS = some_texts(600)

# It prints its address. Each line on its input kills the second node, or starts one if there is none.
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
from tokenloom.preparation.engines.ray import on_loopback

NODE = {"num_cpus": 1, "resources": {"TPU": 0}, "include_dashboard": False}
with on_loopback():
    cluster = Cluster()
    try:
        config = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "worker_niceness": 0}
        cluster.add_node(**NODE, _system_config=config)
        second = cluster.add_node(**NODE)
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            second = cluster.remove_node(second, allow_graceful=False) if second else cluster.add_node(**NODE)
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


@pytest.fixture(scope="module")
def environment():
    with tempfile.TemporaryDirectory() as home:  # short, as Ray puts sockets in it
        yield os.environ | {"HOME": home, "RAY_TMPDIR": home, "RAY_USAGE_STATS_ENABLED": "0"}


class Cluster:
    def __init__(self, environment):
        # Without the first, Ray turns a loopback address into the machine's public one.
        self.environment = environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
        self.environment |= {"RAY_AUTH_TOKEN": os.urandom(16).hex(), "HF_HUB_OFFLINE": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-c", CLUSTER], env=self.environment, **pipes)
        self.address = self.process.stdout.readline().strip()

    def kill_or_start_second_node(self):
        print(file=self.process.stdin, flush=True)
        assert "done\n" in self.process.stdout

    @contextlib.contextmanager
    def driver(self, folder, **options):
        options |= {"engine": "ray", "ray_address": self.address}
        command = [sys.executable, "-c", DRIVER, folder, json.dumps(options)]
        with subprocess.Popen(command, env=self.environment) as process:
            try:
                yield process
            finally:
                process.kill()


@pytest.fixture(scope="module")
def cluster(environment):
    cluster = Cluster(environment)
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
    deadline = time.monotonic() + 120
    while len(held := {each["pid"] for each in log_of(folder) if each["held"]} - set(besides)) < count:
        assert driver.poll() is None and time.monotonic() < deadline
        time.sleep(0.05)
    return held


def command(environment, *arguments):
    arguments = [sys.executable, "-m", "tokenloom", "prepare", *map(str, arguments), "--engine", "ray"]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=200)


def test_a_killed_worker_and_a_lost_node_change_nothing(cluster, tmp_path):
    options = {"tokenizer": "bytes", "shard_size": 2500, "splits": "train=0.8,test=0.2"}
    local = expected(tmp_path, **options)
    (tmp_path / "hold").touch()
    cluster.kill_or_start_second_node()  # or the driver might settle on it, and be lost with it
    with cluster.driver(tmp_path, **options) as driver:
        held_workers(tmp_path, driver, 1)
        cluster.kill_or_start_second_node()
        held = held_workers(tmp_path, driver, 2)
        assert len({each["node"] for each in log_of(tmp_path)}) == 2
        for pid in held:
            assert psutil.Process(cluster.process.pid) in psutil.Process(pid).parents()
            os.kill(pid, signal.SIGKILL)
        held_workers(tmp_path, driver, 2, besides=held)
        cluster.kill_or_start_second_node()
        cluster.kill_or_start_second_node()
        (tmp_path / "hold").unlink()
        assert driver.wait(200) == 0
    assert contents(tmp_path / "out") == local


def test_a_lost_driver_resumes(cluster, tmp_path):
    options = {"tokenizer": "bytes", "shard_size": 2500}
    local = expected(tmp_path, **options)
    (tmp_path / "hold").touch()
    with cluster.driver(tmp_path, **options) as driver:
        held = list(map(psutil.Process, held_workers(tmp_path, driver, 2)))
    assert not psutil.wait_procs(held, timeout=120)[1]
    (tmp_path / "hold").unlink()
    assert tl.info(tmp_path / "out")["missing_units"]
    committed = {path: path.stat().st_ino for path in (tmp_path / "out").glob("*.bin")}
    with cluster.driver(tmp_path, **options) as driver:
        assert driver.wait(200) == 0
    assert contents(tmp_path / "out") == local
    assert committed and committed == {path: path.stat().st_ino for path in committed}


def test_workers_get_the_tokenizer_from_the_driver_once(cluster, tmp_path):
    from huggingface_hub import hf_hub_download

    saved = tmp_path / "tokenizer.json"
    saved.write_bytes(Path(hf_hub_download(GPT2, "tokenizer.json")).read_bytes())
    options = {"tokenizer": str(saved), "eos_token": "<|endoftext|>", "shard_size": 2500}
    local = expected(tmp_path, **options)
    with cluster.driver(tmp_path, **options) as driver:
        while not (tmp_path / "out").exists():  # the driver has read the file, and no worker has started
            assert driver.poll() is None
            time.sleep(0.01)
        saved.unlink()
        assert driver.wait(200) == 0
    assert contents(tmp_path / "out") == local
    log = log_of(tmp_path)
    assert (
        len({each["copy"] for each in log}) == len({each["pid"] for each in log}) < tl.info(tmp_path / "out")["shards"]
    )


def test_a_data_error_is_told_once_and_not_retried(cluster, tmp_path, capfd):
    write_jsonl(tmp_path / "in/a.jsonl", [*TEXTS[:9], {"content": "x"}])
    with cluster.driver(tmp_path, tokenizer="bytes") as driver:
        assert driver.wait(200) == 1
    assert len(log_of(tmp_path)) == 1
    assert capfd.readouterr().err.count("a.jsonl, line 10") == 1


def test_the_command_starts_an_instance_of_its_own(environment, tmp_path):
    local = expected(tmp_path, tokenizer="bytes", shard_size=2500)
    done = command(
        environment, tmp_path / "in", "--out", tmp_path / "out", "--tokenizer", "bytes", "--shard-size", 2500
    )
    assert done.returncode == 0, done.stderr
    assert contents(tmp_path / "out") == local


def test_our_instance_stays_on_loopback_and_refuses_a_generator(environment, tmp_path):
    code = """
import json, sys, psutil, tokenloom as tl
from tokenloom.preparation.engines.ray import connected
with connected(None, 1):
    try:
        tl.prepare((text for text in ["a b"]), sys.argv[1], tokenizer="bytes", engine="ray")
    except tl.TokenloomError as error:
        everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
        hosts = {end.ip for each in everyone for link in each.net_connections() for end in link[3:5] if end}
        print(json.dumps([str(error), sorted(hosts), [word for each in everyone[1:] for word in each.cmdline()]]))
"""
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "out"], env=environment, timeout=200)
    error, hosts, words = json.loads(printed)
    assert "Save it to files" in error
    assert hosts and set(hosts) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert any("raylet" in word for word in words) and not any(word.endswith("dashboard.py") for word in words)


def test_an_address_where_nothing_listens(cluster, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", TEXTS)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        arguments = [source, "--out", tmp_path / "out", "--tokenizer", "bytes", "--ray-address", address]
        done = command(cluster.environment, *arguments)
    assert done.returncode == 1 and f"Cannot join Ray at {address}" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("name", ["ray_constants.ENABLE_RAY_CLUSTER", "node.Node.start_api_server"])
def test_a_ray_that_cannot_be_kept_on_loopback_is_not_started(name, tmp_path, monkeypatch):
    monkeypatch.delattr(f"ray._private.{name}")
    monkeypatch.setattr("ray.init", lambda *arguments, **options: pytest.fail("Ray was started"))
    with pytest.raises(tl.TokenloomError, match=r"contacts no other host.*--ray-address"):
        tl.prepare(TEXTS, tmp_path, tokenizer="bytes", engine="ray")
