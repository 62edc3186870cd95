"""moto's S3 server, behind a proxy that counts requests and spoils some; and a clock that tests drive."""

import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
from helpers import contents

from benchmarks.proxy import Proxy, client_environment, free_port
from tokenloom.storage import waiting

NUMBERS = itertools.count()
PAGE = 20  # keys in a page of moto's listings


class DrivenClock:
    """It stands still, so a busy machine makes no request late. A thread that sleeps moves on only its own time."""

    def __init__(self):
        self.seconds, self.step, self._thread = 0, 0, threading.local()

    @property
    def slept(self):
        return getattr(self._thread, "slept", 0)

    def now(self):
        self.seconds += self.step
        return self.seconds + self.slept

    def sleep(self, seconds):
        self._thread.slept = self.slept + max(seconds, 1e-6)  # less would be lost in rounding


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(waiting, "clock", clock := DrivenClock())
    return clock


@pytest.fixture(scope="session")
def moto_port():
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = client_environment(port) | {"MOTO_SERVICE": "s3", "MOTO_S3_DEFAULT_MAX_KEYS": str(PAGE)}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | settings, **quiet) as process:
        try:
            while process.poll() is None:
                try:
                    socket.create_connection(("127.0.0.1", port)).close()
                    break
                except OSError:
                    time.sleep(0.05)
            yield port
        finally:
            process.kill()


@pytest.fixture(scope="session")
def proxy_and_client(moto_port):
    import boto3

    with Proxy(moto_port) as proxy:
        with mock.patch.dict(os.environ, client_environment(moto_port)):
            client = boto3.client("s3")
        yield proxy, client


@pytest.fixture
def server(proxy_and_client, monkeypatch):
    for name, value in client_environment(proxy_and_client[0].port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("TOKENLOOM_OUTAGE_SECONDS", "0")
    return proxy_and_client


class Bucket:
    """Filled and read by boto3, past the proxy."""

    page_size = PAGE

    def __init__(self, client):
        self.client, self.name = client, f"bucket-{next(NUMBERS)}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def upload(self, folder, prefix):
        for name, data in contents(folder).items():
            self.put(f"{prefix}/{name}", data)
        return f"{self.url}/{prefix}"

    def contents(self, prefix):
        listing = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/", Delimiter="/", MaxKeys=1000)
        bodies = {
            each["Key"]: self.client.get_object(Bucket=self.name, Key=each["Key"])["Body"]
            for each in listing["Contents"]
        }
        return {key.removeprefix(f"{prefix}/"): body.read() for key, body in bodies.items()}


@pytest.fixture
def bucket(server):
    return Bucket(server[1])


@pytest.fixture
def proxy(server):
    proxy = server[0]
    proxy.requests.clear()
    yield proxy
    proxy.fault, proxy.delay, proxy.expired_token = lambda request: None, 0, None
